"""Embeddings as Parquet files, written block by block."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgl_dgcnhn import storage
from dgl_dgcnhn.runs import FinishedRun

_VALUES_AT_A_TIME = 2**22
_STORED_AS = {"embedding": "embedding", "base_embedding": "weight"}


def export(run: FinishedRun, out: Path, force: bool) -> None:
    files, dim = {ntype: out / f"{ntype}s.parquet" for ntype in ("user", "item")}, run.config.model.dim
    for path in files.values():
        storage.refuse_to_overwrite(path, force)
    # Both are whole before either takes its name, since user vectors only match the item vectors of their own run.
    with storage.staged(files["user"]) as users, storage.staged(files["item"]) as items:
        for ntype, staging in (("user", users), ("item", items)):
            ids, step = run.ids(ntype), max(1, _VALUES_AT_A_TIME // dim)
            fields = {"id": ids.type} | dict.fromkeys(_STORED_AS, pa.list_(pa.float32(), dim))
            schema = pa.schema(fields, metadata=storage.VERSION_TAG)
            with pq.ParquetWriter(staging, schema, use_dictionary=False) as writer:
                for start in range(0, len(ids), step):
                    numbers = np.arange(start, min(start + step, len(ids)))
                    rows = (run.rows.take(ntype, field, numbers).ravel() for field in _STORED_AS.values())
                    vectors = [pa.FixedSizeListArray.from_arrays(values, dim) for values in rows]
                    writer.write_table(pa.table([ids[start : start + step], *vectors], schema=schema))
