"""The ranker that the `blend.*` settings describe."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array, identity

from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.ease import check_ease
from dgl_dgcnhn.ranking.history import by_age_and_strength, by_habit, fading
from dgl_dgcnhn.ranking.scorers import Blend, ItemItem, Popularity, Profile, Scorer
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.pairs import AGES, Pairs

# Sums of multiples of this are exact in float64, so they don't depend on how ranks share the terms out.
_GRAIN = 2.0**-20


def check_blend(blend: BlendConfig, shape: tuple[int, int], has_times: bool) -> None:
    if blend.needs_times and not has_times:
        raise UserError(
            "blend.trend, blend.cold=recent and blend.history_half_life need times. Name their column with "
            "data.time_column; if DATA is parts, partition again with these settings or data.split=time."
        )
    if blend.method == "ease":
        check_ease(shape)


def recent_counts(pairs: Pairs, half_life: float) -> np.ndarray | None:
    """For each item, its pairs, each halved for every `half_life` of its age. None without times."""
    if AGES not in pairs.marks:
        return None
    faded = np.rint(fading(pairs, half_life) / _GRAIN) * _GRAIN
    return np.bincount(pairs.matrix.indices, faded, pairs.matrix.shape[1]).astype(float)


@dataclass(frozen=True)
class ItemFacts:
    """All that a blend knows of the items beside their vectors, by global id."""

    degree: np.ndarray
    recent: np.ndarray | None = None
    neighbours: csr_array | None = None
    features: csr_array | None = None

    @property
    def new(self) -> np.ndarray:
        """Whether an item is known by its features alone."""
        return (self.degree == 0) & (self.features is not None)

    def bias(self, blend: BlendConfig) -> np.ndarray:
        """The part of an item's score that is the same for every user."""
        trend = 0 if self.recent is None else blend.trend * np.log1p(self.recent)
        return (blend.popularity * np.log1p(self.degree) + trend + blend.new_bias * self.new).astype(np.float32)

    def profile_weights(self, blend: BlendConfig) -> np.ndarray:
        return np.where(self.new, blend.new_profile, blend.profile).astype(np.float32)

    def cold_scores(self, blend: BlendConfig) -> np.ndarray:
        return (self.recent if blend.cold == "recent" and self.recent is not None else self.degree).astype(np.float32)

    def personal(self, blend: BlendConfig) -> dict[str, Scorer]:
        """The terms that follow from a user's history, before their weights, by the name of that setting."""
        terms: dict[str, Scorer] = {}
        weigh = partial(by_age_and_strength, blend)
        if self.neighbours is not None:
            terms["neighbours"] = ItemItem(self.neighbours, weigh)
        if blend.repeats:
            terms["own"] = ItemItem(csr_array(identity(len(self.degree), np.float32)), partial(by_habit, blend))
        if self.features is not None:
            terms["profile"] = Profile(self.features, ~self.new, weigh)
            terms["new_profile"] = Profile(self.features, self.new, weigh)
        return terms

    def ranker(self, blend: BlendConfig, embeddings: Scorer | None) -> Ranker:
        terms: list[tuple[float, Scorer]] = [(blend.embeddings, embeddings)] if blend.embeddings and embeddings else []
        terms += [(getattr(blend, name), term) for name, term in self.personal(blend).items() if getattr(blend, name)]
        if (bias := self.bias(blend)).any():
            terms.append((1.0, Popularity(bias)))
        alone = len(terms) == 1 and terms[0][0] == 1
        return Ranker(terms[0][1] if alone else Blend(terms), Popularity(self.cold_scores(blend)))
