"""The settings for a log that came after a run's own."""

from typing import Any

from dgl_dgcnhn.config import TABLES, DataConfig, Settings, make_config
from dgl_dgcnhn.data.times import UNIX_SECONDS
from dgl_dgcnhn.store.dataset import Summary

_WHOLE = {"data.split": "random", "data.validation": 0, "data.test": 0, "data.k_core": 0} | dict.fromkeys(TABLES)


def conventions_of(summary: Summary) -> dict[str, Any]:
    """Returns what a run's log showed of its forms. Its counter stays one, also where it reaches the day numbers."""
    return summary.get("conventions", {}) | {"has_counter": summary.get("last_second", 1e99) < UNIX_SECONDS[0]}


def later_config(own: Settings, summary: Summary, stated: Settings) -> DataConfig:
    """Returns a run's `own` settings for a log that may be laid out otherwise, but whose rows mean the same."""
    own = {key: value for key, value in own.items() if key.startswith("data.")}
    if own["data.format"] in ("parquet", "jsonl"):  # which each file shows by itself
        del own["data.format"]
    config = make_config(own | stated | _WHOLE).data
    return config.model_copy(update={"conventions": conventions_of(summary), "is_later": True})
