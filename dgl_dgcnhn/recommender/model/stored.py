"""A model as a finished run has stored it, with its ids and its users' histories."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import encode
from dgl_dgcnhn.data.ids import joined
from dgl_dgcnhn.data.joins import Join, check_join
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.stored_features import Features
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.model.index import Index
from dgl_dgcnhn.recommender.model.lookup import IdIndex
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.graph import FEATURE_MAP, predicted
from dgl_dgcnhn.recommender.terms.term import Items, Table
from dgl_dgcnhn.storage.arrays import SharedArrays
from dgl_dgcnhn.trainer.rows import Column
from dgl_dgcnhn.trainer.validation.scorers import Users

log = logging.getLogger(__name__)

MODEL, FEATURES, UNTRAINED, POPULAR, UNKNOWN, ATTRIBUTES = range(6)
SOURCES = pa.array(["model", "features", "untrained", "popular", "unknown", "attributes"])  # of a vector or a score

_ROWS_TRANSPOSED_AT_A_TIME = 2**12


class StoredModel(Model):
    """Each piece is read when it is first needed. The number of an unknown user or item is -1."""

    def __init__(
        self,
        run: FinishedRun,
        device: torch.device,
        item_ids: pa.Array | None = None,
        added: Sequence[Features] = (),
        shared: Path | None = None,
    ) -> None:
        """`item_ids` has the run's own, and then those of the `added` items."""
        self.run = run
        self.config = run.config
        self.device = device
        self._added = added
        self._shared = SharedArrays(shared, run.version)
        self.ids = {"user": run.ids("user"), "item": run.ids("item") if item_ids is None else item_ids}
        self.lookup = {ntype: IdIndex(ids, in_order=ntype == "user" or not added) for ntype, ids in self.ids.items()}
        self.all_items = np.arange(len(self.ids["item"]))
        self.stored_items = self.all_items[: len(run.ids("item"))]

    def with_items(self, source: Any) -> "StoredModel":
        """Returns it with the items of that table that it doesn't have yet."""
        vocabulary = self.run.model.vocabulary
        if vocabulary is None:
            raise UserError(f"{self.run.path} has no features to score new items by. Train with data.item_features.")
        catalogue = read_catalogue(source, self.config.data, self.ids["item"], run=vocabulary)
        described = catalogue.ids.unique()
        places = self.lookup["item"].numbers(described)
        if not self.config.data.allow_unknown:
            join = Join("the table of new items", "the run", "item", None, "train with data.allow_unknown=true")
            check_join(join, described, places, self.ids["item"])
        added = described.filter(places < 0)
        if known := len(described) - len(added):
            log.warning(f"Warning: {known:,} of the new items are in the run, and stay as they are.")
        if not len(added):
            return self
        numbers = pc.index_in(catalogue.ids, added).fill_null(-1).to_numpy()
        features = encode(catalogue, numbers, len(added), vocabulary)
        return StoredModel(self.run, self.device, joined(self.ids["item"], added), [*self._added, features])

    def _read_vectors(self) -> list[np.ndarray]:
        """Column by column, a CPU scores all for one user up to four times as fast. An index needs a few whole rows."""
        stored = self.run.model
        vectors = np.empty((len(self.all_items), self.config.model.dim), np.float32, "C" if stored.index else "F")
        for some in np.array_split(self.stored_items, len(self.stored_items) // _ROWS_TRANSPOSED_AT_A_TIME + 1):
            vectors[some] = stored.embeddings.items.embedding.take(some)
        if self._added:
            mapping = stored.embeddings.whole(FEATURE_MAP)
            assert mapping is not None
            vectors[len(self.stored_items) :] = np.concatenate([predicted(each.rows, mapping) for each in self._added])
        return [vectors]

    def _sparse(self, column: Column, width: int) -> csr_array:
        def read() -> list[np.ndarray]:
            rows = column.take_sparse(self.stored_items, width)
            return [rows.data, rows.indices, rows.indptr]

        return csr_array(tuple(self._shared(column.field, read)), (len(self.stored_items), width))

    def _table(self, column: Column) -> Table:
        """Returns a stored table of the items, with zeros for the added ones."""
        total = len(self.all_items)
        if column.is_sparse():
            table = self._sparse(column, total)
            table.resize(total, total)
            return table
        rows = column.take(self.stored_items)
        return np.concatenate([rows, np.zeros((total - len(rows), *rows.shape[1:]), rows.dtype)])

    @cached_property
    def items(self) -> Items:  # type: ignore[override]
        stored = self.run.model
        features = None
        if stored.vocabulary:
            own = self._sparse(stored.item_features, stored.vocabulary.size)
            features = vstack([own, *(each.rows for each in self._added)], format="csr") if self._added else own
        columns = {name: stored.item_table(name) for term in TERMS for name in term.stores}
        learned = {name: self._table(column) for name, column in columns.items() if column.exists()}
        whole = {name: stored.embeddings.whole(name) for term in TERMS for name in term.stores_whole}
        learned |= {name: array for name, array in whole.items() if array is not None}
        (vectors,) = self._shared("vectors", self._read_vectors)
        embeddings = stored.embeddings.on(self.device).with_item_vectors(torch.from_numpy(vectors).to(self.device))
        return Items(self._table(stored.embeddings.items.degree), features, learned, self.device, embeddings)

    @cached_property
    def index(self) -> Index | None:  # type: ignore[override]
        stored = self.run.model.index
        can_use_one = not self._added and self.device.type == "cpu"
        return Index.of_pieces(stored.pieces(), stored.info) if stored and can_use_one else None

    def for_lists(self, new_only: bool) -> Model:
        return self.for_new_items if new_only else self

    @cached_property
    def feature_values(self) -> pa.Table:
        tables = [self.run.model.feature_values()]
        first = len(self.stored_items)
        for features in self._added:
            items = pc.add(features.values["item"], pa.scalar(first, pa.int32()))
            tables.append(features.values.set_column(0, "item", items).cast(tables[0].schema))
            first += features.rows.shape[0]
        return pa.concat_tables(tables)

    @cached_property
    def sources(self) -> np.ndarray:
        """What each item's vector comes from, as its place in SOURCES."""
        return np.select([self.items.untrained, self.items.new], [UNTRAINED, FEATURES], MODEL).astype(np.int8)

    def degree(self, users: np.ndarray) -> np.ndarray:
        return self.run.model.embeddings.users.degree.take(np.maximum(users, 0)) * (users >= 0)

    def _pairs(self, column: Column, users: np.ndarray, with_order: bool = False) -> Pairs:
        if not column.exists() or users.max(initial=-1) < 0 < len(users):
            return Pairs.none((len(users), len(self.all_items)))
        stored = column.take_pairs(np.maximum(users, 0), len(self.all_items), with_order)
        return stored if users.min(initial=0) >= 0 else stored.where(users[stored.users] >= 0)

    def history(self, users: np.ndarray, with_order: bool = False) -> Pairs:
        """Returns the users' items, and their order if it was stored, and the blend or the caller wants it."""
        return self._pairs(self.run.model.histories.seen, users, with_order or self.config.data.wants_order)

    def held_out(self, users: np.ndarray) -> Pairs:
        """Returns the users' own items that training set aside for the test."""
        return self._pairs(self.run.model.histories.held_out, users)

    def barred(self, users: np.ndarray, with_held_out: bool) -> csr_array | None:
        """Returns what the users' lists must not hold beside their histories: dislikes, and perhaps test items."""
        stored = self.run.model.histories
        columns = [stored.dislikes, stored.held_out] if with_held_out else [stored.dislikes]
        matrices = [self._pairs(column, users).matrix for column in columns if column.exists()]
        return sum(matrices[1:], matrices[0]) if matrices else None

    def attributes(self, users: np.ndarray) -> csr_array | None:
        """Returns users x tokens, if the model has any."""
        if (vocabulary := self.run.model.user_vocabulary) is None:
            return None
        stored = self.run.model.histories.attributes.take_sparse(np.maximum(users, 0), vocabulary.size)
        stored.data[np.repeat(users < 0, np.diff(stored.indptr))] = 0
        stored.eliminate_zeros()
        return stored

    def sources_of(self, users: Users, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns what each pair's score comes from, as its place in SOURCES."""
        of_the_cold = np.where(users.described[rows], ATTRIBUTES, POPULAR)
        return np.where(users.cold[rows], of_the_cold, self.sources[items])

    def users(self, numbers: np.ndarray, new_only: bool = False) -> Users:
        """Returns them as they were stored."""
        repeats = self.config.blend.repeats and not new_only
        barred = self.barred(numbers, with_held_out=not repeats)
        history = self.history(numbers)
        if new_only and history.has_types:
            barred = history.matrix if barred is None else history.matrix + barred
        cold = self.degree(numbers) == 0
        return Users.of(self.vectors_of(numbers), history, repeats, barred, cold, self.attributes(numbers))
