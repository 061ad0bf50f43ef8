"""A smaller log of the same kind: some users, each with all of its events."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.stored_features import Features


def _of_rows(table: Features | None, rows: np.ndarray) -> Features | None:
    """Returns it without its values, which only filter lists."""
    return table and replace(table, rows=table.rows[rows], values=table.values[:0])


def _among(pairs: Pairs, has_item: np.ndarray) -> Pairs:
    """Returns the pairs of those items, which are numbered anew."""
    number = np.cumsum(has_item, dtype=np.int32) - 1
    return pairs.where(has_item[pairs.matrix.indices]).renumbered(number, int(has_item.sum()))


def _draws(ids: np.ndarray) -> np.ndarray:
    return mix(np.uint64(stream_key(0, Stream.SAMPLED_USERS)), ids.astype(np.uint64))


def _some_of(count: int, share: float) -> np.ndarray:
    """Returns about that share of so many ids, and at least one. A smaller share is part of a larger one."""
    draws = _draws(np.arange(count))
    return np.flatnonzero(draws <= max(share * 2.0**64, draws.min()))


def sample_of_users(dataset: Dataset, pairs: int, wanted: np.ndarray | None = None) -> Dataset:
    """Returns random users who have about that many training pairs, with their items and no test split.

    The `wanted` users come first, for up to half of the pairs. Baskets belong to no user, so they are drawn apart.
    """
    degree = np.diff(dataset.train.indptr)
    first = np.zeros(0, int) if wanted is None else wanted[np.argsort(_draws(wanted))]
    first = first[degree[first].cumsum() <= pairs / 2]
    share = pairs / dataset.train.nnz
    users = np.union1d(first, _some_of(len(degree), share * (1 - degree[first].sum() / pairs)))
    events = {split: dataset.events[split][users] for split in ("train", "valid")}
    has_item = np.zeros(dataset.train.shape[1], bool)
    for some in events.values():
        has_item[some.matrix.indices] = True
    events["test"] = events["valid"].where(np.zeros(events["valid"].matrix.nnz, bool))
    items = np.flatnonzero(has_item)
    return replace(
        dataset,
        ids={"user": dataset.ids["user"].take(users), "item": dataset.ids["item"].take(items)},
        events={split: _among(some, has_item) for split, some in events.items()},
        dislikes=dataset.dislikes and _among(dataset.dislikes[users], has_item),
        baskets={split: csr_array(x[_some_of(x.shape[0], share)][:, items]) for split, x in dataset.baskets.items()},
        features=_of_rows(dataset.features, items),
        attributes=_of_rows(dataset.attributes, users),
    )
