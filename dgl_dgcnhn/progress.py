"""Progress bars, on standard error."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dgl_dgcnhn")


def progress_bar(**options: Any) -> tqdm:
    """Shown where the package's info messages are. In a log file, a bar appears only for slow work, and seldom."""
    terminal = sys.stderr.isatty()
    pace = {"delay": 0.5} if terminal else {"delay": 5, "mininterval": 15, "maxinterval": 15}
    return tqdm(disable=not log.isEnabledFor(logging.INFO), leave=not terminal, dynamic_ncols=True, **pace, **options)
