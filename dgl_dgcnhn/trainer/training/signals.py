"""Turns SIGTERM and Ctrl-C into a request to save and stop, on which all ranks act after the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dgl_dgcnhn.trainer.distributed.world import Pending, World

_SECONDS_BETWEEN_REPORTS = 5
_SLOW_STEP = 2  # seconds. After such a step, to wait for the votes costs nothing, and one more step costs much


class Decision(NamedTuple):
    stop: int | None = None  # the signal
    save: bool = False
    report: bool = False


class Ballot:
    """The votes of one step travel during the next, so that no rank waits for them."""

    def __init__(self, world: World, signals: list[int], checkpoint_minutes: float) -> None:
        self._world = world
        self._signals = signals
        self._seconds_between_saves = 60 * checkpoint_minutes
        self._saved_at = self._reported_at = self._voted_at = time.perf_counter()
        self._earlier: Pending | None = None
        self._are_steps_slow = False

    def saved(self) -> None:
        self._saved_at = time.perf_counter()

    def vote(self, at_once: bool = False) -> Decision:
        """A collective, after each step. The last call must be `at_once`, which leaves no vote under way."""
        now = time.perf_counter()
        own = [
            signal.SIGTERM in self._signals,
            signal.SIGINT in self._signals,
            now - self._saved_at > self._seconds_between_saves,
            now - self._reported_at > _SECONDS_BETWEEN_REPORTS,
            now - self._voted_at > _SLOW_STEP,
        ]
        self._voted_at = now
        latest = self._world.start_sum(torch.tensor(own, dtype=torch.int32))
        votes = self._earlier() if self._earlier else torch.zeros(len(own), dtype=torch.int32)
        if not (at_once or self._are_steps_slow or self._world.size == 1 or votes.any()):
            self._earlier = latest
            return Decision()
        self._earlier = None
        self._reported_at = now if (votes := votes + latest())[3] else self._reported_at
        terminated, interrupted, save, report, self._are_steps_slow = votes.bool().tolist()
        stop = signal.SIGTERM if terminated else signal.SIGINT if interrupted else None
        return Decision(stop, save or bool(stop), report)


@contextmanager
def voting(world: World, checkpoint_minutes: float) -> Iterator[Ballot]:
    """Defers the signals. A handler can't save: the other ranks may be in the middle of a step."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield Ballot(world, received, checkpoint_minutes)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
