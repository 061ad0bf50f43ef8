"""Reads a log that came after a run's own."""

import logging
from collections.abc import Callable
from itertools import combinations
from typing import TypeVar

from dgl_dgcnhn.config import TABLES, DataConfig, Settings, make_config
from dgl_dgcnhn.errors import BadEvents, UserError
from dgl_dgcnhn.store.published import FinishedRun

log = logging.getLogger(__name__)

T = TypeVar("T")

_WHOLE = {"data.split": "random", "data.validation": 0, "data.test": 0, "data.k_core": 0} | dict.fromkeys(TABLES)
# Only these may give way. The settings of ratings and weights decide which rows count, and for how much.
_FORM = ("format", "columns", "delimiter", "quoted", "escape", "encoding")
_LAYOUT = (_FORM, ("user_column",), ("item_column",))


def _attempts(own: Settings) -> list[Settings]:
    """Returns the run's settings, and then those without ever more of its layout."""
    left_out = [sum(groups, ()) for count in range(len(_LAYOUT) + 1) for groups in combinations(_LAYOUT, count)]
    return [{key: value for key, value in own.items() if key.removeprefix("data.") not in names} for names in left_out]


def read_like(run: FinishedRun, stated: Settings, read: Callable[[DataConfig], T]) -> T:
    """Reads as the run's own data was read. The log may be laid out otherwise, but its rows always mean the same."""
    own = {key: value for key, value in run.config.settings().items() if key.startswith("data.")}
    configs: list[DataConfig] = []
    errors: list[UserError] = []
    for config in (make_config(settings | stated | _WHOLE).data for settings in _attempts(own)):
        if config in configs:
            continue
        configs.append(config)
        try:
            result = read(
                config.model_copy(update={"conventions": run.summary.get("conventions", {}), "is_later": True})
            )
        except BadEvents:
            raise
        except UserError as error:
            errors.append(error)
            continue
        if errors:
            log.warning("Warning: the log is laid out unlike the run's, so its own layout was recognized.")
        return result
    raise errors[0]
