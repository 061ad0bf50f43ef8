"""A longer log beside the model of a shorter one: whether it looks sound, and its latest events, to judge by."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.events import Events
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.evaluation.later_log import LaterLog, seen_by
from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.store.dataset import SPLITS
from dgl_dgcnhn.store.pairs import COUNTS, PLACE, TIMES

_LEAST_KEPT = 0.8  # of the served pairs
_MOST_GROWTH = 1.5  # of the events up to the served model's end


@dataclass(frozen=True)
class NewerData:
    dataset: Dataset  # its test split is the later half of the new events
    latest: Events  # those, under the numbers of `ids`
    ids: dict[str, pa.Array]
    new_events: int
    fault: str | None  # why it looks broken

    def later_log(self, *models: Model) -> LaterLog:
        return LaterLog(
            self.ids, self.latest[self.latest.first], None, 0, models, [0] * len(models), [False] * len(models)
        )


def _fault(served: Model, events: Events, seen: np.ndarray) -> str | None:
    history = served.history(np.arange(len(served.ids["user"])))
    kept = np.count_nonzero(events[seen].first) / history.matrix.nnz
    if kept < _LEAST_KEPT:
        return f"they have only {kept:.0%} of the pairs that the served model knows"
    growth = seen.sum() / (history.mark(COUNTS).sum(dtype=np.float64) + served.run.summary["splits"]["test"])
    if served.config.blend.repeats and growth > _MOST_GROWTH:
        return f"the period of the served model has {growth:.1f} times as many events as it had"
    return None


def _later_half(events: Events, new: np.ndarray, repeats: bool) -> np.ndarray:
    """Returns a mask. Without times it picks at random, and without repeats a pair goes whole with its first event."""
    pair = np.cumsum(events.first) - 1
    marks = events.marks
    when = marks[TIMES] if TIMES in marks else marks.get(PLACE, np.random.default_rng(0).random(len(new)))
    when = when if repeats else when[events.first][pair]
    return new & (when >= np.quantile(when[new], 0.5, method="lower")) if new.any() else new


def read_newer(data: Any, served: Model, config: DataConfig) -> NewerData:
    found = []

    def label(events: Events, ids: dict[str, pa.Array]) -> Events:
        seen, _ = seen_by(served, ids, events, config.repeats)
        latest = _later_half(events, ~seen, config.repeats)
        found.append((events[latest], ids, int(np.sum(~seen)), _fault(served, events, seen)))
        return replace(events, split=(SPLITS.index("test") * latest).astype(np.int8))

    reading = Reading(conventions=dict(served.run.summary.get("conventions", {})))
    dataset = read_dataset(data, config.model_copy(update={"conventions": dict(reading.conventions)}), reading, label)
    reading.announce()
    return NewerData(dataset, *found[0])
