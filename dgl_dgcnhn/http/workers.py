"""Several processes that answer on one port."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger(__name__)

OF_SEVERAL_PROCESSES = "PROMETHEUS_MULTIPROC_DIR"  # the variable that names where they keep their counts
_ENDINGS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_BEFORE_A_RESTART = 1


def listeners(bound: socket.socket, count: int) -> list[socket.socket]:
    """Returns sockets among which the system shares out the connections to the address that `bound` has reserved."""
    address = bound.getsockname()
    family = bound.family
    bound.close()
    return [socket.create_server(address[:2], family=family, reuse_port=True) for _ in range(count)]


def run_workers(
    sockets: list[socket.socket], work: Callable[[socket.socket], None], started: Callable[[], None]
) -> None:
    """Forks a worker for each socket, calls `started`, and replaces any that dies, until a signal ends them all."""
    workers: dict[int, socket.socket] = {}
    ending = False

    def end(*_: object) -> None:
        nonlocal ending
        ending = True
        for worker in list(workers):
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGTERM)

    def start(listener: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)  # or one could pass a worker by
        if worker := os.fork():
            workers[worker] = listener
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
            return
        status = 1
        try:
            for each in _ENDINGS:
                signal.signal(each, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
            work(listener)
            status = 0
        except BaseException:
            log.exception("A worker failed.")
        finally:
            os._exit(status)

    for each in _ENDINGS:
        signal.signal(each, end)
    for listener in sockets:
        start(listener)
    started()
    while workers:
        if ending:
            end()
        listener = workers.pop(os.wait()[0])
        if not ending:
            log.warning("Warning: a worker has ended, and another takes its place.")
            time.sleep(_SECONDS_BEFORE_A_RESTART)
        if not ending:
            start(listener)
