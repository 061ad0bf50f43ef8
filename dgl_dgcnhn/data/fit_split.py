"""Chooses the validation that most resembles use."""

from typing import Any, NamedTuple

import numpy as np

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.pairs import TIMES

# The latest events can judge a model only through the users that it has trained on.
_RETURNING_USERS = 100
_RETURNING_SHARE = 0.25  # of the validation pairs

_HELD_OUT = {
    "random": "a share of each user's items",
    "time": "the latest events",
    "leave_last": "each user's last items",
}


def _obstacle(dataset: Dataset) -> str | None:
    """Why a split by time won't do."""
    times = {split: pairs.marks[TIMES] for split, pairs in dataset.events.items()}
    if any(np.any(times[split] < times["train"].max()) for split in ("valid", "test")):
        return "the given splits are not in the order of time"
    if dataset.repeats:  # of which it is the very point to know what comes next
        return None
    if missing := dataset.dropped.get("missing time"):
        return f"{missing:,} rows have no time, and data.split=time would drop them"
    pairs = np.diff(dataset.valid.indptr)[np.diff(dataset.train.indptr) > 0]
    users = np.count_nonzero(pairs)
    share = pairs.sum() / max(dataset.valid.nnz, 1)
    if dataset.valid.nnz and (users < _RETURNING_USERS or share < _RETURNING_SHARE):
        return f"the latest events have too few returning users: {users:,}, with {share:.0%} of the pairs"
    return None


def _read(data: Any, config: DataConfig, split: str) -> tuple[Dataset, Reading]:
    reading = Reading()
    return read_dataset(data, config.model_copy(update={"split": split}), reading), reading


class FitData(NamedTuple):
    dataset: Dataset
    reading: Reading
    split: str  # its `data.split`
    why: str  # in one line


def read_for_fit(data: Any, config: DataConfig, stated: bool) -> FitData:
    """Returns the data as `fit` splits it, which is by `config` if that is `stated`."""

    def chosen(split: str, why: str, read: tuple[Dataset, Reading] | None = None) -> FitData:
        dataset, reading = read or _read(data, config, split)
        return FitData(dataset, reading, split, f"Holding out {_HELD_OUT[split]}, {why}.")

    if stated:
        return chosen(config.split, "as data.split says")
    try:
        by_time = _read(data, config, "time")
    except UserError:  # the other reading repeats it, unless it is about the times
        return chosen("random", "because the log has no usable times (data.split=time would say why)")
    obstacle = _obstacle(by_time[0])
    if not obstacle:
        return chosen("time", "because the log has times" + " and returning users" * (not config.repeats), by_time)
    del by_time
    return chosen("random", f"because {obstacle}")
