"""An approximate index over a large catalogue. It and the terms only name candidates, which are then scored exactly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dgl_dgcnhn.data.pairs import are_in
from dgl_dgcnhn.recommender.records.model import IndexInfo
from dgl_dgcnhn.trainer.validation.scorers import NO_ITEMS, DotProduct, Users
from dgl_dgcnhn.trainer.validation.topk import WeightedSum, best_of

DEPTH = 100  # of the lists that it gives, at most
_SHORT_HISTORY = 4  # items
_FOUND = 200  # by the vectors, beside as many as are hidden
_MOST_FOUND = 2000
_LANES = 8


class Sums(Protocol):
    """Those by which a model ranks."""

    @property
    def personal(self) -> WeightedSum: ...

    @property
    def for_the_cold(self) -> WeightedSum: ...

    @property
    def bias(self) -> np.ndarray: ...


def _products(sums: Sums) -> list[tuple[float, DotProduct]]:
    return [(weight, scorer) for weight, scorer in sums.personal if isinstance(scorer, DotProduct)]


def _padded(columns: list[np.ndarray]) -> np.ndarray:
    """Returns them side by side, at a width for which faiss has vector instructions."""
    zeros = np.zeros((len(columns[0]), -sum(each.shape[1] for each in columns) % _LANES), np.float32)
    return np.concatenate([*columns, zeros], 1, dtype=np.float32)


def searched_vectors(sums: Sums, items: np.ndarray) -> np.ndarray:
    """Returns for each of those items all of its vectors and its bias, end to end. It is a collective."""
    tables = [weight * scorer.vectors_of(items).cpu().numpy() for weight, scorer in _products(sums)]
    return _padded([*tables, sums.bias[items, None]])


def like_sessions(users: Users) -> np.ndarray:
    """Returns whether each is new or has had little. Their vectors are unlike the others', and are measured apart."""
    is_short = users.history.sizes <= _SHORT_HISTORY
    return is_short if users.is_new is None else is_short | users.is_new


def candidates(sums: Sums, user: Users, found: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Returns the items that a search has `found` or a term names, ascending, and what scores some of them exactly."""
    terms = sums.for_the_cold if user.cold[0] else sums.personal
    named = [(weight, *scorer.near(user)) for weight, scorer in terms]
    items = np.sort(np.concatenate([found[found >= 0], *(some for _, some, _ in named)]))

    def exact_scores(items: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(items), np.float32)
        for weight, _, scores_of in named if len(items) else ():
            scores += np.float32(weight) * scores_of(items)
        return scores

    return items[(np.diff(items, prepend=-1) > 0) & ~are_in(items, np.sort(user.hidden.indices))], exact_scores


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

    def search(self, sums: Sums, user: Users, probes: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rough scores and the ids of the best items by one user's vectors. -1 fills the places left."""
        import faiss

        query = _padded([*(scorer.queries(user).cpu().numpy() for _, scorer in _products(sums)), np.ones((1, 1))])
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = probes
        count = min(_FOUND + user.hidden.nnz, _MOST_FOUND)
        (scores,), (items,) = self.clusters.search(query, count, params=parameters)
        return scores, items

    def best(self, sums: Sums, user: Users, eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start of one user's list, and its exact scores.

        Only the best of the list without any rule were measured. So rules leave fewer of those, and never reach deeper.
        """
        info = self.info
        probes, depth = (
            (info.session_probes, info.session_depth) if like_sessions(user)[0] else (info.probes, info.depth)
        )
        if user.cold[0]:  # its best are known, but no candidates are named for what attributes add
            depth = 0 if user.described[0] else DEPTH
        if not depth:
            return eligible[:0], np.zeros(0, np.float32)
        plain = user.without_exclusions()
        items, exact_scores = candidates(sums, plain, NO_ITEMS if user.cold[0] else self.search(sums, plain, probes)[1])
        scores = exact_scores(items)
        best = best_of(scores, depth)
        best = best[are_in(items[best], eligible) & ~are_in(items[best], np.sort(user.hidden.indices))]
        return items[best], scores[best]
