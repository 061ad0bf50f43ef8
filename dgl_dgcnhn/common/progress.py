"""Progress bars and log lines, on standard error."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dgl_dgcnhn")


# In a log file, a bar appears only for slow work, seldom, and as whole lines.
_IN_A_LOG: dict[str, Any] = {"delay": 10, "mininterval": 30, "maxinterval": 30, "bar_format": "{l_bar}{r_bar}\n"}


def _in_a_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def progress_bar(steps: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Shown where the package's info messages are."""
    style = {"dynamic_ncols": True, "leave": False} if sys.stderr.isatty() or _in_a_notebook() else _IN_A_LOG
    return tqdm(steps, disable=not log.isEnabledFor(logging.INFO), **style, **options)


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


def shown_in_a_notebook() -> AbstractContextManager[None]:
    """There, progress shows unless the caller has set the logger's level."""
    return logging_to_stderr(logging.INFO) if _in_a_notebook() and log.level == logging.NOTSET else nullcontext()
