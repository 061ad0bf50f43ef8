"""The splits as tables, for other tools."""

from collections.abc import Iterator

import pyarrow as pa

from dgl_dgcnhn.data.dataset import Dataset

_ROWS_AT_A_TIME = 2**18


def split_tables(dataset: Dataset, split: str) -> Iterator[pa.Table]:
    """user, item, and if the split read times, `time`: whole numbers in their order."""
    users, items = getattr(dataset, split).nonzero()
    for rows in (slice(start, start + _ROWS_AT_A_TIME) for start in range(0, len(users), _ROWS_AT_A_TIME)):
        columns = {"user": dataset.ids["user"].take(users[rows]), "item": dataset.ids["item"].take(items[rows])}
        yield pa.table(columns | ({"time": dataset.times[split][rows]} if dataset.times else {}))
