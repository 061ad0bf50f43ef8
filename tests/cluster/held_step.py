"""Has each rank wait before the step that the file HOLD names, until that changes or SIGTERM comes."""

import os
import signal
import socket
import time
from pathlib import Path


def install():
    hold = Path(os.environ["HOLD"])
    if "RANK" not in os.environ or not hold.exists():
        return
    from dgl_dgcnhn.trainer.training.trainer import Trainer

    step = Trainer.step

    def held_step(trainer, number):
        received = []
        handler = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *arguments: received.append(handler(*arguments)))
        while hold.read_text() == str(number) and not received:
            hold.with_name(f"hold-{number}-{socket.gethostname()}").touch()
            time.sleep(0.1)
        signal.signal(signal.SIGTERM, handler)
        step(trainer, number)

    Trainer.step = held_step
