"""The command line, with faults at chosen moments: `faulty.py FAULTS RANK STEP MARKS train ...`.

The folder MARKS remembers which of the comma-separated FAULTS have struck, so each attempt meets the next.
"""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

from dgl_dgcnhn.cli import main
from dgl_dgcnhn.trainer.distributed import folder
from dgl_dgcnhn.trainer.training import source
from dgl_dgcnhn.trainer.training.trainer import Trainer

faults, rank, at_step, edge_data, *arguments = sys.argv[1:]
step, write_arrays, read_dataset = Trainer.step, folder.write_arrays, source.read_dataset


def die_halfway(path, arrays):
    write_arrays(path, arrays)
    os.truncate(path, path.stat().st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def crash(loss):
    raise ZeroDivisionError("the planted fault")


def faulty_step(trainer, number):
    if number == int(at_step):
        Path(edge_data, fault).touch()
        if fault == "kill-in-save":
            folder.write_arrays = die_halfway
        elif fault == "full-disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        elif fault == "crash":
            trainer.watch(crash, lambda: None)
        elif fault == "busy":
            time.sleep(3)
        else:
            trainer.watch(lambda loss: os.kill(os.getpid(), getattr(signal, fault)), lambda: None)
    step(trainer, number)


fault = next((name for name in faults.split(",") if not Path(edge_data, name).exists()), None)
if fault and rank in ("any", os.environ.get("RANK", "0")):
    Trainer.step = faulty_step
    if fault == "kill-at-start":
        Path(edge_data, fault).touch()
        time.sleep(2)  # by then the other rank has left its address in the store
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "slow-to-partition":
        Trainer.step, source.read_dataset = step, lambda *given: time.sleep(int(at_step)) or read_dataset(*given)
dist.destroy_process_group = lambda destroy=dist.destroy_process_group: print("leaving the group") or destroy()
sys.exit(main(arguments))
