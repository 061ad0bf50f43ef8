"""A model as Parquet files, written block by block."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from dgl_dgcnhn.ranking.history import by_age_and_strength, by_habit
from dgl_dgcnhn.serving.served import MODEL, SOURCES, UNTRAINED, Served
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.dataset import NODE_TYPES
from dgl_dgcnhn.store.export import (
    BLEND_FILE,
    NEIGHBOURS_FILE,
    BlendInfo,
    neighbours_schema,
    vectors_file,
)
from dgl_dgcnhn.store.file_set import staged_set
from dgl_dgcnhn.store.locks import locked_folder

_VALUES_AT_A_TIME = 2**22


def _of_users(served: Served, numbers: np.ndarray) -> dict[str, Any]:
    stored, blend = served.run.model.users, served.run.config.blend
    columns = {"embedding": stored.embedding.take(numbers), "base_embedding": stored.weight.take(numbers)}
    barred = served.barred(numbers, blend.repeats)
    if barred is not None:
        columns["hidden"] = pa.ListArray.from_arrays(barred.indptr, served.ids["item"].take(barred.indices))
    if served.run.config.is_plain:
        return columns
    history = served.history(numbers)
    lists = {
        "seen": served.ids["item"].take(history.matrix.indices),
        "seen_weight": by_age_and_strength(blend, history).data,
        "seen_score": by_habit(blend, history).data * np.float32(blend.own_weight),
    }
    columns |= {name: pa.ListArray.from_arrays(history.matrix.indptr, values) for name, values in lists.items()}
    return columns | {"cold": served.degree(numbers) == 0}


def _of_items(served: Served, numbers: np.ndarray) -> dict[str, Any]:
    blend, facts, stored = served.run.config.blend, served.facts, numbers[numbers < len(served.stored_items)]
    base = np.pad(served.run.model.items.weight.take(stored), ((0, len(numbers) - len(stored)), (0, 0)))
    columns = {"embedding": served.item_vectors[torch.from_numpy(numbers)].cpu().numpy(), "base_embedding": base}
    if not served.run.config.is_plain:
        columns |= {"bias": facts.bias(blend)[numbers], "cold_score": facts.cold_scores(blend)[numbers]}
    if facts.features is not None:
        rows = facts.features[numbers]
        columns |= {"profile_weight": facts.profile_weights(blend)[numbers]}
        for name, values in (("tokens", rows.indices.astype(np.int32)), ("token_values", rows.data)):
            columns[name] = pa.ListArray.from_arrays(rows.indptr, values)
    return columns


def _write_vectors(served: Served, ntype: str, path: Path) -> None:
    ids, dim, of_nodes = served.ids[ntype], served.run.config.model.dim, _of_users if ntype == "user" else _of_items

    untrained_users = np.where(served.degree(np.arange(len(served.ids["user"]))) == 0, UNTRAINED, MODEL)
    sources = served.sources if ntype == "item" else untrained_users
    marked = not served.run.config.is_plain or np.any(sources != MODEL)

    def table(numbers: np.ndarray) -> pa.Table:
        columns = {"id": ids.take(numbers)} | of_nodes(served, numbers)
        columns |= {"source": SOURCES.take(sources[numbers])} if marked else {}
        for name in ("embedding", "base_embedding"):
            columns[name] = pa.FixedSizeListArray.from_arrays(columns[name].ravel(), dim)
        return pa.table(columns, metadata=files.VERSION_TAG)

    step = max(1, _VALUES_AT_A_TIME // (dim + served.run.summary["interactions"] // len(served.ids["user"])))
    with pq.ParquetWriter(path, table(np.arange(1)).schema, use_dictionary=False) as writer:
        for start in range(0, len(ids), step):
            writer.write_table(table(np.arange(start, min(start + step, len(ids)))))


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
        BLEND_FILE: partial(files.write_record, record=BlendInfo(blend.embeddings, blend.repeats)),
    }
    with locked_folder(out):
        for name in (names := [*writers, *of_a_blend]):
            files.refuse_to_overwrite(out / name, force)
        with staged_set(out, names) as staging:
            for name, write in (writers if served.run.config.is_plain else writers | of_a_blend).items():
                write(staging / name)
