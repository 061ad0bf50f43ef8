"""What a later log holds that no run has seen, so that it can judge them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.config import DataConfig, Settings
from dgl_dgcnhn.data.events import Events, read_sorted
from dgl_dgcnhn.data.later import read_like
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.serving.served import Served
from dgl_dgcnhn.store.pairs import COUNTS, SECONDS, Pairs

_SAME_INSTANT = 1e-5  # seconds, by which the forms of one time may differ as floats
# Without times, a log goes back over a run's own if it has this share of the run's events.
_MOST = 0.9


@dataclass(frozen=True)
class LaterLog:
    ids: dict[str, pa.Array]
    events: Events  # those that no run has seen, under the numbers of `ids`
    seen_events: int
    seen_pairs: list[int]  # for each run
    is_test_split: list[bool]  # for each run: whether they are the items that its training held out


def _in_rows(served: Served, ids: dict[str, pa.Array], events: Events) -> tuple[np.ndarray, np.ndarray]:
    """Returns the run's number of each of the log's users, and of each event's item."""
    users = served.lookup["user"].numbers(ids["user"])
    if np.all(users < 0):
        here, there = (str(each["user"][0].as_py()) for each in (ids, served.ids))
        raise UserError(
            f"The log shares no user with {served.run.path}: its ids look like {here!r}, and the run's like "
            f"{there!r}. Check the log, or data.user_column."
        )
    return users, served.lookup["item"].numbers(ids["item"])[events.items]


def _earlier_events(counts: np.ndarray, served: Served, events: Events) -> np.ndarray:
    """Returns a mask of the events that a run was built on. `counts` has the run's own count of each one's pair."""
    if SECONDS in events.marks and "last_second" in served.run.summary:
        return (counts > 0) & (events.marks[SECONDS] <= served.run.summary["last_second"] + _SAME_INSTANT)
    # Without a clock, a repeat shows itself as old only in a log that holds nothing new, or all of the run's.
    first = events.first
    place_in_pair = np.arange(len(first)) - np.flatnonzero(first)[np.cumsum(first) - 1]
    may_be_old = place_in_pair < counts
    stored = served.history(np.arange(len(served.ids["user"]))).mark(COUNTS).sum(dtype=np.float64)
    return may_be_old if may_be_old.all() or may_be_old.sum() >= _MOST * stored else np.zeros(len(first), bool)


def _seen_by(served: Served, ids: dict[str, pa.Array], events: Events, repeats: bool) -> tuple[np.ndarray, bool]:
    """Returns a mask of the events that the run has seen, and whether the others are its own test split."""
    users, items = _in_rows(served, ids, events)

    def values_in(pairs: Pairs) -> np.ndarray:
        return pairs.valued(pairs.mark(COUNTS))[events.users, items.clip(min=0)] * (items >= 0)

    counts = values_in(served.history(users))
    held_out = values_in(Pairs(served.held_out(users))) > 0
    if held_out.all() and np.count_nonzero(events.first) == served.run.summary["splits"]["test"]:
        return np.zeros(len(items), bool), True
    seen = _earlier_events(counts, served, events) if repeats else counts > 0
    if held_out[~seen].all():
        return seen, True
    return seen if repeats else seen | held_out, False


def read_later_log(data: Any, runs: Sequence[Served], stated: Settings) -> LaterLog:
    repeats = any(served.run.config.blend.repeats for served in runs)
    has_clock = any("last_second" in served.run.summary for served in runs)

    def read(config: DataConfig) -> tuple[Events, dict[str, pa.Array]]:
        reading = Reading()
        likes, _, ids = read_sorted(
            data, config.model_copy(update={"repeats": True, "wants_times": has_clock}), reading
        )
        reading.announce()
        return likes, ids

    events, ids = read_like(runs[0].run, stated, read)
    masks, is_test_split = zip(*(_seen_by(served, ids, events, repeats) for served in runs), strict=True)
    seen = np.any(masks, 0)
    if seen.all():
        path = runs[int(np.argmax([mask.sum() for mask in masks]))].run.path
        raise UserError(
            f"The log holds only events that {path} has seen, so it can't judge the lists. "
            "Give what the users did after the run's data ends."
        )
    seen_pairs = [int(np.count_nonzero(events[mask].first)) for mask in masks]
    return LaterLog(ids, events[~seen], int(seen.sum()), seen_pairs, list(is_test_split))
