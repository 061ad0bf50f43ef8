"""Builds a model's index on any number of ranks. All place the same clusters, and each fills them with its share."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dgl_dgcnhn.common.limits import ITEMS_OF_A_CLUSTER, ITEMS_TO_PLACE_A_CLUSTER
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.recommend.blend import Blend
from dgl_dgcnhn.recommend.index import Index, searched_vectors
from dgl_dgcnhn.recommend.topk import best_of
from dgl_dgcnhn.store.index import IndexInfo
from dgl_dgcnhn.terms.scorers import Users

log = logging.getLogger(__name__)

LEAST_AGREEMENT = 0.98  # with the exact lists of AGREED items
AGREED = 20
MEASURED_USERS = 256
_MARGIN = 0.005
_ROUNDS = 6
_MOST_PROBED = 1 / 8  # of the clusters. Past that, it would hardly be quicker than the exact way
_ITEMS_AT_A_TIME = 2**14


def _own_vectors(blend: Blend, items: np.ndarray, world: World) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A collective: yields this rank's share of those items with their searched vectors, a block at a time."""
    own = slice(world.rank, None, world.size)
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        block = items[start : start + _ITEMS_AT_A_TIME]
        yield block[own].copy(), searched_vectors(blend, block)[own].copy()


def _centroids(blend: Blend, world: World) -> np.ndarray:
    """A collective: returns the clusters' directions, by spherical k-means on a sample of the items."""
    import faiss

    count = max(1, len(blend.bias) // ITEMS_OF_A_CLUSTER)
    drawn = np.random.default_rng(0).permutation(len(blend.bias))[: count * ITEMS_TO_PLACE_A_CLUSTER]
    sample = np.concatenate([vectors for _, vectors in _own_vectors(blend, np.sort(drawn), world)])
    centroids = F.normalize(torch.from_numpy(searched_vectors(blend, np.sort(drawn[:count]))))
    for _ in range(_ROUNDS):
        nearest = faiss.knn(sample, centroids.numpy(), 1, faiss.METRIC_INNER_PRODUCT)[1][:, 0]
        sums = torch.zeros_like(centroids).index_add_(0, torch.from_numpy(nearest), torch.from_numpy(sample))
        is_empty = ~world.sum(sums).any(1, keepdim=True)
        centroids = torch.where(is_empty, centroids, F.normalize(sums))
    return centroids.numpy()


def _filled_clusters(blend: Blend, world: World) -> Any:
    """A collective: returns faiss's inverted lists of this rank's items, with a byte for each number."""
    import faiss

    centroids = _centroids(blend, world)
    clusters: Any = faiss.index_factory(centroids.shape[1], f"IVF{len(centroids)},SQ8", faiss.METRIC_INNER_PRODUCT)
    clusters.by_residual = False
    clusters.quantizer.add(centroids)
    items = np.arange(len(blend.bias))
    extremes = [np.stack([x.min(0), x.max(0)]) for _, x in _own_vectors(blend, items, world) if len(x)]
    clusters.sq.train(world.concatenate(np.concatenate([centroids[:0], *extremes])))  # each column's range
    clusters.is_trained = True
    for ids, vectors in _own_vectors(blend, items, world):
        clusters.add_with_ids(vectors, ids)
    return clusters


@dataclass(frozen=True)
class _SharedIndex(Index):
    """Its clusters have only this rank's items, so a search is a collective."""

    world: World

    def search(self, query: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        scores, items = map(np.concatenate, zip(*self.world.gather(super().search(query, count)), strict=True))
        best = best_of(scores, count)
        return scores[best], items[best]


@dataclass(frozen=True)
class IndexBuilder:
    """Its methods are collectives."""

    blend: Blend
    users: Users  # on whose lists the index is measured; the same on every rank
    world: World

    @cached_property
    def piece(self) -> Index | None:
        """This rank's, with as few probes as find the users' exact lists, or None if that takes too many."""
        blend = self.blend
        exact = [row[row >= 0] for row in blend.lists(self.users, AGREED).items.cpu().numpy()]
        clusters = _filled_clusters(blend, self.world)
        probes = 4
        while True:
            # Candidates are scored exactly, so one of the exact list is listed if it is a candidate at all.
            tried = _SharedIndex(clusters, IndexInfo(probes, 0.0), self.world)
            found = (tried.candidates(blend, self.users[row : row + 1])[0] for row in range(len(exact)))
            agreed = sum(np.isin(items, candidates).sum() for items, candidates in zip(exact, found, strict=True))
            agreement = float(agreed / max(sum(map(len, exact)), 1))
            if agreement >= LEAST_AGREEMENT + _MARGIN:
                log.info(f"The index gives {agreement:.1%} of the exact lists, from {probes} of its clusters.")
                return Index(clusters, IndexInfo(probes, agreement))
            probes += probes // 2
            if probes > max(_MOST_PROBED * clusters.nlist, 8):
                log.info(f"An index would give only {agreement:.1%} of the exact lists, so the model has none.")
                return None

    def whole(self) -> Index | None:
        """Returns all ranks' pieces as one index."""
        if self.piece is None or self.world.size == 1:
            return self.piece
        own = self.piece.as_bytes()
        ends = np.cumsum(self.world.gather(len(own)))
        return Index.of_pieces(np.split(self.world.concatenate(own), ends[:-1]), self.piece.info)
