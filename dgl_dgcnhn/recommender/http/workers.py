"""Several processes that answer on one port."""

import logging
import mmap
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dgl_dgcnhn.errors import UserError

log = logging.getLogger(__name__)

OF_SEVERAL_PROCESSES = "PROMETHEUS_MULTIPROC_DIR"  # the variable that names where they keep their counts
_ENDINGS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_BEFORE_A_RESTART = 1


def run_workers(count: int, work: Callable[[int, Callable[[], None]], None], started: Callable[[], None]) -> None:
    """Forks that many workers, calls `started`, and replaces any that dies, until a signal ends them all.

    `work` gets its worker's number, and what to call once it can answer. If none can, this fails.
    """
    workers: dict[int, int] = {}  # their numbers, by process
    is_ready = mmap.mmap(-1, count)  # a byte for each, which the forks share
    ending = False
    has_failed = False

    def end(*_: object) -> None:
        nonlocal ending
        ending = True
        for worker in list(workers):
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGTERM)

    def start(number: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)  # or one could pass a worker by
        if worker := os.fork():
            workers[worker] = number
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
            return
        status = 1
        try:
            for each in _ENDINGS:
                signal.signal(each, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
            work(number, partial(is_ready.__setitem__, number, 1))
            status = 0
        except UserError as error:
            log.error("A worker failed: %s", error)
        except BaseException:
            log.exception("A worker failed.")
        finally:
            os._exit(status)

    for each in _ENDINGS:
        signal.signal(each, end)
    for number in range(count):
        start(number)
    started()
    while workers:
        if ending:
            end()
        number = workers.pop(os.wait()[0])
        if not (ending or any(is_ready[:])):  # it never got as far, and clients would wait for nobody
            has_failed = True
            end()
        is_ready[number] = 0
        if not ending:
            log.warning("Warning: a worker has ended, and another takes its place.")
            time.sleep(_SECONDS_BEFORE_A_RESTART)
        if not ending:
            start(number)
    if has_failed:
        raise UserError("No worker can start. Mend what their errors name, and start the service again.")
