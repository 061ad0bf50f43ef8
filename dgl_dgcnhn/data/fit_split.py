"""Chooses the validation that most resembles use."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.pairs import TIMES

# The latest events judge a model through the users that it has trained on, or else through as many new sessions.
_RETURNING_USERS = 100
_RETURNING_SHARE = 0.25  # of the validation pairs

_HELD_OUT = {
    "random": "a share of each user's items",
    "time": "the latest events",
    "leave_last": "each user's last items",
}


def _returning(dataset: Dataset) -> tuple[int, float]:
    """Returns how many users of the validation period were trained on, and their share of its pairs."""
    pairs = np.diff(dataset.valid.indptr)[np.diff(dataset.train.indptr) > 0]
    return int(np.count_nonzero(pairs)), pairs.sum() / max(dataset.valid.nnz, 1)


def is_of_sessions(dataset: Dataset) -> bool:
    """Returns whether a split by time must be judged on the users that come after the cut, since few return."""
    users, share = _returning(dataset)
    sessions = np.sum((np.diff(dataset.train.indptr) == 0) & (np.diff(dataset.valid.indptr) > 1))
    return bool((users < _RETURNING_USERS or share < _RETURNING_SHARE) and sessions >= _RETURNING_USERS)


def _obstacle(dataset: Dataset) -> str | None:
    """Why a split by time won't do."""
    times = {split: pairs.marks[TIMES] for split, pairs in dataset.events.items()}
    if any(np.any(times[split] < times["train"].max()) for split in ("valid", "test")):
        return "the given splits are not in the order of time"
    if dataset.repeats:  # of which it is the very point to know what comes next
        return None
    if missing := dataset.dropped.get("missing time"):
        return f"{missing:,} rows have no time, and data.split=time would drop them"
    users, share = _returning(dataset)
    if dataset.valid.nnz and (users < _RETURNING_USERS or share < _RETURNING_SHARE) and not is_of_sessions(dataset):
        return f"the latest events have too few returning users: {users:,}, with {share:.0%} of the pairs"
    return None


def _read(data: Any, config: DataConfig, split: str) -> tuple[Dataset, Reading]:
    reading = Reading()
    config = config.model_copy(update={"split": split})
    dataset = read_dataset(data, config, reading)
    return replace(dataset, order_counts=dataset.events["train"].order is not None), reading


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
    if not obstacle and is_of_sessions(by_time[0]):
        return chosen("time", "and judging by the sessions that begin among them, because few users return", by_time)
    if not obstacle:
        return chosen("time", "because the log has times" + " and returning users" * (not config.repeats), by_time)
    del by_time
    return chosen("random", f"because {obstacle}")
