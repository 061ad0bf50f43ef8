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


def sample_of_users(dataset: Dataset, pairs: int) -> Dataset:
    """Returns random users who have about that many training pairs, with their items and no test split.

    A smaller sample is part of a larger one. Baskets belong to no user, so as large a share of them is taken.
    """
    share = pairs / dataset.train.nnz

    def drawn(count: int) -> np.ndarray:
        draws = mix(np.uint64(stream_key(0, Stream.SAMPLED_USERS)), np.arange(count, dtype=np.uint64))
        return np.flatnonzero(draws <= max(share * 2.0**64, draws.min()))

    users = drawn(dataset.train.shape[0])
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
        baskets={split: csr_array(x[drawn(x.shape[0])][:, items]) for split, x in dataset.baskets.items()},
        features=_of_rows(dataset.features, items),
        attributes=_of_rows(dataset.attributes, users),
    )
