"""The ranker that the `blend.*` settings describe."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.ease import check_ease
from dgl_dgcnhn.ranking.scorers import Blend, ItemItem, Popularity, Scorer
from dgl_dgcnhn.ranking.topk import Ranker

# Sums of multiples of this are exact in float64, so they don't depend on how ranks share the terms out.
_GRAIN = 2.0**-20


def check_blend(blend: BlendConfig, shape: tuple[int, int], has_times: bool) -> None:
    if blend.needs_times and not has_times:
        raise UserError(
            "blend.trend and blend.cold=recent need times. Use data.split=time, and partition again if DATA is parts."
        )
    if blend.method == "ease":
        check_ease(shape)


def recent_counts(items: np.ndarray, ages: np.ndarray, half_life: float, total: int) -> np.ndarray:
    """For each of `total` items, its interactions, each halved for every `half_life` of its age."""
    return np.bincount(items, np.rint(0.5 ** (ages.astype(np.float64) / half_life) / _GRAIN) * _GRAIN, total).astype(
        float
    )


@dataclass(frozen=True)
class ItemFacts:
    """All that a blend knows of the items beside their vectors, by global id."""

    degree: np.ndarray
    recent: np.ndarray | None = None
    neighbours: csr_array | None = None

    def bias(self, blend: BlendConfig) -> np.ndarray:
        """The part of an item's score that is the same for every user."""
        trend = 0 if self.recent is None else blend.trend * np.log1p(self.recent)
        return (blend.popularity * np.log1p(self.degree) + trend).astype(np.float32)

    def cold_scores(self, blend: BlendConfig) -> np.ndarray:
        return (self.recent if blend.cold == "recent" and self.recent is not None else self.degree).astype(np.float32)

    def ranker(self, blend: BlendConfig, embeddings: Scorer | None) -> Ranker:
        terms: list[tuple[float, Scorer]] = [(blend.embeddings, embeddings)] if blend.embeddings and embeddings else []
        if blend.neighbours and self.neighbours is not None:
            terms.append((blend.neighbours, ItemItem(self.neighbours)))
        if blend.popularity or blend.trend:
            terms.append((1.0, Popularity(self.bias(blend))))
        alone = len(terms) == 1 and terms[0][0] == 1
        return Ranker(terms[0][1] if alone else Blend(terms), Popularity(self.cold_scores(blend)))
