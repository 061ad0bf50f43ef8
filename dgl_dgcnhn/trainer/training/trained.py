"""The embeddings while the ranks still hold them in shares."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from itertools import chain, islice
from typing import Self

import numpy as np
import torch

from dgl_dgcnhn.common.memory import collect_if_alive, release_free_pages
from dgl_dgcnhn.data.summary import NODE_TYPES
from dgl_dgcnhn.trainer.distributed.folder import SharedFolder
from dgl_dgcnhn.trainer.distributed.rows import all_values, fetching_rows, rows_from_owners
from dgl_dgcnhn.trainer.embeddings import (
    EMBEDDINGS_FILE,
    Embeddings,
    EmbeddingsInfo,
    LayerRows,
    NodeRows,
    TrainedUserRows,
    WeightRows,
    layer_stem,
)
from dgl_dgcnhn.trainer.fold_in import FoldIn
from dgl_dgcnhn.trainer.parts import LEAKED
from dgl_dgcnhn.trainer.rows import Arrays, as_arrays
from dgl_dgcnhn.trainer.run_folder import Attention
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.validation.metrics import in_groups
from dgl_dgcnhn.trainer.validation.scorers import DotProduct


class TrainedEmbeddings(Embeddings):
    """Making them is a collective. This rank holds the whole rows of the nodes of `piece`."""

    def __init__(self, local: LocalModel) -> None:
        self.config = local.config.model
        self.world = local.world
        self.piece = local.piece
        self._local = local
        vectors = local.embeddings()
        self._users = vectors["user"]
        self.item_vectors = vectors["item"]
        self._table: torch.Tensor | None = None
        self._fetch: Callable[[np.ndarray], torch.Tensor] | None = None

    @property
    def item_ids(self) -> np.ndarray:
        return self.piece.nodes["item"].owned_ids

    @cached_property
    def item_degree(self) -> np.ndarray:
        return all_values(self.item_ids, self.piece.nodes["item"].owned_degree, self.world)

    def user_vectors(self, users: np.ndarray) -> torch.Tensor:
        owned = self.piece.nodes["user"].owned_ids
        by_id = np.argsort(owned)
        return self._users[torch.from_numpy(by_id[owned.searchsorted(users, sorter=by_id)])]

    def gathered_user_vectors(self, users: np.ndarray) -> torch.Tensor:
        """A collective: returns the vectors of any users, whose ids ascend."""
        return rows_from_owners(self.piece.nodes["user"], self._users, self.world, users)

    def dot_product(self) -> DotProduct:
        if self._table is not None:
            return DotProduct.of(self._table)
        rows = partial(rows_from_owners, self.piece.nodes["item"], self.item_vectors, self.world)
        return DotProduct(rows, fetch=self._fetch)

    def with_all_items(self) -> Self:
        """A collective: returns them with all items' vectors on each rank."""
        other = copy(self)
        vars(other).update(_table=self.dot_product().vectors_of(np.arange(self.piece.nodes["item"].total)))
        return other

    @contextmanager
    def fetching(self) -> Iterator[Self]:
        """A collective: yields them with a scorer that each rank may ask for other items, and not equally often."""
        with fetching_rows(self.piece.nodes["item"], self.item_vectors, self.world) as fetch:
            other = copy(self)
            vars(other).update(_fetch=fetch)
            yield other

    def release_the_network(self) -> None:
        """Leaves only the items' vectors."""
        dropped = weakref.ref(self._local)
        for name in ("_local", "_users", "fold_in"):
            vars(self).pop(name, None)
        collect_if_alive(dropped)
        release_free_pages()

    @cached_property
    def fold_in(self) -> FoldIn:
        local = self._local

        @torch.no_grad()
        def of_items(items: np.ndarray) -> Iterator[np.ndarray]:
            base = local.layer_zero()
            outputs = chain([base], (h for h, _ in local.network.trace(local.shard, base)))
            for h in islice(outputs, local.config.model.layers):
                owned = local.columns.to_rows(h["item"])
                yield rows_from_owners(local.piece.nodes["item"], owned, local.world, items).cpu().numpy()

        dense = [weight.detach().cpu().numpy() for weight in local.dense.values()]
        return FoldIn(self.config, self.item_degree.__getitem__, of_items, dense)

    @torch.no_grad()
    def save_inner_layers(self, out: SharedFolder) -> Attention:
        """A collective. It propagates once more, so that only one layer is held. Returns the mean attention."""
        local = self._local
        attention: Attention = {ntype: {} for ntype in NODE_TYPES}
        for layer, (h, weights) in enumerate(local.network.trace(local.shard, local.layer_zero()), 1):
            for ntype, nodes in local.part.nodes.items():
                for group, mask in in_groups(nodes.owned_degree).items():
                    sums = local.mode.world.sum(weights[ntype][torch.from_numpy(mask)].double().sum(0))
                    if sums.sum() > 0:  # a node's weights add up to one, so this total counts the nodes
                        means = dict(zip(self.config.norms, (sums / sums.sum()).tolist(), strict=True))
                        attention[ntype].setdefault(group, []).append(means)
            if layer < self.config.layers:
                rows = LayerRows(local.columns.to_rows(h["item"]).cpu().numpy())
                out.write_rows(as_arrays("item", rows, self.item_ids), layer_stem(layer))
        return attention

    def save(self, out: SharedFolder, beside: Arrays | None = None) -> None:
        """A collective: stores all but the inner layers. `beside` has further arrays for this rank's file."""
        local = self._local
        piece = self.piece
        users = piece.nodes["user"]
        weight = {name: local.stored(name, table).cpu().numpy() for name, table in local.parameters.items()}
        learned = piece.history_before("valid").matrix
        linked = piece.train_pairs().matrix if LEAKED in piece.held_out else None
        of_users = TrainedUserRows(weight["user"], self._users.cpu().numpy(), users.owned_degree, learned, linked)
        of_items = NodeRows(weight["item"], self.item_vectors.cpu().numpy(), piece.nodes["item"].owned_degree)
        arrays = as_arrays("user", of_users, users.owned_ids) | as_arrays("item", of_items, self.item_ids)
        for name in local.dense:
            arrays |= as_arrays(name, WeightRows(weight[name]))
        out.write_rows(arrays | (beside or {}))
        out.write_record(EMBEDDINGS_FILE, EmbeddingsInfo(self.world.size, self.config.model_dump(mode="json")))
