"""The splits as tables, for other tools."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.store.dataset import SPLITS
from dgl_dgcnhn.store.pairs import COUNTS, TIMES, WEIGHTS

_ROWS_AT_A_TIME = 2**18


def split_tables(dataset: Dataset, split: str) -> Iterator[pa.Table]:
    """user, item, and if they were read, `time`, as whole numbers in their order, and `weight`.

    Under blend.repeats a pair has a row for each of its events, which share its latest time and its weight.
    """
    pairs = dataset.pairs[split]
    rows = pairs.mark(COUNTS).astype(np.int32) if dataset.repeats else np.ones(pairs.matrix.nnz, np.int32)
    users, entries = pairs.users, np.repeat(np.arange(len(rows), dtype=np.int32), rows)
    for at in np.split(entries, range(_ROWS_AT_A_TIME, len(entries), _ROWS_AT_A_TIME)):
        columns = {
            "user": dataset.ids["user"].take(users[at]),
            "item": dataset.ids["item"].take(pairs.matrix.indices[at]),
        }
        columns |= {"time": pairs.marks[TIMES][at]} if TIMES in pairs.marks else {}
        yield pa.table(columns | ({"weight": pairs.marks[WEIGHTS][at] / rows[at]} if WEIGHTS in pairs.marks else {}))


def dislikes_table(dataset: Dataset) -> pa.Table:
    """Returns user and item of the dislikes and returns that lists for the test split leave out."""
    assert dataset.dislikes is not None
    users, items = dataset.dislikes.known_before(SPLITS.index("test")).nonzero()
    return pa.table({"user": dataset.ids["user"].take(users), "item": dataset.ids["item"].take(items)})
