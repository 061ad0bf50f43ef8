"""A finished run's users, items and ranker, under global ids."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import encode
from dgl_dgcnhn.data.ids import joined
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.content import predicted
from dgl_dgcnhn.ranking.scorers import DotProduct, Scorer, Users
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.serving.fold_in import FoldIn
from dgl_dgcnhn.serving.lookup import Lookup
from dgl_dgcnhn.store.features import Features
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun
from dgl_dgcnhn.store.rows import Column

log = logging.getLogger(__name__)

MODEL, FEATURES, UNTRAINED, POPULAR, UNKNOWN = range(5)
SOURCES = pa.array(["model", "features", "untrained", "popular", "unknown"])  # of a vector or a score

_ROWS_TRANSPOSED_AT_A_TIME = 2**12


class Served:
    """Each piece is read when it is first needed. The number of an unknown user or item is -1."""

    def __init__(
        self, run: FinishedRun, device: torch.device, items: pa.Array | None = None, added: Sequence[Features] = ()
    ) -> None:
        """`items` has the run's own ids, and then those of the `added` items."""
        self.run, self.device, self._added = run, device, added
        self.ids = {"user": run.ids("user"), "item": run.ids("item") if items is None else items}
        self.lookup = {t: Lookup(ids, t == "user" or not added) for t, ids in self.ids.items()}
        self.all_items = np.arange(len(self.ids["item"]))
        self.stored_items = self.all_items[: len(run.ids("item"))]

    def with_items(self, source: Any) -> "Served":
        """With the items of that table that it doesn't have yet."""
        if (vocabulary := self.run.model.vocabulary) is None:
            raise UserError(f"{self.run.path} has no features to score new items by. Train with data.item_features.")
        catalogue = read_catalogue(source, self.run.config.data, self.ids["item"])
        described = catalogue.ids.unique()
        added = described.filter(self.lookup["item"].numbers(described) < 0)
        if known := len(described) - len(added):
            log.warning(f"Warning: {known:,} of the new items are in the run, and stay as they are.")
        if not len(added):
            return self
        numbers = pc.index_in(catalogue.ids, added).fill_null(-1).to_numpy()
        features = encode(catalogue, numbers, len(added), vocabulary)
        return Served(self.run, self.device, joined(self.ids["item"], added), [*self._added, features])

    @cached_property
    def item_vectors(self) -> torch.Tensor:
        """Laid out column by column, in which order a CPU scores one user up to four times as fast."""
        model, vectors = self.run.model, np.empty((len(self.all_items), self.run.config.model.dim), np.float32, "F")
        for some in np.array_split(self.stored_items, len(self.stored_items) // _ROWS_TRANSPOSED_AT_A_TIME + 1):
            vectors[some] = model.items.embedding.take(some)
        if self._added:
            added = [predicted(features.rows, model.feature_map()) for features in self._added]
            vectors[len(self.stored_items) :] = torch.cat(added).numpy()
        return torch.from_numpy(vectors).to(self.device)

    @cached_property
    def directions(self) -> torch.Tensor:
        return F.normalize(self.item_vectors)

    @cached_property
    def facts(self) -> ItemFacts:
        model, items, total = self.run.model, self.stored_items, len(self.all_items)
        stored, added, neighbours, features = model.items, (0, total - len(items)), None, None
        recent = np.pad(stored.recent.take(items), added) if stored.recent.exists() else None
        if stored.neighbours.exists():
            (neighbours := stored.neighbours.take_sparse(items, total)).resize(total, total)
        if model.vocabulary:
            blocks = stored.features.take_sparse(items, model.vocabulary.size), *(each.rows for each in self._added)
            features = vstack(blocks, format="csr")
        return ItemFacts(np.pad(stored.degree.take(items), added), recent, neighbours, features)

    @cached_property
    def feature_values(self) -> pa.Table:
        tables, first = [self.run.model.feature_values()], len(self.stored_items)
        for features in self._added:
            items = pc.add(features.values["item"], pa.scalar(first, pa.int32()))
            tables.append(features.values.set_column(0, "item", items).cast(tables[0].schema))
            first += features.rows.shape[0]
        return pa.concat_tables(tables)

    @cached_property
    def ranker(self) -> Ranker:
        return self.facts.ranker(self.run.config.blend, DotProduct.of(self.item_vectors))

    @cached_property
    def terms(self) -> dict[str, tuple[float, Scorer]]:
        """Those that the ranker adds up, with their weights."""
        blend = self.run.config.blend
        scorers = self.facts.scorers(blend, DotProduct.of(self.item_vectors))
        return {name: (getattr(blend, name), scorer) for name, scorer in scorers.items() if getattr(blend, name)}

    @cached_property
    def fold_in(self) -> FoldIn:
        return FoldIn(self.run.model)

    @cached_property
    def sources(self) -> np.ndarray:
        """What each item's vector comes from, as its place in SOURCES."""
        return np.select([self.facts.untrained, self.facts.new], [UNTRAINED, FEATURES], MODEL).astype(np.int8)

    def degree(self, users: np.ndarray) -> np.ndarray:
        return self.run.model.users.degree.take(np.maximum(users, 0)) * (users >= 0)

    def _pairs(self, column: Column, users: np.ndarray) -> Pairs:
        if not column.exists():
            return Pairs.none((len(users), len(self.all_items)))
        stored = column.take_pairs(np.maximum(users, 0), len(self.all_items))
        return stored if users.min(initial=0) >= 0 else stored.where(users[stored.users] >= 0)

    def history(self, users: np.ndarray) -> Pairs:
        return self._pairs(self.run.model.users.seen, users)

    def dislikes(self, users: np.ndarray) -> csr_array:
        return self._pairs(self.run.model.users.dislikes, users).matrix

    def held_out(self, users: np.ndarray) -> csr_array:
        """Returns the users' own items that training set aside for the test."""
        return self._pairs(self.run.model.users.held_out, users).matrix

    def barred(self, users: np.ndarray, repeats: bool) -> csr_array | None:
        """Returns what the users' lists must not hold, beside their histories."""
        stored = self.run.model.users
        columns = [stored.dislikes] if repeats else [stored.dislikes, stored.held_out]
        matrices = [self._pairs(column, users).matrix for column in columns if column.exists()]
        return sum(matrices[1:], matrices[0]) if matrices else None

    def users(self, numbers: np.ndarray, new_only: bool = False) -> Users:
        vectors = torch.from_numpy(self.run.model.users.embedding.take(np.maximum(numbers, 0))).to(self.device)
        repeats = self.run.config.blend.repeats and not new_only
        return Users.of(vectors, self.history(numbers), repeats, self.barred(numbers, repeats))
