"""An approximate index over a large catalogue. It and the terms only name candidates, which are then scored exactly."""

from collections.abc import Callable, Iterable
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

DEPTH = 100  # of the lists that it gives
_FOUND = 200  # by the vectors, beside as many as are hidden
_MOST_FOUND = 2000
_LANES = 8


def _products(blend: "Blend") -> list[tuple[float, DotProduct]]:
    return [(weight, scorer) for weight, scorer in blend.personal if isinstance(scorer, DotProduct)]


def _padded(columns: list[np.ndarray]) -> np.ndarray:
    """Returns them side by side, at a width for which faiss has vector instructions."""
    zeros = np.zeros((len(columns[0]), -sum(each.shape[1] for each in columns) % _LANES), np.float32)
    return np.concatenate([*columns, zeros], 1, dtype=np.float32)


def searched_vectors(blend: "Blend", items: np.ndarray) -> np.ndarray:
    """Returns for each of those items all of its vectors and its bias, end to end. It is a collective."""
    tables = [weight * scorer.vectors_of(items).cpu().numpy() for weight, scorer in _products(blend)]
    return _padded([*tables, blend.bias[items, None]])


@dataclass(frozen=True)
class Index:
    clusters: Any  # faiss's inverted lists of the searched vectors
    info: IndexInfo

    @staticmethod
    def of_pieces(pieces: Iterable[np.ndarray], info: IndexInfo) -> "Index":
        """Each piece is `as_bytes` of the same clusters with other items."""
        import faiss

        others = map(faiss.deserialize_index, pieces)
        clusters = next(others)
        for other in others:
            clusters.merge_from(other, 0)
        return Index(clusters, info)

    def as_bytes(self) -> np.ndarray:
        import faiss

        return faiss.serialize_index(self.clusters)

    @cached_property
    def _parameters(self) -> Any:
        import faiss

        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = self.info.probes
        return parameters

    def search(self, query: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rough scores and the ids of up to `count` items."""
        (scores,), (items,) = self.clusters.search(query, count, params=self._parameters)
        return scores[items >= 0], items[items >= 0]

    def _found(self, blend: "Blend", user: Users) -> np.ndarray:
        queries = [scorer.queries(user).cpu().numpy() for _, scorer in _products(blend)]
        return self.search(_padded([*queries, np.ones((1, 1))]), min(_FOUND + user.hidden.nnz, _MOST_FOUND))[1]

    def candidates(self, blend: "Blend", user: Users) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Returns one user's candidates in ascending order, and what gives the exact scores of some of them."""
        terms = blend.for_the_cold if user.cold[0] else blend.personal
        named = [(weight, *scorer.near(user)) for weight, scorer in terms]
        found = [] if user.cold[0] else [self._found(blend, user)]
        items = np.sort(np.concatenate([*found, *(candidates for _, candidates, _ in named)]))

        def exact_scores(items: np.ndarray) -> np.ndarray:
            scores = np.zeros(len(items), np.float32)
            for weight, _, scores_of in named if len(items) else ():
                scores += np.float32(weight) * scores_of(items)
            return scores

        return items[(np.diff(items, prepend=-1) > 0) & ~are_in(items, np.sort(user.hidden.indices))], exact_scores

    def best(self, blend: "Blend", user: Users, eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to DEPTH items for one user, best first, and their exact scores."""
        if user.cold[0] and user.described[0]:  # no candidates are named for what attributes add
            return eligible[:0], np.zeros(0, np.float32)
        items, exact_scores = self.candidates(blend, user)
        if len(eligible) < user.hidden.shape[1]:
            items = items[are_in(items, eligible)]
        scores = exact_scores(items)
        best = best_of(scores, DEPTH)
        return items[best], scores[best]
