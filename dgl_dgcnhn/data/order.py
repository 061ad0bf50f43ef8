"""Each user's events from first to last, repeats included.

An order is a sparse matrix of users x places, whose entry is the event's item plus 1. So rows are picked, gathered and
stored like any others, and the sum of two splits' orders has the events of both in their right turn.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

PLACES = 2**31 - 1


def order_of_rows(indptr: np.ndarray, places: np.ndarray, entries: np.ndarray) -> csr_array:
    arrays = (np.asarray(each, np.int32) for each in (entries, places, indptr))
    return csr_array(tuple(arrays), shape=(len(indptr) - 1, PLACES))


def order_of(users: np.ndarray, items: np.ndarray, places: np.ndarray, rows: int) -> csr_array:
    """Returns the order of those events. No two of a user share a place."""
    turn = np.argsort(users.astype(np.int64) << 32 | places)
    indptr = np.concatenate([[0], np.cumsum(np.bincount(users, minlength=rows))])
    return order_of_rows(indptr, places[turn], items[turn] + 1)


def last_places(count: int) -> np.ndarray:
    """Returns places for that many events that come after any log's."""
    return np.arange(PLACES - count, PLACES)


class OrderedEvents(NamedTuple):
    """Some events, by user and then from first to last."""

    users: np.ndarray
    items: np.ndarray
    back: np.ndarray  # how many of its user's events came after it


def in_time_order(order: csr_array) -> OrderedEvents:
    sizes = np.diff(order.indptr)
    users = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return OrderedEvents(users, order.data - 1, order.indptr[1:][users] - 1 - np.arange(len(users), dtype=np.int32))


def latest(order: csr_array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two of [users, count]: the items of each user's last events, the last first, and whether it has those."""
    places = order.indptr[1:, None] - np.arange(1, count + 1)
    exists = places >= order.indptr[:-1, None]
    return (order.data[places.clip(min=0)] - 1 if order.nnz else places) * exists, exists


def only(order: csr_array, kept: np.ndarray) -> csr_array:
    """Returns it with the events that the mask picks."""
    return order_of_rows(np.concatenate([[0], np.cumsum(kept)])[order.indptr], order.indices[kept], order.data[kept])


def first_times(order: csr_array) -> np.ndarray:
    """Returns whether each event is its user's first with that item."""
    users, items, _ = in_time_order(order)
    first = np.zeros(len(users), bool)
    first[np.unique(users.astype(np.int64) << 32 | items, return_index=True)[1]] = True
    return first


def as_arrays(order: csr_array | None) -> Mapping[str, np.ndarray]:
    if order is None:
        return {}
    return {"order_indptr": order.indptr, "order_items": order.indices, "order_values": order.data}
