"""One rank's share of a model while it is trained: how it ranks, and how it is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
import torch

from dgl_dgcnhn.distributed.folder import SharedFolder
from dgl_dgcnhn.distributed.rows import all_pairs, all_values, fetching_rows, rows_from_owners
from dgl_dgcnhn.recommend.blend import Blend, learn_items
from dgl_dgcnhn.recommend.index_building import MEASURED_USERS, IndexBuilder, sessions_like
from dgl_dgcnhn.store.features import OF_USERS, write_all_but_rows
from dgl_dgcnhn.store.model import FEATURE_MAP, ItemRows, UserRows, Weight
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.parts import DISLIKES, LEAKED
from dgl_dgcnhn.store.rows import Arrays, as_arrays
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.content import feature_map, with_features
from dgl_dgcnhn.terms.fold_in import FoldIn
from dgl_dgcnhn.terms.log import Context, TrainingLog
from dgl_dgcnhn.terms.scorers import DotProduct, Users
from dgl_dgcnhn.terms.term import Items

if TYPE_CHECKING:
    from dgl_dgcnhn.training.local_model import LocalModel

Vectors = dict[str, torch.Tensor]  # by node type: the whole rows of the nodes that this rank stores


class ModelShare:
    """Its methods are collectives."""

    def __init__(self, local: "LocalModel", context: Context | None = None) -> None:
        self._context = context or Context()
        self.local = local
        self.piece = local.piece
        self.world = local.world
        self.config = local.config
        self._feature_map: np.ndarray | None = None  # of the vectors that were completed last

    def log(self) -> TrainingLog:
        return TrainingLog.of_part(self.piece, self.world, self._context)

    @cached_property
    def items(self) -> Items:
        return learn_items(self.log(), self.config.blend)

    def train_terms(self) -> None:
        """Has the terms learn now if one of them trains, so that it doesn't happen within a step of the graph's."""
        if any(term.trains and term.is_on(self.config.blend.widest()) for term in TERMS):
            self.items  # noqa: B018

    def _item_vectors(self, vectors: Vectors) -> DotProduct:
        return DotProduct(partial(rows_from_owners, self.piece.nodes["item"], vectors["item"], self.world))

    def completed(self, vectors: Vectors) -> Vectors:
        """Returns the network's vectors, with those that the items' features predict mixed in."""
        if not self.piece.features:
            return vectors
        items = self.piece.nodes["item"]
        features = self.piece.features.rows
        settings = dict(self.config.blend)
        degree = all_values(items.owned_ids, items.owned_degree, self.world)
        vectors_of = self._item_vectors(vectors).vectors_of
        self._feature_map = feature_map(features, degree, vectors_of, settings["feature_ridge"])
        mixed = with_features(
            vectors["item"], features[items.owned_ids], items.owned_degree, self._feature_map, settings["feature_prior"]
        )
        return vectors | {"item": mixed}

    def vectors(self) -> Vectors:
        return self.completed(self.local.embeddings())

    @torch.no_grad()
    def of_new_users(self, history: Pairs, vectors: Vectors) -> torch.Tensor:
        """Returns the vectors that a stored model would give users of whom it knows only those items."""
        local = self.local
        nodes = self.piece.nodes["item"]
        device = vectors["item"].device
        degree = all_values(nodes.owned_ids, nodes.owned_degree, self.world)
        links = history.where(degree[history.matrix.indices] > 0)
        items = np.union1d(links.matrix.indices, [0])

        def rows_of(owned: torch.Tensor) -> np.ndarray:
            return rows_from_owners(nodes, owned, self.world, items).cpu().numpy()

        if not self.config.model.layers:
            shares = links.valued((1 / links.sizes[links.users]).astype(np.float32))
            return torch.from_numpy(shares[:, items] @ rows_of(vectors["item"])).to(device)
        base = local.layer_zero()
        outputs = chain([base], (h for h, _ in local.network.trace(local.shard, base)))
        layers = [rows_of(local.columns.to_rows(h["item"])) for h in islice(outputs, self.config.model.layers)]
        dense = [weight.cpu() for weight in local.dense.values()]
        fold_in = FoldIn(
            self.config.model, degree.__getitem__, lambda some: (x[items.searchsorted(some)] for x in layers), dense
        )
        return fold_in.embed(torch.zeros(len(links.sizes), self.config.model.dim), links.matrix).to(device)

    def blend(self, vectors: Vectors) -> Blend:
        return Blend(self.config.blend, self.items, {"embeddings": self._item_vectors(vectors)})

    @property
    def judges_by_index(self) -> bool:
        return self.config.eval.by_index and self.world.device.type == "cpu"

    def index_builder(self, vectors: Vectors) -> IndexBuilder | None:
        """Returns what builds the index of a large catalogue. It keeps the items' vectors, and not the network."""
        if not 0 < self.config.eval.index_items <= self.piece.nodes["item"].total:
            return None
        nodes = self.piece.nodes["user"]
        trained = np.flatnonzero(all_values(nodes.owned_ids, nodes.owned_degree, self.world))
        chosen = np.sort(np.random.default_rng(0).permutation(trained)[:MEASURED_USERS])
        rows = np.flatnonzero(np.isin(nodes.owned_ids, chosen))
        history = all_pairs(nodes.owned_ids[rows], self.piece.history_before("test")[rows], self.world)
        repeats = self.config.blend.repeats
        stored = Users.of(rows_from_owners(nodes, vectors["user"], self.world, chosen), history, repeats)
        items = self.piece.nodes["item"]
        sessions = sessions_like(history, all_values(items.owned_ids, items.owned_degree, self.world))
        new = Users.of(self.of_new_users(sessions, vectors), sessions, repeats)
        new = replace(new, is_new=np.ones(len(new), bool))
        kinds = [new[start : start + len(stored)] for start in range(0, len(new), len(stored))]
        return IndexBuilder(self.blend(vectors), [stored, *kinds], self.world)

    def indexed(self, vectors: Vectors, builder: IndexBuilder | None) -> Blend:
        """Returns the blend with the builder's index, if it gives one. Each rank then holds all items' vectors."""
        if (index := builder.whole() if builder else None) is None:
            return self.blend(vectors)
        table = self._item_vectors(vectors).vectors_of(np.arange(self.piece.nodes["item"].total))
        return Blend(self.config.blend, self.items, {"embeddings": DotProduct.of(table)}, index)

    @contextmanager
    def with_ranker(self, blend: Blend, vectors: Vectors) -> Iterator[Blend]:
        """Yields the blend with the config's trees, if there are any, to make this rank's lists in one call."""
        if blend.index or not self.config.ranker.inputs:
            yield blend.with_ranker(self.config.ranker)
            return
        with fetching_rows(self.piece.nodes["item"], vectors["item"], self.world) as fetch:
            graph = replace(self._item_vectors(vectors), fetch=fetch)
            yield replace(blend, given={"embeddings": graph}).with_ranker(self.config.ranker)

    def _user_rows(self, weight: np.ndarray, embedding: np.ndarray) -> UserRows:
        piece = self.piece
        test = piece.held_out["test"].matrix
        hides_test = any(self.world.gather(test.nnz)) and not piece.test_is_given
        return UserRows(
            weight=weight,
            embedding=embedding,
            degree=piece.nodes["user"].owned_degree,
            seen=piece.history_before("test"),
            learned=piece.history_before("valid").matrix,
            linked=piece.train_pairs().matrix if LEAKED in piece.held_out else None,
            dislikes=piece.held_out[DISLIKES].matrix if DISLIKES in piece.held_out else None,
            held_out=test if hides_test else None,
            attributes=piece.own_attributes(),
        )

    def save(self, out: SharedFolder, vectors: Vectors, user_metrics: Arrays) -> None:
        local = self.local
        users = self.piece.nodes["user"]
        items = self.piece.nodes["item"]
        weight = {name: local.stored(name, table).cpu().numpy() for name, table in local.parameters.items()}
        embedding = {ntype: rows.cpu().numpy() for ntype, rows in vectors.items()}
        features = None if self.items.features is None else self.items.features[items.owned_ids]

        arrays = as_arrays("user", user_metrics)
        arrays |= as_arrays("user", self._user_rows(weight["user"], embedding["user"]), users.owned_ids)
        arrays |= as_arrays(
            "item", ItemRows(weight["item"], embedding["item"], items.owned_degree, features), items.owned_ids
        )
        whole = {name for term in TERMS for name in term.stores_whole}
        for name, table in self.items.learned.items():
            if name not in whole:
                arrays |= as_arrays("item", {name: table[items.owned_ids]})
            elif self.world.leads:
                arrays |= as_arrays(name, Weight(table))
        for name in local.dense:
            arrays |= as_arrays(name, Weight(weight[name]))
        if self.world.leads:
            arrays |= as_arrays(FEATURE_MAP, Weight(self._feature_map))
        out.write_rows(arrays)
        if self.piece.features:
            out.write(partial(write_all_but_rows, self.piece.features))
        if self.piece.attributes:
            out.write(partial(write_all_but_rows, self.piece.attributes, stem=OF_USERS))
