"""Progress bars and log lines, on standard error."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dgl_dgcnhn")


_SECONDS_BETWEEN_LINES = 30
_LINE = "{desc}: {n_fmt} of {total_fmt} after {elapsed}, {remaining} left{postfix}"


class _InLines(tqdm):
    """For a log file: a whole line now and then, and none for work that is soon done."""

    def __init__(self, steps: Iterable[Any] | None, **options: Any) -> None:
        self._shown = time.monotonic()
        super().__init__(steps, leave=False, bar_format=_LINE, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            print(self, file=sys.stderr)
        return False


def _in_a_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def progress_bar(steps: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Shown where the package's info messages are."""
    options["disable"] = not log.isEnabledFor(logging.INFO)
    if sys.stderr.isatty() or _in_a_notebook():
        return tqdm(steps, dynamic_ncols=True, leave=False, **options)
    return _InLines(steps, **options)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():
            tqdm.write(record.getMessage(), file=sys.stderr)
        else:
            print(record.getMessage(), file=sys.stderr)


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    handler = _AboveTheBar()
    before = (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


@contextmanager
def quietly() -> Iterator[None]:
    """For work that only measures: it shows no message and no bar."""
    before = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(before)


def shown_in_a_notebook() -> AbstractContextManager[None]:
    """There, progress shows unless the caller has set the logger's level."""
    return logging_to_stderr(logging.INFO) if _in_a_notebook() and log.level == logging.NOTSET else nullcontext()
