"""The settings for a log that came after a run's own."""

from typing import Any

from dgl_dgcnhn.common.settings import Configuration, Settings
from dgl_dgcnhn.data.settings import TABLES, DataConfig
from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.data.times import UNIX_SECONDS

_WHOLE = {"data.split": "random", "data.validation": 0, "data.test": 0, "data.k_core": 0} | dict.fromkeys(TABLES)
_ANY_DAY = {"data.since": None, "data.until": None}


class _OfData(Configuration):
    data: DataConfig = DataConfig()


def conventions_of(summary: Summary) -> dict[str, Any]:
    """Returns what a run's log showed of its forms. Its counter stays one, also where it reaches the day numbers."""
    return summary.get("conventions", {}) | {"has_counter": summary.get("last_second", 1e99) < UNIX_SECONDS[0]}


def later_config(own: Settings, summary: Summary, stated: Settings) -> DataConfig:
    """Returns a run's `own` settings for a log that may be laid out otherwise, but whose rows mean the same."""
    if own["data.format"] in ("parquet", "jsonl"):  # which each file shows by itself
        own = own | {"data.format": "auto"}
    config = _OfData.of(
        {key: value for key, value in (own | _ANY_DAY | stated | _WHOLE).items() if key.startswith("data.")}
    ).data
    return config.model_copy(update={"conventions": conventions_of(summary), "is_later": True})
