"""The Scorer protocol, and the scorers. Evaluation and serving rank through it alike."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.ranking.history import evenly
from dgl_dgcnhn.store.pairs import Pairs, entries_of

_PROFILE_VALUES = 2**23  # that are dense at a time


@dataclass(frozen=True)
class Users:
    """All that a scorer may know of the users to rank for."""

    vectors: torch.Tensor  # [users, dim], on the device that ranks
    history: Pairs  # users x all items
    hidden: csr_array  # likewise. No list holds these.

    @staticmethod
    def of(vectors: torch.Tensor, history: Pairs, repeats: bool = False, barred: csr_array | None = None) -> "Users":
        """No list holds the `barred` pairs, nor without `repeats` the history."""
        hidden = csr_array(history.matrix.shape, dtype=bool) if repeats else history.matrix
        return Users(vectors, history, hidden + barred if barred is not None and barred.nnz else hidden)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice | np.ndarray) -> "Users":
        vectors = self.vectors[rows if isinstance(rows, slice) else torch.from_numpy(rows)]
        return Users(vectors, self.history[rows], self.hidden[rows])


Weigh = Callable[[Pairs], csr_array]  # how much each item of a history counts, in float32
AddScores = Callable[[Users, torch.Tensor, float], object]  # (users, out, weight): out += weight * scores


class Scorer(Protocol):
    """`items` are global ids, ascending."""

    def against(self, items: np.ndarray) -> AddScores:
        """Readies a block of items, to be scored for any number of users."""

    def of_one(self, user: Users) -> np.ndarray:
        """One user's scores of all items, on the host. The caller doesn't write to them."""
        scores = torch.zeros(user.hidden.shape)
        self.against(np.arange(scores.shape[1]))(user, scores, 1.0)
        return scores[0].numpy()

    def by_source(self, user: Users, items: np.ndarray) -> np.ndarray | float:
        """[history, items]: what each item of one user's history adds to the scores."""
        return 0.0

    def shortlist(self, items: np.ndarray, length: int) -> np.ndarray:
        """Those of `items` that can be among any user's best `length`."""
        return items

    def largest_block(self) -> int:
        """The most items that it can ready at a time."""
        return sys.maxsize

    def weighted_terms(self) -> "list[tuple[float, Scorer]]":
        return [(1.0, self)]


@dataclass(frozen=True)
class DotProduct(Scorer):
    """The embeddings' score. `vectors_of` may be a collective: every rank asks it for the same blocks."""

    vectors_of: Callable[[np.ndarray], torch.Tensor]
    table: torch.Tensor | None = None  # of all items, where one process has that

    @staticmethod
    def of(table: torch.Tensor) -> "DotProduct":
        """From the vectors of all items, by global id."""

        def rows(items: np.ndarray) -> torch.Tensor:
            unbroken = items[-1] - items[0] + 1 == len(items)
            return table[items[0] : items[-1] + 1] if unbroken else table[torch.from_numpy(items)]

        return DotProduct(rows, table)

    def against(self, items: np.ndarray) -> AddScores:
        columns = self.vectors_of(items).T
        return lambda users, out, weight: out.addmm_(users.vectors, columns, alpha=weight)

    def of_one(self, user: Users) -> np.ndarray:
        table = self.vectors_of(np.arange(user.hidden.shape[1])) if self.table is None else self.table
        if table.is_cpu:
            return table.numpy() @ user.vectors.numpy()[0]
        return (table @ user.vectors[0]).cpu().numpy()


@dataclass(frozen=True)
class Popularity(Scorer):
    """The same score for every user."""

    scores: np.ndarray  # by global id

    def against(self, items: np.ndarray) -> AddScores:
        scores = torch.from_numpy(self.scores[items]).float()
        return lambda _, out, weight: out.add_(scores.to(out.device), alpha=weight)

    def of_one(self, user: Users) -> np.ndarray:
        return self.scores.astype(np.float32, copy=False)

    def shortlist(self, items: np.ndarray, length: int) -> np.ndarray:
        return items[np.sort(np.argsort(-self.scores[items], kind="stable")[:length])]


@dataclass(frozen=True)
class ItemItem(Scorer):
    """The sum, over the items that the user has, of how much each counts times its weight toward the scored item."""

    weights: csr_array  # source item x target item
    weigh: Weigh = evenly

    def toward(self, items: np.ndarray) -> csr_array:
        """Returns source x target weights, which include all those toward `items`."""
        return self.weights

    def against(self, items: np.ndarray) -> AddScores:
        def add(users: Users, out: torch.Tensor, weight: float) -> None:
            touched = (self.weigh(users.history) @ weights).tocoo()
            kept = np.flatnonzero(column[touched.col] >= 0)
            places = touched.row[kept] * np.int64(len(items)) + column[touched.col[kept]]
            at, scores = (torch.from_numpy(x).to(out.device) for x in (places, touched.data[kept]))
            out.view(-1).index_add_(0, at, scores, alpha=weight)

        weights = self.toward(items)
        column = np.full(weights.shape[1], -1, np.int32)
        column[items] = np.arange(len(items))
        return add

    def of_one(self, user: Users) -> np.ndarray:
        had, weights = self.weigh(user.history), self.weights
        counts = weights.indptr[had.indices + 1] - weights.indptr[had.indices]
        entries, scores = entries_of(weights.indptr[had.indices], counts), np.zeros(weights.shape[1], np.float32)
        np.add.at(scores, weights.indices[entries], had.data.repeat(counts) * weights.data[entries])
        return scores

    def by_source(self, user: Users, items: np.ndarray) -> np.ndarray:
        had = self.weigh(user.history)
        return had.data[:, None] * self.weights[had.indices][:, items].toarray()


@dataclass(frozen=True)
class Profile(Scorer):
    """An item's features, along the direction of the sum of those of the user's items, times a factor for each item."""

    features: csr_array  # items x tokens
    factors: np.ndarray
    weigh: Weigh = evenly

    def _sums(self, history: Pairs) -> tuple[csr_array, np.ndarray]:
        """The users' sums, and their lengths."""
        sums = self.weigh(history) @ self.features
        return sums, np.sqrt(sums.astype(np.float64).power(2).sum(1)).clip(min=1e-30).astype(np.float32)

    def against(self, items: np.ndarray) -> AddScores:
        def add(users: Users, out: torch.Tensor, weight: float) -> None:
            sums, lengths = self._sums(users.history)
            for start in range(0, len(users), step):
                some = slice(start, start + step)
                scores = rows @ (sums[some].T.toarray(order="C") / lengths[some])
                out[some].index_add_(1, columns.to(out.device), torch.from_numpy(scores).to(out.device).T, alpha=weight)

        scored = np.flatnonzero(self.factors[items])
        rows = self.features[items[scored]].multiply(self.factors[items[scored], None].astype(np.float32)).tocsr()
        columns, step = torch.from_numpy(scored), max(1, _PROFILE_VALUES // self.features.shape[1])
        return add

    def of_one(self, user: Users) -> np.ndarray:
        sums, lengths = self._sums(user.history)
        return self.factors * (self.features @ (sums.toarray()[0] / lengths))

    def by_source(self, user: Users, items: np.ndarray) -> np.ndarray:
        had, (_, lengths) = self.weigh(user.history), self._sums(user.history)
        overlaps = (self.features[had.indices] @ self.features[items].T).toarray()
        return had.data[:, None] / lengths * overlaps * self.factors[items]


@dataclass(frozen=True)
class Blend(Scorer):
    """A weighted sum of scorers."""

    terms: Sequence[tuple[float, Scorer]]

    def against(self, items: np.ndarray) -> AddScores:
        ready = [(share, scorer.against(items)) for share, scorer in self.terms]
        return lambda users, out, weight: [add(users, out, weight * share) for share, add in ready]

    def weighted_terms(self) -> list[tuple[float, Scorer]]:
        return [(share * weight, term) for share, scorer in self.terms for weight, term in scorer.weighted_terms()]
