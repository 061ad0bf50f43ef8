"""A finished run's users, items and ranker, under global ids."""

import logging
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import encode
from dgl_dgcnhn.data.ids import joined
from dgl_dgcnhn.data.values import FLOAT_ID
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.content import predicted
from dgl_dgcnhn.ranking.scorers import DotProduct, Users
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.dataset import NODE_TYPES
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun

log = logging.getLogger(__name__)

Ids = Iterable[Any] | str | int


def _values(ids: Any) -> list[Any]:
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else ids.tolist() if hasattr(ids, "tolist") else ids
    several = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    return [one.as_py() if isinstance(one, pa.Scalar) else one for one in (ids if several else [ids])]


def _as_text(values: Iterable[Any]) -> pa.Array:
    try:
        return pa.array([one.decode() if isinstance(one, bytes) else str(one) for one in values], pa.string())
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise UserError(f"The id {error.object!r} is not UTF-8 text. Give it as in the data.") from None


class Served:
    """Each piece is read when it is first needed. The number of an unknown user or item is -1."""

    def __init__(self, run: FinishedRun, device: torch.device) -> None:
        self.run, self.device = run, device
        self.ids = {ntype: run.ids(ntype) for ntype in NODE_TYPES}
        self.stored_items = np.arange(len(self.ids["item"]))
        self._added: list[csr_array] = []  # the features of the items past those

    def with_items(self, source: Any) -> "Served":
        """With the items of that table that it doesn't have yet."""
        if (vocabulary := self.run.model.vocabulary) is None:
            raise UserError(f"{self.run.path} has no features to score new items by. Train with data.item_features.")
        catalogue = read_catalogue(source, self.run.config.data, self.ids["item"])
        described = catalogue.ids.unique()
        added = described.filter(self.numbers("item", described) < 0)
        if len(added) < len(described):
            log.warning(
                f"Warning: {len(described) - len(added):,} of the new items are in the run, and stay as they are."
            )
        if not len(added):
            return self
        numbers, wider = pc.index_in(catalogue.ids, added).fill_null(-1).to_numpy(), Served(self.run, self.device)
        wider.ids["item"] = joined(self.ids["item"], added)
        wider._added = [*self._added, encode(catalogue, numbers, len(added), vocabulary)]
        return wider

    @cached_property
    def all_items(self) -> np.ndarray:
        return np.arange(len(self.ids["item"]))

    @cached_property
    def item_vectors(self) -> torch.Tensor:
        vectors = torch.from_numpy(self.run.model.items.embedding.take(self.stored_items))
        added = [predicted(rows, self.run.model.feature_map()) for rows in self._added]
        return (torch.cat([vectors, *added]) if added else vectors).to(self.device)

    @cached_property
    def facts(self) -> ItemFacts:
        model, items, total = self.run.model, self.stored_items, len(self.all_items)
        stored, added, neighbours, features = model.items, (0, total - len(items)), None, None
        recent = np.pad(stored.recent.take(items), added) if stored.recent.exists() else None
        if stored.neighbours.exists():
            (neighbours := stored.neighbours.take_sparse(items, total)).resize(total, total)
        if model.vocabulary:
            features = vstack([stored.features.take_sparse(items, model.vocabulary.size), *self._added], format="csr")
        return ItemFacts(np.pad(stored.degree.take(items), added), recent, neighbours, features)

    @cached_property
    def ranker(self) -> Ranker:
        return self.facts.ranker(self.run.config.blend, DotProduct.of(self.item_vectors))

    def numbers(self, ntype: str, ids: pa.Array) -> np.ndarray:
        """Matched as text. The hash table is built from the few asked for, not from the many known."""
        asked = ids.cast(pa.large_string()).dictionary_encode()
        which = pc.index_in(self.ids[ntype].cast(pa.large_string()), asked.dictionary).fill_null(-1).to_numpy()
        numbers = np.full(len(asked.dictionary), -1)
        numbers[which[which >= 0]] = np.flatnonzero(which >= 0)
        return numbers[asked.indices.to_numpy()]

    def find(self, ntype: str, ids: Ids) -> tuple[pa.Array, np.ndarray]:
        """Their text and their numbers. 17850.0 is 17850 wherever training would have read it so."""
        values = _values(ids)
        numbers = self.numbers(ntype, text := _as_text(values))
        joins = self.run.config.data.join_float_ids or pa.types.is_integer(self.ids[ntype].type)
        whole: dict[int, Any] = {}
        for at in np.flatnonzero(numbers < 0).tolist():
            if isinstance(value := values[at], float | np.floating):
                whole |= {at: int(value)} if abs(float(value)) < 2**53 and value % 1 == 0 else {}
            elif joins and (match := re.match(FLOAT_ID, str(value))):
                whole[at] = match[1]
        if whole:
            numbers = self.numbers(ntype, text := _as_text(whole.get(at, value) for at, value in enumerate(values)))
        return text, numbers

    def sources(self, items: np.ndarray) -> pa.Array:
        """What each item's vector comes from."""
        return pc.if_else(pa.array(self.facts.new[items]), "features", "model")

    def degree(self, users: np.ndarray) -> np.ndarray:
        return self.run.model.users.degree.take(users.clip(min=0)) * (users >= 0)

    def history(self, users: np.ndarray) -> Pairs:
        stored = self.run.model.users.seen.take_pairs(users.clip(min=0), len(self.all_items))
        return stored if np.all(users >= 0) else stored.where(users[stored.users] >= 0)

    def users(self, numbers: np.ndarray, new_only: bool = False) -> Users:
        vectors = torch.from_numpy(self.run.model.users.embedding.take(numbers.clip(min=0))).to(self.device)
        return Users.of(vectors, self.history(numbers), self.run.config.blend.repeats and not new_only)
