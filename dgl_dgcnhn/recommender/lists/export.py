"""A model as Parquet files, written block by block."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.model.stored import ATTRIBUTES, MODEL, SOURCES, UNTRAINED, StoredModel
from dgl_dgcnhn.recommender.terms.term import ExportColumns, by_age_and_strength
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.files import VERSION_TAG
from dgl_dgcnhn.storage.locations import Location, local_copy
from dgl_dgcnhn.storage.locks import locked_folder
from dgl_dgcnhn.trainer.embeddings import Embeddings

USERS_FILE = "users.parquet"
ITEMS_FILE = "items.parquet"
BLEND_FILE = "blend.json"


_VALUES_AT_A_TIME = 2**22


def links_file(name: str) -> str:
    return f"{name}.parquet"


def links_schema(id_type: pa.DataType) -> pa.Schema:
    return pa.schema({"source": id_type, "target": id_type, "weight": pa.float32()}, metadata=VERSION_TAG)


def _id_lists(model: StoredModel, pairs: csr_array) -> pa.ListArray:
    return pa.ListArray.from_arrays(pairs.indptr, model.ids["item"].take(pairs.indices))


def _of_users(model: StoredModel, numbers: np.ndarray) -> ExportColumns:
    settings = model.config.blend
    stored = model.run.model.embeddings.users
    users = model.users(numbers)
    history = users.history
    barred = model.barred(numbers, with_held_out=not settings.repeats)
    barred = users.hidden if history.has_types else barred  # since `seen` then holds what may be listed too
    columns = {
        "embedding": stored.embedding.take(numbers),
        "base_embedding": stored.weight.take(numbers),
        "hidden": _id_lists(model, Pairs.none(history.matrix.shape).matrix if barred is None else barred),
        "seen": _id_lists(model, history.matrix),
        "seen_weight": by_age_and_strength(settings.shared, history),
    }
    for term in model.config.blend.terms:
        columns |= term.export_users(users, model.items)
    if model.ranker:
        shifts = model.exact.reranked(users).shifts(len(model.all_items))
        columns |= {"reranked": _id_lists(model, shifts), "reranked_shift": shifts}
    sources = np.select([~users.cold, users.described], [MODEL, ATTRIBUTES], UNTRAINED)
    return columns | {"cold": users.cold, "source": SOURCES.take(sources)}


def _of_items(model: StoredModel, numbers: np.ndarray) -> ExportColumns:
    stored = numbers[numbers < len(model.stored_items)]
    columns = {
        "embedding": cast(Embeddings, model.items.embeddings).dot_product().vectors_of(numbers).cpu().numpy(),
        "base_embedding": np.pad(
            model.run.model.embeddings.items.weight.take(stored), ((0, len(numbers) - len(stored)), (0, 0))
        ),
        "bias": model.bias[numbers],
        "cold_score": model.fallback.scores[numbers],
    }
    for term in model.config.blend.terms:
        columns |= term.export_items(numbers, model.items)
    return columns | {"source": SOURCES.take(model.sources[numbers])}


def _as_arrow(column: object) -> object:
    if isinstance(column, csr_array):
        return pa.ListArray.from_arrays(column.indptr, column.data)
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    return column


def _write_rows(
    model: StoredModel, ids: pa.Array, columns_of: Callable[[StoredModel, np.ndarray], ExportColumns], path: Path
) -> None:
    def table(numbers: np.ndarray) -> pa.Table:
        columns = {name: _as_arrow(column) for name, column in columns_of(model, numbers).items()}
        return pa.table({"id": ids.take(numbers), **columns}, metadata=files.VERSION_TAG)

    mean_history = model.run.summary["interactions"] // len(model.ids["user"])
    step = max(1, _VALUES_AT_A_TIME // (model.config.model.dim + mean_history + model.config.ranker.candidates))
    with pq.ParquetWriter(path, table(np.arange(1)).schema, use_dictionary=False) as writer:
        for start in range(0, len(ids), step):
            writer.write_table(table(np.arange(start, min(start + step, len(ids)))))


def _write_links(ids: pa.Array, weights: csr_array, path: Path) -> None:
    pairs = weights.tocoo()
    schema = links_schema(ids.type)
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, pairs.nnz, _VALUES_AT_A_TIME):
            block = slice(start, start + _VALUES_AT_A_TIME)
            columns = [ids.take(pairs.row[block]), ids.take(pairs.col[block]), pairs.data[block]]
            writer.write_table(pa.table(columns, schema=schema))


def _earlier_links(model: StoredModel, out: Location) -> list[str]:
    """Returns the files of weights that an earlier export left there. A user's own file may have such a name."""

    def holds_links(path: Location) -> bool:
        with suppress(OSError, pa.ArrowInvalid), local_copy(path) as copy:
            return pq.read_schema(copy).names == links_schema(pa.string()).names
        return False

    names = [links_file(name) for term in model.config.blend.terms for name in term.stores]
    return [name for name in names if holds_links(out / name)] if (out / BLEND_FILE).exists() else []


def export(model: StoredModel, out: Location, force: bool) -> None:
    settings = model.config.blend
    links = {
        links_file(name): x for term in model.config.blend.terms for name, x in term.export_links(model.items).items()
    }
    weights = {name: value for term in model.config.blend.terms for name, value in term.export_weights().items()}
    names = [USERS_FILE, ITEMS_FILE, *links, BLEND_FILE]
    with locked_folder(out):
        for name in names:
            files.refuse_to_overwrite(out / name, force)
        with files.staged_files(out, [*_earlier_links(model, out), *names]) as staging:
            _write_rows(model, model.ids["user"], _of_users, staging / USERS_FILE)
            _write_rows(model, model.ids["item"], _of_items, staging / ITEMS_FILE)
            for name, matrix in links.items():
                _write_links(model.ids["item"], matrix, staging / name)
            lists_seen_items = settings.repeats or model.items.has_types
            files.write_record(staging / BLEND_FILE, weights | {"repeats": lists_seen_items})
