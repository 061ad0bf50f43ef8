"""A finished run's users, items and ranker, under global ids."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.scorers import DotProduct, Users
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.dataset import NODE_TYPES
from dgl_dgcnhn.store.runs import FinishedRun


class Served:
    """Each piece is read when it is first needed. The number of an unknown user or item is -1."""

    def __init__(self, run: FinishedRun, device: torch.device) -> None:
        self.run, self.device = run, device

    @cached_property
    def ids(self) -> dict[str, pa.Array]:
        return {ntype: self.run.ids(ntype) for ntype in NODE_TYPES}

    @cached_property
    def all_items(self) -> np.ndarray:
        return np.arange(len(self.ids["item"]))

    @cached_property
    def item_vectors(self) -> torch.Tensor:
        return torch.from_numpy(self.run.model.items.embedding.take(self.all_items)).to(self.device)

    @cached_property
    def facts(self) -> ItemFacts:
        stored, items = self.run.model.items, self.all_items
        recent = stored.recent.take(items) if stored.recent.exists() else None
        neighbours = stored.neighbours.take_sparse(items, len(items)) if stored.neighbours.exists() else None
        return ItemFacts(stored.degree.take(items), recent, neighbours)

    @cached_property
    def ranker(self) -> Ranker:
        return self.facts.ranker(self.run.config.blend, DotProduct.of(self.item_vectors))

    def numbers(self, ntype: str, ids: pa.Array) -> np.ndarray:
        """Matched as text. The hash table is built from the few asked for, not from the many known."""
        asked = ids.cast(pa.string()).dictionary_encode()
        which = pc.index_in(self.ids[ntype].cast(pa.string()), asked.dictionary).fill_null(-1).to_numpy()
        numbers = np.full(len(asked.dictionary), -1)
        numbers[which[which >= 0]] = np.flatnonzero(which >= 0)
        return numbers[asked.indices.to_numpy()]

    def degree(self, users: np.ndarray) -> np.ndarray:
        return self.run.model.users.degree.take(users.clip(min=0)) * (users >= 0)

    def seen(self, users: np.ndarray) -> csr_array:
        stored = self.run.model.users.seen.take_sparse(users.clip(min=0), len(self.all_items))
        seen = stored.multiply((users >= 0)[:, None]).tocsr()
        seen.eliminate_zeros()
        return seen

    def users(self, numbers: np.ndarray) -> Users:
        vectors = self.run.model.users.embedding.take(numbers.clip(min=0))
        return Users(torch.from_numpy(vectors).to(self.device), self.seen(numbers))
