"""Chooses the validation that most resembles use."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.pairs import COUNTS, TIMES
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import NoTimes

# The latest events judge a model through the users that it has trained on, or else through as many new sessions.
_RETURNING_USERS = 100
_RETURNING_SHARE = 0.25  # of the validation pairs
_FEW_WITHOUT_TIME = 0.05  # of the pairs: losing their rows costs less than losing all times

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
    later = dataset.events["valid"]
    sizes = later.valued(later.edge_values(COUNTS)).sum(1) if dataset.target else np.diff(dataset.valid.indptr)
    sessions = np.sum((np.diff(dataset.train.indptr) == 0) & (np.diff(dataset.valid.indptr) > 0) & (sizes > 1))
    return bool((users < _RETURNING_USERS or share < _RETURNING_SHARE) and sessions >= _RETURNING_USERS)


def _obstacle(dataset: Dataset) -> str | None:
    """Why a split by time won't do."""
    times = {split: pairs.edge_data[TIMES] for split, pairs in dataset.events.items()}
    if any(np.any(times[split] < times["train"].max()) for split in ("valid", "test")):
        return "the given splits are not in the order of time"
    if dataset.repeats:  # of which it is the very point to know what comes next
        return None
    if (missing := dataset.dropped.get("missing time", 0)) > max(1, _FEW_WITHOUT_TIME * dataset.train.nnz):
        return f"{missing:,} rows have no time, and data.split=time would drop them"
    if dataset.target:  # which a random split would judge by views that came after it
        return None
    users, share = _returning(dataset)
    if dataset.valid.nnz and (users < _RETURNING_USERS or share < _RETURNING_SHARE) and not is_of_sessions(dataset):
        return f"the latest events have too few returning users: {users:,}, with {share:.0%} of the pairs"
    return None


class FitData(NamedTuple):
    dataset: Dataset
    reading: Reading
    split: str  # its `data.split`
    reason: str

    @property
    def why(self) -> str:
        return f"Holding out {_HELD_OUT[self.split]}, {self.reason}."


def read_for_fit(data: Any, config: DataConfig, stated: Collection[str]) -> FitData:
    """Returns the data as `fit` reads it. It chooses the split and the target, unless they are among the `stated`."""
    config = config.model_copy(update={"finds_target": "data.target_event" not in stated})

    def read(split: str, reading: Reading) -> Dataset:
        dataset = read_dataset(data, config.model_copy(update={"split": split}), reading)
        if dataset.target and not (dataset.has_times or config.target_event) and "time" in reading.columns:
            with_times = config.model_copy(update={"split": split, "target_event": dataset.target})
            dataset = read_dataset(data, with_times, Reading())
        return replace(dataset, order_counts=dataset.events["train"].order is not None)

    reading = Reading()
    if "data.split" in stated:
        return FitData(read(config.split, reading), reading, config.split, "as data.split says")
    try:
        dataset = read("time", reading)
        obstacle = _obstacle(dataset)
    except NoTimes as error:
        obstacle = (
            f"data.split=time can't be used: {str(error).partition('. ')[0]}"
            if "time" in reading.names
            else "the log has no times"
        )
    if not obstacle and is_of_sessions(dataset):
        return FitData(
            dataset, reading, "time", "and judging by the sessions that begin among them, because few users return"
        )
    if not obstacle:
        also = "" if config.repeats or dataset.target else " and returning users"
        return FitData(dataset, reading, "time", f"because the log has times{also}")
    dataset = None  # type: ignore[assignment]  # to free its memory
    reading = Reading(ties=reading.ties)
    return FitData(read("random", reading), reading, "random", f"because {obstacle}")
