"""Faults for the workers of `doctor --full`: one kernel is wrong, one crashes, one raises, and one hangs."""

import os
import signal
import time

from dgl_dgcnhn.trainer.kernels import cpu


def _fail(*_):
    raise RuntimeError("an illegal memory access\nwas encountered")


def install():
    emit = cpu.emit
    cpu.emit = lambda *arguments: 1.01 * emit(*arguments)
    cpu.held_backward = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    cpu.weighted_sum = _fail
    cpu.merge_best = lambda *_: time.sleep(600)
