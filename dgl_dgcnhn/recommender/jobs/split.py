"""One `split` command: the splits as tables, for other tools."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.data.dataset import Dataset, describe, read_dataset
from dgl_dgcnhn.data.pairs import COUNTS, TIMES, TYPES, WEIGHTS
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.summary import SPLITS
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import new_folder

_ROWS_AT_A_TIME = 2**18


def split_tables(dataset: Dataset, split: str) -> Iterator[pa.Table]:
    """Yields user, item, and if they were read, `time`, as whole numbers in their order, and `weight`.

    Under blend.repeats a pair has a row for each of its events, which share its latest time and its weight.
    With a target, `event_type` is the furthest step that a pair has reached.
    """
    pairs = dataset.pairs[split]
    rows = pairs.edge_values(COUNTS).astype(np.int32) if dataset.repeats else np.ones(pairs.matrix.nnz, np.int32)
    users = pairs.users
    entries = np.repeat(np.arange(len(rows), dtype=np.int32), rows)
    furthest = np.argmax([pairs.has(each) for each in range(len(TYPES))], 0) if dataset.target else None
    for at in np.split(entries, range(_ROWS_AT_A_TIME, len(entries), _ROWS_AT_A_TIME)):
        columns = {
            "user": dataset.ids["user"].take(users[at]),
            "item": dataset.ids["item"].take(pairs.matrix.indices[at]),
        }
        if furthest is not None:
            columns["event_type"] = pa.array([dataset.target, *TYPES[1:]]).take(furthest[at])
        columns |= {"time": pairs.edge_data[TIMES][at]} if TIMES in pairs.edge_data else {}
        yield pa.table(
            columns | ({"weight": pairs.edge_data[WEIGHTS][at] / rows[at]} if WEIGHTS in pairs.edge_data else {})
        )


def _dislikes_table(dataset: Dataset) -> pa.Table:
    """Returns user and item of the dislikes and returns that lists for the test split leave out."""
    assert dataset.dislikes is not None
    users, items = dataset.dislikes.known_before(SPLITS.index("test")).nonzero()
    return pa.table({"user": dataset.ids["user"].take(users), "item": dataset.ids["item"].take(items)})


def split(data: Any, out: Location, config: DataConfig, write: Callable[[Iterable[pa.Table], Path], None]) -> None:
    """`write` takes a file's tables, and its path without the suffix."""
    with new_folder(out) as staging:
        dataset = read_dataset(data, config)
        describe(dataset.summary())
        staging.mkdir()
        for name in SPLITS:
            if dataset.pairs[name].matrix.nnz:
                write(split_tables(dataset, name), staging / name)
        if dataset.dislikes:
            write([_dislikes_table(dataset)], staging / "dislikes")
