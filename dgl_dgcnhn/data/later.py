"""Reads a log that came after a run's own."""

import logging
from collections.abc import Callable
from typing import TypeVar

from dgl_dgcnhn.config import Config, DataConfig, Settings, make_config
from dgl_dgcnhn.errors import NoEvents, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

_WHOLE = {"data.split": "random", "data.validation": 0, "data.test": 0, "data.k_core": 0, "data.item_features": None}


def read_like(run: Config, stated: Settings, read: Callable[[DataConfig], T]) -> T:
    """As the run's own data was read, or if it has another layout, by the stated settings alone."""
    own = {key: value for key, value in run.settings().items() if key.startswith("data.")}
    like_the_run, plain = (make_config(settings | stated | _WHOLE).data for settings in (own, {}))
    try:
        return read(like_the_run)
    except UserError as error:
        if plain == like_the_run or isinstance(error, NoEvents):
            raise
    result = read(plain)
    log.warning("Warning: the log doesn't fit the run's data.* settings, so it is read without them.")
    return result
