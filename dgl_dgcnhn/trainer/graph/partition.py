"""Cuts a data set into parts."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.stored_features import OF_ITEMS, OF_USERS, write_features
from dgl_dgcnhn.data.summary import NODE_TYPES, write_ids
from dgl_dgcnhn.storage.contents import contents_of
from dgl_dgcnhn.trainer.graph import assignment
from dgl_dgcnhn.trainer.graph.locality import find_clusters
from dgl_dgcnhn.trainer.parts import (
    DISLIKES,
    Manifest,
    Nodes,
    Part,
    Positions,
    Sizes,
    side_tables_of,
    write_baskets,
    write_lookup,
    write_manifest,
    write_part,
)

log = logging.getLogger(__name__)

_OTHER = {"user": "item", "item": "user"}


class Partitioner:
    """Assigns the nodes, then builds parts one at a time."""

    def __init__(
        self, dataset: Dataset, parts: int, method: str = "auto", owner: dict[str, np.ndarray] | None = None
    ) -> None:
        self.dataset = dataset
        self.method = assignment.choose_method(method, dataset.train, parts)
        self.edges = {"user": dataset.train, "item": dataset.train.T.tocsr()}
        self.degree = {ntype: np.diff(matrix.indptr).astype(np.int32) for ntype, matrix in self.edges.items()}
        self.clusters = find_clusters(self.edges)
        self.pairs = {split: dataset.aged(split) for split in dataset.events}
        self.baskets = side_tables_of(dataset).baskets
        self.assign(parts, self.method, owner)

    def assign(self, parts: int, method: str = "auto", owner: dict[str, np.ndarray] | None = None) -> None:
        """Replaces the assignment so far, and spares finding the clusters again."""
        dataset = self.dataset
        clusters = self.clusters
        self.method = assignment.choose_method(method, dataset.train, parts)
        if owner is None and self.method == "metis":
            log.info("Assigning nodes with METIS, which shows no progress of its own.")
            owner = assignment.by_metis(dataset.train, parts)
        owner = owner or assignment.by_degree(self.degree, clusters, parts)
        self.id_at = {t: np.lexsort((-self.degree[t], clusters[t], owner[t])).astype(np.int32) for t in NODE_TYPES}
        self.position = {t: np.argsort(ids).astype(np.int32) for t, ids in self.id_at.items()}
        self.offsets = {t: np.searchsorted(owner[t][ids], np.arange(parts + 1)) for t, ids in self.id_at.items()}
        items = np.count_nonzero(self.degree["item"]) if dataset.features else dataset.train.shape[1]  # see `Sampler`
        drawable = (self.degree["user"] > 0) & (self.degree["user"] < items)
        self.lookup = Positions(self.position["user"][drawable], self.position["item"])

    def try_out(self, parts: int) -> list[Sizes]:
        """Assigns by the quick method. METIS tends to give smaller halos."""
        self.assign(parts, "balanced")
        return [self.part(index).sizes() for index in range(parts)]

    def part(self, index: int) -> Part:
        span = {t: slice(*self.offsets[t][index : index + 2]) for t in NODE_TYPES}
        owned = {t: self.id_at[t][span[t]] for t in NODE_TYPES}
        halo = {}
        ids = {}
        indptr = {}
        indices = {}
        for dst, src in _OTHER.items():
            rows = self.edges[dst][owned[dst]]
            sources = self.position[src][rows.indices]
            outside = np.zeros(len(self.position[src]), bool)
            outside[sources] = True
            outside[span[src]] = False
            halo[src] = np.flatnonzero(outside).astype(np.int32)
            ids[src] = np.concatenate([owned[src], self.id_at[src][halo[src]]])
            local = np.empty(len(outside), np.int32)
            local[self.position[src][ids[src]]] = np.arange(len(ids[src]))
            indptr[dst] = rows.indptr.astype(np.int64)
            indices[dst] = local[sources]
        nodes = {
            t: Nodes(ids[t], self.degree[t][ids[t]], halo[t], self.offsets[t], indptr[t], indices[t]) for t in owned
        }
        held_out = {split: self.pairs[split][owned["user"]] for split in ("valid", "test")}
        train = self.pairs["train"]
        edge_data = train.edge_data and replace(train, order=None)[owned["user"]].edge_data
        order = None if train.order is None else train.order[owned["user"]]
        if self.dataset.dislikes:
            held_out[DISLIKES] = self.dataset.dislikes[owned["user"]]
        test_is_given = "test" in self.dataset.given_splits
        features = self.dataset.features
        return Part(
            nodes,
            held_out,
            self.lookup,
            edge_data,
            features,
            test_is_given,
            order,
            self.baskets,
            self.dataset.attributes,
        )


def write_parts(partitioner: Partitioner, config: DataConfig, folder: Path) -> Manifest:
    dataset = partitioner.dataset
    sizes = []
    checksums = []
    folder.mkdir()
    for index in progress_bar(range(len(partitioner.offsets["user"]) - 1), desc="writing", unit="part"):
        part = partitioner.part(index)
        write_part(folder, index, part)
        sizes.append(part.sizes())
        checksums.append(part.checksum())
    write_lookup(folder, partitioner.lookup)
    checksums.append(partitioner.lookup.checksum())
    write_ids(folder, dataset.ids)
    for stem, features in ((OF_ITEMS, dataset.features), (OF_USERS, dataset.attributes)):
        if features:
            write_features(folder, features, stem)
    if partitioner.baskets is not None:
        write_baskets(folder, partitioner.baskets)
    settings = config.model_dump(mode="json")
    summary = dataset.summary()
    contents = contents_of(folder.iterdir())
    manifest = Manifest(
        dataset.fingerprint,
        settings,
        summary,
        partitioner.method,
        sizes,
        checksums,
        dataset.repeats,
        contents,
        dataset.event_digest,
    )
    write_manifest(folder, manifest)
    return manifest
