"""What a rank sends, and how long its device waits for that. Measuring never makes the host wait for a GPU."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import record_function


def _now(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _has_passed(moment: Any) -> bool:
    return isinstance(moment, float) or moment.query()


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


class Lap:
    """A stretch of a device's time. On a GPU, its seconds are known only once the device has reached its end."""

    def __init__(self, device: torch.device) -> None:
        self.bytes_sent = 0.0
        self._device = device
        self._start = self._end = _now(device)
        self._waited = 0.0
        self._waits: deque[tuple[Any, Any]] = deque()

    def end(self) -> None:
        self._end = _now(self._device)

    def add_wait(self, start: Any, end: Any) -> None:
        self._waits.append((start, end))
        while self._waits and _has_passed(self._waits[0][1]):
            self._waited += _seconds(*self._waits.popleft())

    @property
    def seconds(self) -> float:
        return _seconds(self._start, self._end)

    @property
    def waiting_seconds(self) -> float:
        return self._waited + sum(_seconds(*wait) for wait in self._waits)


class Meter:
    """A rank's process groups share one. It counts only while a lap runs."""

    def __init__(self) -> None:
        self._lap: Lap | None = None

    def start(self, device: torch.device) -> None:
        self._lap = Lap(device)

    def stop(self) -> Lap:
        lap = self._lap
        assert lap is not None
        lap.end()
        self._lap = None
        return lap

    def add_bytes(self, count: float) -> None:
        if self._lap:
            self._lap.bytes_sent += count

    @contextmanager
    def waiting(self, device: torch.device) -> Iterator[None]:
        with record_function("waiting"):
            if self._lap is None:
                yield
                return
            start = _now(device)
            yield
            self._lap.add_wait(start, _now(device))
