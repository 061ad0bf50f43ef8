"""The Scorer protocol, and the scorers. Evaluation and serving rank through it alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from scipy.sparse import csr_array


@dataclass(frozen=True)
class Users:
    """All that a scorer may know of the users to rank for."""

    vectors: torch.Tensor  # [users, dim], on the device that ranks
    seen: csr_array  # users x all items. No list holds these.

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice | np.ndarray) -> "Users":
        return Users(self.vectors[rows if isinstance(rows, slice) else torch.from_numpy(rows)], self.seen[rows])


AddScores = Callable[[Users, torch.Tensor, float], object]  # (users, out, weight): out += weight * scores


class Scorer(Protocol):
    """`items` are global ids, ascending."""

    def against(self, items: np.ndarray) -> AddScores:
        """Readies a block of items, to be scored for any number of users."""

    def shortlist(self, items: np.ndarray, length: int) -> np.ndarray:
        """Those of `items` that can be among any user's best `length`."""
        return items

    def weighted_terms(self) -> "list[tuple[float, Scorer]]":
        return [(1.0, self)]


@dataclass(frozen=True)
class DotProduct(Scorer):
    """The embeddings' score. `vectors_of` may be a collective: every rank asks it for the same blocks."""

    vectors_of: Callable[[np.ndarray], torch.Tensor]

    @staticmethod
    def of(table: torch.Tensor) -> "DotProduct":
        """From the vectors of all items, by global id."""

        def rows(items: np.ndarray) -> torch.Tensor:
            unbroken = items[-1] - items[0] + 1 == len(items)
            return table[items[0] : items[-1] + 1] if unbroken else table[torch.from_numpy(items)]

        return DotProduct(rows)

    def against(self, items: np.ndarray) -> AddScores:
        columns = self.vectors_of(items).T
        return lambda users, out, weight: out.addmm_(users.vectors, columns, alpha=weight)


@dataclass(frozen=True)
class Popularity(Scorer):
    """The same score for every user."""

    scores: np.ndarray  # by global id

    def against(self, items: np.ndarray) -> AddScores:
        scores = torch.from_numpy(self.scores[items]).float()
        return lambda _, out, weight: out.add_(scores.to(out.device), alpha=weight)

    def shortlist(self, items: np.ndarray, length: int) -> np.ndarray:
        return items[np.sort(np.argsort(-self.scores[items], kind="stable")[:length])]


@dataclass(frozen=True)
class ItemItem(Scorer):
    """The sum, over the items that the user has, of their weights toward the scored item."""

    weights: csr_array  # source item x target item

    def against(self, items: np.ndarray) -> AddScores:
        def add(users: Users, out: torch.Tensor, weight: float) -> None:
            touched = (users.seen.astype(np.float32) @ self.weights).tocoo()
            kept = np.flatnonzero(column[touched.col] >= 0)
            places = touched.row[kept] * np.int64(len(items)) + column[touched.col[kept]]
            at, scores = (torch.from_numpy(x).to(out.device) for x in (places, touched.data[kept]))
            out.view(-1).index_add_(0, at, scores, alpha=weight)

        column = np.full(self.weights.shape[1], -1, np.int32)
        column[items] = np.arange(len(items))
        return add


@dataclass(frozen=True)
class Blend(Scorer):
    """A weighted sum of scorers."""

    terms: Sequence[tuple[float, Scorer]]

    def against(self, items: np.ndarray) -> AddScores:
        ready = [(share, scorer.against(items)) for share, scorer in self.terms]
        return lambda users, out, weight: [add(users, out, weight * share) for share, add in ready]

    def weighted_terms(self) -> list[tuple[float, Scorer]]:
        return [(share * weight, term) for share, scorer in self.terms for weight, term in scorer.weighted_terms()]
