"""An approximate index over a large catalogue. It and the terms only name candidates, which are then scored exactly."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dgl_dgcnhn.recommend.topk import best_of
from dgl_dgcnhn.store.index import IndexInfo
from dgl_dgcnhn.store.pairs import are_in
from dgl_dgcnhn.terms.scorers import DotProduct, Users

if TYPE_CHECKING:
    from dgl_dgcnhn.recommend.blend import Blend

log = logging.getLogger(__name__)

DEPTH = 100  # of the lists that it gives
LEAST_AGREEMENT = 0.98  # with the exact lists of AGREED items
AGREED = 20
MEASURED_USERS = 256
_MARGIN = 0.005
_FOUND = 200  # by the vectors, beside as many as are hidden
_MOST_FOUND = 2000
_ROWS_OF_A_CLUSTER = 256
_ROWS_TO_PLACE_ONE = 40
_ROUNDS = 6
_LANES = 8
_MOST_PROBED = 1 / 8  # of the clusters. Past that, it would hardly be quicker than the exact way


def _products(blend: "Blend") -> list[tuple[float, DotProduct]]:
    return [(weight, scorer) for weight, scorer in blend.personal if isinstance(scorer, DotProduct)]


def _padded(columns: list[np.ndarray]) -> np.ndarray:
    """Returns them side by side, at a width for which faiss has vector instructions."""
    zeros = np.zeros((len(columns[0]), -sum(each.shape[1] for each in columns) % _LANES), np.float32)
    return np.concatenate([*columns, zeros], 1, dtype=np.float32)


def searched_vectors(blend: "Blend") -> np.ndarray:
    """Returns for each item all of its vectors and its bias, end to end. It is a collective."""
    items = np.arange(len(blend.bias))
    tables = [weight * scorer.vectors_of(items).cpu().numpy() for weight, scorer in _products(blend)]
    return _padded([*tables, blend.bias[:, None]])


@dataclass(frozen=True)
class Index:
    clusters: Any  # faiss's inverted lists of the searched vectors
    info: IndexInfo

    @staticmethod
    def of(vectors: np.ndarray) -> "Index":
        """Clusters go by direction, and one that has longer vectors is probed sooner."""
        import faiss

        count = max(1, len(vectors) // _ROWS_OF_A_CLUSTER)
        clusters: Any = faiss.index_factory(vectors.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
        clusters.cp.niter = _ROUNDS
        clusters.cp.min_points_per_centroid = 1
        clusters.by_residual = False
        clusters.train(vectors[:: max(1, _ROWS_OF_A_CLUSTER // _ROWS_TO_PLACE_ONE)])
        clusters.sq.train(vectors)
        clusters.add(vectors)
        return Index(clusters, IndexInfo(1, 0.0))

    @staticmethod
    def of_bytes(content: np.ndarray, info: IndexInfo) -> "Index":
        import faiss

        return Index(faiss.deserialize_index(content), info)

    def as_bytes(self) -> np.ndarray:
        import faiss

        return faiss.serialize_index(self.clusters)

    @cached_property
    def _parameters(self) -> Any:
        import faiss

        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = self.info.probes
        return parameters

    def _found(self, blend: "Blend", user: Users) -> np.ndarray:
        queries = [scorer.queries(user).cpu().numpy() for _, scorer in _products(blend)]
        query = _padded([*queries, np.ones((1, 1))])
        count = min(_FOUND + user.hidden.nnz, _MOST_FOUND)
        found = self.clusters.search(query, count, params=self._parameters)[1][0]
        return found[found >= 0]

    def best(self, blend: "Blend", user: Users, eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to DEPTH items for one user, best first, and their exact scores."""
        if user.cold[0] and user.described[0]:  # no candidates are named for what attributes add
            return eligible[:0], np.zeros(0, np.float32)
        terms = blend.for_the_cold if user.cold[0] else blend.personal
        named = [(weight, *scorer.near(user)) for weight, scorer in terms]
        found = [] if user.cold[0] else [self._found(blend, user)]
        items = np.sort(np.concatenate([*found, *(candidates for _, candidates, _ in named)]))
        items = items[(np.diff(items, prepend=-1) > 0) & ~are_in(items, np.sort(user.hidden.indices))]
        if len(eligible) < user.hidden.shape[1]:
            items = items[are_in(items, eligible)]
        scores = np.zeros(len(items), np.float32)
        for weight, _, scores_of in named if len(items) else ():
            scores += np.float32(weight) * scores_of(items)
        best = best_of(scores, DEPTH)
        return items[best], scores[best]


def measured(index: Index, blend: "Blend", users: Users) -> Index | None:
    """Returns it with as few probes as give those users their exact lists, or None if that takes too many."""
    exact = [set(row) - {-1} for row in blend.lists(users, AGREED).items.tolist()]
    everything = np.arange(len(blend.bias))
    probes = 4
    while True:
        tried = Index(index.clusters, IndexInfo(probes, 0.0))
        lists = (tried.best(blend, users[row : row + 1], everything)[0][:AGREED] for row in range(len(users)))
        shared = sum(len(items.intersection(found.tolist())) for items, found in zip(exact, lists, strict=True))
        agreement = shared / max(sum(map(len, exact)), 1)
        if agreement >= LEAST_AGREEMENT + _MARGIN:
            log.info(f"The index gives {agreement:.1%} of the exact lists, from {probes} of its clusters.")
            return Index(index.clusters, IndexInfo(probes, agreement))
        probes += probes // 2
        if probes > max(_MOST_PROBED * index.clusters.nlist, 8):
            log.info(f"An index would give only {agreement:.1%} of the exact lists, so the model has none.")
            return None
