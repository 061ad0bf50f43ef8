"""Each user's last event, to be told from the events before it."""

from dataclasses import replace

import numpy as np
import torch

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.order import in_time_order, last_places
from dgl_dgcnhn.data.pairs import COUNTS, PLACE, TARGET, TIMES_OF, TYPE, TYPES, Pairs
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.validation.holdout import Holdout


def last_apart(
    users: np.ndarray, items: np.ndarray, types: np.ndarray | None, repeats: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks of events that are in turn: each user's last target event, and all events before it.

    Without `repeats`, no list can hold what its user has had, so the last is that of its last new item.
    """
    places = np.arange(len(users))
    wanted = places if types is None else places[types == TARGET]
    if not repeats:
        wanted = wanted[np.unique(users[wanted].astype(np.int64) << 32 | items[wanted], return_index=True)[1]]
    last = np.full(users.max(initial=-1) + 1, -1)
    np.maximum.at(last, users[wanted], wanted)
    return places == last[users], places < last[users]


def as_fresh(users: np.ndarray, items: np.ndarray, shape: tuple[int, int], types: np.ndarray | None = None) -> Pairs:
    """Returns those events, which are in turn, as if they had just happened."""
    edge_data = {COUNTS: np.ones(len(users), np.float32), PLACE: last_places(len(users))}
    return Pairs.of_events(users, items, edge_data | ({} if types is None else {TYPE: types}), shape)


def _in_turn(pairs: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Returns the users, items and types of their events. With types, a pair has only its latest of each."""
    if not pairs.has_types:
        return *in_time_order(pairs.in_order)[:2], None
    types, entries = np.nonzero([pairs.has(each) for each in range(len(TYPES))])
    times = np.stack([pairs.edge_values(name) for name in TIMES_OF])[types, entries]
    # The target has the lowest number, so nothing of its own instant comes before it.
    turn = np.lexsort((types, times, pairs.users[entries]))
    return pairs.users[entries[turn]], pairs.matrix.indices[entries[turn]], types[turn]


def later_sessions(trained: Dataset, later: Pairs, ks: tuple[int, ...], device: torch.device) -> Holdout:
    """Returns the holdout of the users that first come in `later`, and have an event before their last."""
    users, items, types = _in_turn(later)
    last, before = last_apart(users, items, types, trained.repeats)
    degrees = trained.degrees("train")
    told = before & (degrees["user"][users] == 0)
    history = as_fresh(users[told], items[told], later.matrix.shape, None if types is None else types[told])
    last &= history.sizes[users] > 0
    truth = Pairs.of_sorted(users[last], items[last], {}, later.matrix.shape).matrix
    known = history.where(degrees["item"][history.matrix.indices] > 0).sizes
    attributes = trained.attributes.rows if trained.attributes else None
    holdout = Holdout.of(
        World(device), ks, history, truth, repeats=trained.repeats, degree=known, attributes=attributes
    )
    return replace(holdout, are_new=True, is_next_event=True)
