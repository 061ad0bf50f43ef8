"""How like an item's features are to those of the user's items. An item that nobody has had gets weights of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from torch import Tensor

from dgl_dgcnhn.common.settings import SignedWeight, Weight
from dgl_dgcnhn.data.pairs import Pairs, entries_of
from dgl_dgcnhn.recommender.terms.term import (
    ExportColumns,
    FeatureRows,
    Items,
    SharedSettings,
    Term,
    by_age_and_strength,
    sizes,
)
from dgl_dgcnhn.trainer.validation.scorers import NO_ITEMS, AddScores, Bias, Near, Scorer, Users, Weigh, evenly, tensor

_DENSE_VALUES = 2**23  # at a time


class ProfileSettings(SharedSettings):
    profile: Weight = 0.0
    """the weight of the cosine between the features of the user's items and those of an item with interactions"""
    new_profile: Weight = 4.0
    """the weight of that cosine for a new item, which has no training interactions"""
    new_bias: SignedWeight = 0.0
    """added to a new item's score"""


@dataclass(frozen=True)
class Cosine(Scorer):
    """An item's features, along the direction of the sum of those of the user's items, times a factor for each item."""

    features: csr_array  # items x tokens
    rows: Callable[[], FeatureRows]  # the same, which only a pass over many items needs
    factors: np.ndarray
    weigh: Weigh = evenly

    def _sums(self, history: Pairs) -> tuple[csr_array, np.ndarray]:
        """Returns the users' sums, and their lengths."""
        sums = self.weigh(history) @ self.features
        squares = np.append(np.square(sums.data, dtype=np.float64), 0)
        lengths = np.sqrt(np.add.reduceat(squares, sums.indptr)[:-1])  # that of an empty row divides nothing
        return sums, lengths.clip(min=1e-30).astype(np.float32)

    def against(self, items: np.ndarray) -> AddScores:
        scored = np.flatnonzero(self.factors[items])
        if not len(scored):
            return lambda *_: None
        rows = self.rows().take(items[scored])
        factors = self.factors[items[scored], None].astype(np.float32)
        step = max(1, _DENSE_VALUES // self.features.shape[1])

        def add(users: Users, out: Tensor, weight: float) -> None:
            sums, lengths = self._sums(users.history)
            for start in range(0, len(users), step):
                some = slice(start, start + step)
                directions = sums[some].T.toarray(order="C") / lengths[some]
                scores = np.zeros((len(items), directions.shape[1]), np.float32)
                scores[scored] = factors * rows.times(directions)
                out[some].add_(tensor(scores, out).T, alpha=weight)

        return add

    def of_one(self, user: Users) -> np.ndarray:
        if not self.factors.any():
            return np.zeros(len(self.factors), np.float32)
        sums, lengths = self._sums(user.history)
        return self.factors * self.rows().times(sums.toarray()[0] / lengths)

    def near(self, user: Users) -> Near:
        """It names none. The items that are like a user's have vectors like theirs too."""
        sums, lengths = self._sums(user.history)
        direction = sums.toarray()[0] / lengths
        return NO_ITEMS, lambda items: self.factors[items] * (self.features[items] @ direction)

    def _along(self, directions: csr_array, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Returns the product of each of those rows of `directions` with the features of a row of candidates."""
        factors = self.factors[candidates]
        products = np.zeros(candidates.shape, np.float32)
        for row, own in enumerate(rows) if factors.any() else ():
            direction = np.zeros(directions.shape[1], np.float32)
            entries = slice(directions.indptr[own], directions.indptr[own + 1])
            direction[directions.indices[entries]] = directions.data[entries]
            starts = self.features.indptr[candidates[row]]
            counts = self.features.indptr[candidates[row] + 1] - starts
            theirs = entries_of(starts, counts)
            parts = np.append(self.features.data[theirs] * direction[self.features.indices[theirs]], np.float32(0))
            products[row] = np.add.reduceat(parts, counts.cumsum() - counts) * (counts > 0)
        return factors * products

    def at(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        sums, lengths = self._sums(users.history)
        return self._along(sums, np.arange(len(users)), candidates) / lengths[:, None]

    def between(self, sources: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        return {"like": self._along(self.features, sources, candidates)}

    def by_source(self, users: Users, row: int, items: np.ndarray) -> np.ndarray:
        history = users.history[row : row + 1]
        weighted = self.weigh(history)
        _, lengths = self._sums(history)
        overlaps = (self.features[weighted.indices] @ self.features[items].T).toarray()
        return weighted.data[:, None] / lengths * overlaps * self.factors[items]


class Profile(Term[ProfileSettings]):
    Settings = ProfileSettings
    weights = ("profile", "new_profile", "new_bias")
    needs = "item_features"
    weight_in_similar = 0.5
    spreads = sizes(-8, 2)  # validation has too few new items to choose their weights on

    def scorers(self, items: Items) -> dict[str, Scorer]:
        if items.features is None:
            return {}
        weigh = partial(by_age_and_strength, self.settings)
        return {
            "profile": Cosine(items.features, lambda: items.feature_rows, ~items.new, weigh),
            "new_profile": Cosine(items.features, lambda: items.feature_rows, items.new, weigh),
            "new_bias": Bias(items.new),
        }

    def likeness(self, items: Items, scorers: Mapping[str, Scorer], query: Users) -> np.ndarray:
        return scorers["profile"].of_one(query) + scorers["new_profile"].of_one(query)

    def export_items(self, numbers: np.ndarray, items: Items) -> ExportColumns:
        if items.features is None:
            return {}
        rows = items.features[numbers]
        return {
            "profile_weight": np.where(items.new[numbers], self.settings.new_profile, self.settings.profile).astype(
                np.float32
            ),
            "tokens": pa.ListArray.from_arrays(rows.indptr, rows.indices.astype(np.int32)),
            "token_values": rows,
        }
