"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dgl_dgcnhn.trainer.distributed.world import World


class Stopped(SystemExit):
    """Training was asked to stop, and has saved. Uncaught, it ends the process with the signal's usual status."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list that collects them. A handler can't save: the other ranks may be in the middle of a step."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def agreed(signals: list[int], overdue: bool, world: World) -> tuple[int | None, bool]:
    """A collective: returns a signal that some rank has received, and whether a checkpoint is overdue on any."""
    votes = torch.tensor([signal.SIGTERM in signals, signal.SIGINT in signals, overdue], dtype=torch.int32)
    terminated, interrupted, due = world.sum(votes).tolist()
    return signal.SIGTERM if terminated else signal.SIGINT if interrupted else None, bool(due)
