"""The ranker that the `blend.*` settings describe."""

from dataclasses import dataclass
from functools import cached_property, partial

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

    @cached_property
    def new(self) -> np.ndarray:
        """Whether an item is known by its features alone."""
        return (self.degree == 0) & (self.features is not None)

    @cached_property
    def untrained(self) -> np.ndarray:
        """Whether nothing is known of an item, so that its vector means nothing."""
        return (self.degree == 0) & (True if self.features is None else np.diff(self.features.indptr) == 0)

    def common(self) -> dict[str, np.ndarray]:
        """The terms that are the same for every user, before their weights, by the name of that setting."""
        terms = {"popularity": np.log1p(self.degree)} | ({} if self.features is None else {"new_bias": self.new})
        return terms | ({} if self.recent is None else {"trend": np.log1p(self.recent)})

    def bias(self, blend: BlendConfig) -> np.ndarray:
        """The part of an item's score that is the same for every user."""
        return np.sum([getattr(blend, name) * x for name, x in self.common().items()], 0).astype(np.float32)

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

    def scorers(self, blend: BlendConfig, embeddings: Scorer | None) -> dict[str, Scorer]:
        """All terms, likewise."""
        common = {name: Popularity(scores.astype(np.float32)) for name, scores in self.common().items()}
        return {**({"embeddings": embeddings} if embeddings else {}), **self.personal(blend), **common}

    def ranker(self, blend: BlendConfig, embeddings: Scorer | None) -> Ranker:
        named = ((getattr(blend, name), term) for name, term in self.scorers(blend, embeddings).items())
        terms = [(weight, term) for weight, term in named if weight and not isinstance(term, Popularity)]
        if (bias := self.bias(blend)).any():  # in one term, to spare passes over the scores
            terms.append((1.0, Popularity(bias)))
        alone = len(terms) == 1 and terms[0][0] == 1
        return Ranker(terms[0][1] if alone else Blend(terms), Popularity(self.cold_scores(blend)))
