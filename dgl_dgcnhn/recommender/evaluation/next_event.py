"""Each user's last event, to be told from the events before it."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.order import first_times, in_time_order, last_places
from dgl_dgcnhn.data.pairs import COUNTS, PLACE, Pairs
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.validation.holdout import Holdout


def last_apart(order: csr_array, repeats: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks of the events: each user's last one, and those before it.

    Without `repeats`, no list can hold what its user has had, so the last is that of its last new item.
    """
    users = in_time_order(order).users
    places = np.arange(len(users))
    last = np.full(order.shape[0], -1)
    np.maximum.at(last, users, places if repeats else np.where(first_times(order), places, -1))
    return places == last[users], places < last[users]


def as_fresh(users: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> Pairs:
    """Returns those events, which are in turn, as if they had just happened."""
    edge_data = {COUNTS: np.ones(len(users), np.float32), PLACE: last_places(len(users))}
    return Pairs.of_events(users, items, edge_data, shape)


def later_sessions(trained: Dataset, later: Pairs, ks: tuple[int, ...], device: torch.device) -> Holdout:
    """Returns the holdout of the users that first come in `later`, and have an event before their last."""
    users, items, _ = in_time_order(later.in_order)
    last, before = last_apart(later.in_order, trained.repeats)
    degrees = trained.degrees("train")
    is_new = degrees["user"][users] == 0
    history = as_fresh(users[before & is_new], items[before & is_new], later.matrix.shape)
    last &= history.sizes[users] > 0
    truth = Pairs.of_sorted(users[last], items[last], {}, later.matrix.shape).matrix
    known = history.where(degrees["item"][history.matrix.indices] > 0).sizes
    attributes = trained.attributes.rows if trained.attributes else None
    holdout = Holdout.of(
        World(device), ks, history, truth, repeats=trained.repeats, degree=known, attributes=attributes
    )
    return replace(holdout, are_new=True, is_next_event=True)
