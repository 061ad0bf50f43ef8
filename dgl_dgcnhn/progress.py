"""Progress bars and log lines, on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dgl_dgcnhn")


def progress_bar(**options: Any) -> tqdm:
    """Shown where the package's info messages are. In a log file, a bar appears only for slow work, and seldom."""
    terminal = sys.stderr.isatty()
    pace: dict[str, Any] = {} if terminal else {"delay": 5, "mininterval": 15, "maxinterval": 15}
    return tqdm(disable=not log.isEnabledFor(logging.INFO), leave=not terminal, dynamic_ncols=True, **pace, **options)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():
            tqdm.write(record.getMessage(), file=sys.stderr)
        else:
            print(record.getMessage(), file=sys.stderr)


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    handler, before = _AboveTheBar(), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]
