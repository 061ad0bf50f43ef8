"""The command line, with one fault at a chosen moment: `faulty.py FAULT RANK STEP train ...`."""

import os
import resource
import signal
import sys

import torch.distributed as dist

from dgl_dgcnhn.cli import main
from dgl_dgcnhn.distributed import folder
from dgl_dgcnhn.training.trainer import Trainer

fault, rank, at_step, *arguments = sys.argv[1:]
step, write_arrays = Trainer.step, folder.write_arrays


def die_halfway(path, arrays):
    write_arrays(path, arrays)
    os.truncate(path, path.stat().st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def crash(loss):
    raise ZeroDivisionError("the planted fault")


def faulty_step(trainer, number):
    if number == int(at_step):
        if fault == "kill-in-save":
            folder.write_arrays = die_halfway
        elif fault == "full-disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        elif fault == "crash":
            trainer.watch(crash, lambda: None)
        else:
            trainer.watch(lambda loss: os.kill(os.getpid(), getattr(signal, fault)), lambda: None)
    step(trainer, number)


if os.environ.get("RANK", "0") == rank and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
    Trainer.step = faulty_step
dist.destroy_process_group = lambda destroy=dist.destroy_process_group: print("leaving the group") or destroy()
sys.exit(main(arguments))
