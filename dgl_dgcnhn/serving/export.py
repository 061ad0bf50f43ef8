"""Embeddings as Parquet files, written block by block."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.dataset import NODE_TYPES
from dgl_dgcnhn.store.export import vectors_file, vectors_schema
from dgl_dgcnhn.store.runs import FinishedRun

_VALUES_AT_A_TIME = 2**22


def _write_vectors(run: FinishedRun, ntype: str, path: Path) -> None:
    ids, stored, dim = run.ids(ntype), run.model.nodes(ntype), run.config.model.dim
    schema, step = vectors_schema(ids.type, dim), max(1, _VALUES_AT_A_TIME // dim)
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, len(ids), step):
            numbers = np.arange(start, min(start + step, len(ids)))
            rows = (column.take(numbers).ravel() for column in (stored.embedding, stored.weight))
            vectors = [pa.FixedSizeListArray.from_arrays(values, dim) for values in rows]
            writer.write_table(pa.table([ids[start : start + step], *vectors], schema=schema))


def export(run: FinishedRun, out: Path, force: bool) -> None:
    for ntype in NODE_TYPES:
        files.refuse_to_overwrite(vectors_file(out, ntype), force)
    # Both are whole before either takes its name, since user vectors only match the item vectors of their own run.
    with files.staged(vectors_file(out, "user")) as users, files.staged(vectors_file(out, "item")) as items:
        _write_vectors(run, "user", users)
        _write_vectors(run, "item", items)
