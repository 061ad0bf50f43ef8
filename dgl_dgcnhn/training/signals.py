"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
