"""A model as Parquet files, written block by block."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgl_dgcnhn.serving.served import Served
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.dataset import NODE_TYPES
from dgl_dgcnhn.store.export import (
    BLEND_FILE,
    NEIGHBOURS_FILE,
    BlendInfo,
    neighbours_schema,
    vectors_file,
    vectors_schema,
)
from dgl_dgcnhn.store.file_set import staged_set
from dgl_dgcnhn.store.locks import locked_folder

_VALUES_AT_A_TIME = 2**22


def _write_vectors(served: Served, ntype: str, path: Path) -> None:
    blend, dim = served.run.config.blend, served.run.config.model.dim
    ids, stored, step = served.ids[ntype], served.run.model.nodes(ntype), max(1, _VALUES_AT_A_TIME // dim)
    if not blend.is_plain and ntype == "user":  # their items are values too
        step = max(1, _VALUES_AT_A_TIME // (dim + served.run.summary["interactions"] // len(ids)))
    schema = vectors_schema(ntype, {t: known.type for t, known in served.ids.items()}, dim, not blend.is_plain)
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, len(ids), step):
            numbers = np.arange(start, min(start + step, len(ids)))
            rows = (column.take(numbers).ravel() for column in (stored.embedding, stored.weight))
            columns = [ids[start : start + step], *(pa.FixedSizeListArray.from_arrays(values, dim) for values in rows)]
            if not blend.is_plain and ntype == "user":
                seen = served.seen(numbers)
                items = pa.ListArray.from_arrays(seen.indptr.astype(np.int32), served.ids["item"].take(seen.indices))
                columns += [items, served.degree(numbers) == 0]
            elif not blend.is_plain:
                columns += [served.facts.bias(blend)[numbers], served.facts.cold_scores(blend)[numbers]]
            writer.write_table(pa.table(columns, schema=schema))


def _write_neighbours(served: Served, path: Path) -> None:
    ids, weights = served.ids["item"], served.facts.neighbours
    with pq.ParquetWriter(path, schema := neighbours_schema(ids.type)) as writer:
        if weights is not None:
            pairs = (served.run.config.blend.neighbours * weights).tocoo()
            for block in (slice(start, start + _VALUES_AT_A_TIME) for start in range(0, pairs.nnz, _VALUES_AT_A_TIME)):
                columns = [ids.take(pairs.row[block]), ids.take(pairs.col[block]), pairs.data[block]]
                writer.write_table(pa.table(columns, schema=schema))


def export(served: Served, out: Path, force: bool) -> None:
    blend = served.run.config.blend
    writers = {vectors_file(ntype): partial(_write_vectors, served, ntype) for ntype in NODE_TYPES}
    of_a_blend = {
        NEIGHBOURS_FILE: partial(_write_neighbours, served),
        BLEND_FILE: partial(files.write_record, record=BlendInfo(blend.embeddings)),
    }
    with locked_folder(out):
        for name in (names := [*writers, *of_a_blend]):
            files.refuse_to_overwrite(out / name, force)
        with staged_set(out, names) as staging:
            for name, write in (writers if blend.is_plain else writers | of_a_blend).items():
                write(staging / name)
