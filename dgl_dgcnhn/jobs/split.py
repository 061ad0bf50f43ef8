"""The splits as tables, for other tools."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.dataset import SPLITS, describe, read_dataset


def split_tables(data: Any, config: DataConfig) -> Iterator[tuple[str, pa.Table]]:
    """user, item, and if the split read times, `time`: whole numbers in their order. An empty split is left out."""
    dataset = read_dataset(data, config)
    describe(dataset.summary())
    for split in SPLITS:
        users, items = getattr(dataset, split).nonzero()
        columns = {"user": dataset.ids["user"].take(users), "item": dataset.ids["item"].take(items)}
        if len(users):
            yield split, pa.table(columns | ({"time": dataset.times[split]} if dataset.times else {}))
