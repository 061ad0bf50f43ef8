"""A longer log beside the model of a shorter one: whether it looks sound, and its latest events, to judge by."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.events import Events
from dgl_dgcnhn.data.later import conventions_of
from dgl_dgcnhn.data.pairs import COUNTS, PLACE, SECONDS, TIMES, are_in
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.summary import SPLITS
from dgl_dgcnhn.recommender.evaluation.later_log import seen_by
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.nightly.soundness import Timeline, vanished
from dgl_dgcnhn.recommender.records.updates import Faults

_MOST_GROWTH = 1.5  # of the events up to the served model's end


@dataclass(frozen=True)
class NewerData:
    dataset: Dataset  # its test split is the later half of the new events
    latest: Events  # those, under the numbers of `ids`, each with its PLACE
    ids: dict[str, pa.Array]
    new_events: int
    judged_events: int  # those and the late repeats
    faults: Faults


def _timeline(events: Events, ids: dict[str, pa.Array], seen: np.ndarray, repeats: bool) -> Timeline:
    """Without `repeats`, a repeat is nothing new to the model, but a late one still belongs to the new period."""
    places = events.edge_data[PLACE]
    if not repeats and not seen.all():
        is_no_repeat = events.is_first_target | ~events.is_target
        seen = seen & (places <= places[seen & is_no_repeat].max(initial=-1))
    rows = np.lexsort((places, ~seen))
    seconds = events.edge_data[SECONDS][rows] if SECONDS in events.edge_data else None
    return Timeline(ids, {"user": events.users[rows], "item": events.items[rows]}, seconds, int(seen.sum()))


def _faults_of_new_events(timeline: Timeline, repeats: bool, refused: int) -> Faults:
    new = len(timeline.numbers["user"]) - timeline.seen
    if not (timeline.seen and new):
        return {}
    # A sale or a binge looks like a flood or a bot. So these stop one update, and a later one only if they go on.
    since = replace(timeline, passed_over=refused if refused < new else 0)
    found = {
        "volume": since.odd_volume(),
        "known-users": timeline.unknown("user"),
        "known-items": timeline.unknown("item"),
        "repeats": timeline.few_repeats() if repeats else None,
        "largest-user": since.outsized("user"),
        "largest-item": timeline.outsized("item"),
    }
    return {check: fault for check, fault in found.items() if fault}


def _faults_of_old_events(served: StoredModel, events: Events, ids: dict[str, pa.Array], seen: np.ndarray) -> Faults:
    history = served.history(np.arange(len(served.ids["user"])))
    users = served.lookup["user"].numbers(ids["user"])[events.users[seen]]
    items = served.lookup["item"].numbers(ids["item"])[events.items[seen]]
    found = {}
    if fault := vanished(history, are_in(history.keys, np.sort(users.astype(np.int64) << 32 | items))):
        found["vanished"] = fault
    growth = seen.sum() / (history.edge_values(COUNTS).sum(dtype=np.float64) + served.run.summary["splits"]["test"])
    if served.config.blend.repeats and growth > _MOST_GROWTH:
        found["duplicates"] = f"the period of the served model has {growth:.1f} times as many events as it had"
    return found


def _later_half(events: Events, new: np.ndarray, repeats: bool) -> np.ndarray:
    """Returns a mask. Without repeats, a pair goes whole with its first event."""
    when = events.edge_data.get(TIMES, events.edge_data[PLACE])
    when = when if repeats else when[events.first][np.cumsum(events.first) - 1]
    return new & (when >= np.quantile(when[new], 0.5, method="lower")) if new.any() else new


def read_newer(data: Any, served: StoredModel, config: DataConfig, refused: int) -> NewerData:
    """`refused` is the number of new events that an update has refused before."""
    found = []

    def label(events: Events, ids: dict[str, pa.Array]) -> np.ndarray:
        seen, _ = seen_by(served, ids, events, config.repeats)
        each_counts = config.repeats or config.target_event is not None
        latest = _later_half(events, ~seen, each_counts)
        timeline = _timeline(events, ids, seen, config.repeats)
        faults = _faults_of_old_events(served, events, ids, seen)
        faults |= _faults_of_new_events(timeline, config.repeats, refused)
        found.append((events[latest], ids, int(np.sum(~seen)), len(seen) - timeline.seen, faults))
        return (SPLITS.index("test") * latest).astype(np.int8)

    reading = Reading(conventions=dict(served.run.summary.get("conventions", {})))
    config = config.model_copy(update={"conventions": conventions_of(served.run.summary)})
    dataset = read_dataset(data, config, reading, label)
    reading.announce()
    return NewerData(dataset, *found[0])
