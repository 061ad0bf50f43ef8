"""Makes a list from one row of scores, exactly under its rules: boosts, then caps, then the page."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import entries_of
from dgl_dgcnhn.trainer.validation.topk import Lists, best_of

# A boost of 1 adds what lies between a list's scores in these two places.
_NEAR_PLACE = 10
_FAR_PLACE = 100
_CANDIDATES_FOR_A_PLACE = 3


@dataclass(frozen=True)
class Caps:
    items: csr_array  # values x items
    most: np.ndarray  # by value

    @cached_property
    def _values(self) -> csr_array:
        return self.items.T.tocsr()

    def best(self, scores: np.ndarray, count: int) -> np.ndarray:
        """Returns the items that a walk down all scores would take, passing those with a value that is used up."""
        starts = self._values.indptr
        taken: list[int] = []
        uses = Counter[int]()
        full: set[int] = set()
        scores = scores.copy()
        while len(candidates := best_of(scores, _CANDIDATES_FOR_A_PLACE * count)):
            before = set(full)
            for item, start, end in zip(
                *(x.tolist() for x in (candidates, starts[candidates], starts[candidates + 1])), strict=True
            ):
                values = self._values.indices[start:end].tolist()
                if full.isdisjoint(values):
                    taken.append(item)
                    if len(taken) == count:
                        return np.array(taken)
                    for value in values:
                        uses[value] += 1
                        if uses[value] == self.most[value]:
                            full.add(value)
            # So the walk need not pass each of the others that have such a value.
            rows = np.array(list(full - before), int)
            first = self.items.indptr[rows]
            scores[self.items.indices[entries_of(first, self.items.indptr[rows + 1] - first)]] = -np.inf
            scores[candidates] = -np.inf
        return np.array(taken, int)


def _unit_of_boosts(scores: np.ndarray) -> float:
    """It follows the list's own scores before any filter, so it is the same on every page and under any scale."""
    best = scores[best_of(scores, _FAR_PLACE)]
    if not len(best):
        return 1.0
    near = best[max(len(best) * _NEAR_PLACE // _FAR_PLACE - 1, 0)]
    return float(near - best[-1] or best[0] - best[-1] or 1)  # the others stand in where the scores tie


class Page(NamedTuple):
    """Some lists, end to end."""

    rows: np.ndarray  # which list each entry is of
    ranks: np.ndarray
    items: np.ndarray
    scores: np.ndarray
    boosts: np.ndarray | None = None  # their part in the scores


@dataclass(frozen=True)
class Shape:
    k: int
    offset: int
    eligible: np.ndarray  # the items' numbers, ascending
    boosts: np.ndarray | None = None  # by item
    caps: Caps | None = None

    @property
    def depth(self) -> int:
        return self.offset + self.k

    @property
    def needs_all_scores(self) -> bool:
        return self.boosts is not None or self.caps is not None

    def of_lists(self, lists: Lists) -> Page:
        """Returns the page of lists that were ranked to its depth."""
        items = lists.items.cpu().numpy()[:, self.offset :]
        rows, places = np.nonzero(items >= 0)
        return Page(
            rows, self.offset + places + 1, items[rows, places], lists.scores.cpu().numpy()[rows, self.offset + places]
        )

    def _one(self, row: int, scores: np.ndarray) -> Page:
        unit = np.float32(0 if self.boosts is None else _unit_of_boosts(scores))
        if self.boosts is not None:
            scores = scores + unit * self.boosts
        if self.caps is None:
            items = self.eligible[
                best_of(scores if len(self.eligible) == len(scores) else scores[self.eligible], self.depth)
            ]
        else:
            allowed = scores
            if len(self.eligible) < len(scores):
                allowed = np.full_like(scores, -np.inf)
                allowed[self.eligible] = scores[self.eligible]
            items = self.caps.best(allowed, self.depth)
        items = items[self.offset :]
        ranks = np.arange(self.offset + 1, self.offset + 1 + len(items))
        return Page(
            np.full(len(items), row),
            ranks,
            items,
            scores[items],
            None if self.boosts is None else unit * self.boosts[items],
        )

    def of_scores(self, rows: Iterable[np.ndarray]) -> Page:
        """Returns the page of each row of all items' scores, in which a hidden item has minus infinity."""
        pages = [self._one(row, scores) for row, scores in enumerate(rows)]
        if len(pages) == 1:
            return pages[0]
        if not pages:
            nothing = np.zeros(0, int)
            no_scores = np.zeros(0, np.float32)
            return Page(nothing, nothing, nothing, no_scores, None if self.boosts is None else no_scores)
        joined = [np.concatenate(parts) for parts in zip(*pages, strict=True) if parts[0] is not None]
        return Page(*joined)
