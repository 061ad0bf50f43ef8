"""What many users have."""

from collections.abc import Mapping

import numpy as np

from dgl_dgcnhn.common.settings import SignedWeight
from dgl_dgcnhn.recommender.terms.term import Items, SharedSettings, Term, sizes
from dgl_dgcnhn.trainer.validation.scorers import Bias, Scorer, Users


class PopularitySettings(SharedSettings):
    popularity: SignedWeight = 0.0
    """the weight of log(1 + the item's training interactions); below 0, it favours rare items"""


class Popularity(Term[PopularitySettings]):
    Settings = PopularitySettings
    weights = ("popularity",)
    weight_in_similar = 0.75  # a likeness that rests on few users is often chance
    weight_in_together = 1e-5  # it fills a short list
    spreads = sorted(sign * size for sign in (-1, 1) for size in sizes(-7, 0))

    def scorers(self, items: Items) -> dict[str, Scorer]:
        return {"popularity": Bias(np.log1p(items.degree))}

    def likeness(self, items: Items, scorers: Mapping[str, Scorer], query: Users) -> np.ndarray:
        scores = scorers["popularity"].of_one(query)
        return np.where(items.new, scores[~items.new].mean(), scores)  # a new item has had no chance yet
