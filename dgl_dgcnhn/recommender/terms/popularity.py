"""What many users have, and with a target, what a look at it often leads to."""

from collections.abc import Mapping

import numpy as np

from dgl_dgcnhn.common.settings import SignedWeight
from dgl_dgcnhn.data.pairs import TYPES
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import USERS_BY_TYPE, Items, SharedSettings, Tables, Term, sizes
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.validation.scorers import Bias, Scorer, Users

_PRIOR = 1  # target events at the log's usual rate, which each item's rate is given


class PopularitySettings(SharedSettings):
    popularity: SignedWeight = 0.0
    """the weight of log(1 + the item's training interactions); below 0, it favours rare items"""
    conversion: SignedWeight = 0.0
    """the weight of the item's [rate of purchase](target.md); 1 by default with a target"""


def conversion(items: Items) -> np.ndarray:
    expected = items.degree * (items.successes.sum(dtype=float) / items.degree.sum())
    return np.log((items.successes + _PRIOR) / (expected + _PRIOR))


class Popularity(Term[PopularitySettings]):
    Settings = PopularitySettings
    weights = ("popularity", "conversion")
    with_a_target = {"conversion": 1.0}
    stores = (USERS_BY_TYPE,)
    weight_in_similar = 0.75  # a likeness that rests on few users is often chance
    weight_in_together = 1e-5  # it fills a short list
    spreads = sorted(sign * size for sign in (-1, 1) for size in sizes(-7, 0))

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        if not log.pairs.has_types:
            return {}
        items = log.pairs.matrix.indices
        counts = [np.bincount(items[log.pairs.has(each)], minlength=len(log.degree)) for each in range(len(TYPES))]
        return {USERS_BY_TYPE: log.total(np.stack(counts, 1)).astype(np.float32)}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        of_the_target = {"conversion": Bias(conversion(items))} if items.has_types else {}
        return {"popularity": Bias(np.log1p(items.successes)), **of_the_target}

    def likeness(self, items: Items, scorers: Mapping[str, Scorer], query: Users) -> np.ndarray:
        scores = scorers["popularity"].of_one(query)
        return np.where(items.new, scores[~items.new].mean(), scores)  # a new item has had no chance yet

    def inputs_by_type(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        counts = np.log1p(items.learned[USERS_BY_TYPE][candidates])
        of_all = np.log1p(items.degree[candidates])
        inputs = {f"item_{name}": counts[..., at] for at, name in enumerate(TYPES)}
        return inputs | {f"item_{name}_share": counts[..., at] - of_all for at, name in enumerate(TYPES)}
