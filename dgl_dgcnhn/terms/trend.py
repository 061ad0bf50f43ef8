"""What many users have had lately."""

from typing import TYPE_CHECKING

import numpy as np

from dgl_dgcnhn.config import BlendConfig, HalfLife, Weight
from dgl_dgcnhn.terms.history import fading
from dgl_dgcnhn.terms.scorers import Bias, Scorer
from dgl_dgcnhn.terms.term import Items, Move, Table, Term, sizes

if TYPE_CHECKING:
    from dgl_dgcnhn.terms.log import TrainingLog

RECENT_COUNTS = "recent"
# Sums of multiples of this are exact in float64, so they don't depend on how ranks share the pairs out.
_GRAIN = 2.0**-20


class TrendSettings(BlendConfig):
    trend: Weight = 0.0
    """the weight of log(1 + the item's recent count); needs times"""
    half_life: HalfLife = 0.04
    """in the recent count, a pair counts half once this share of the training pairs has come after it"""


class Trend(Term):
    Settings = TrendSettings
    weights = ("trend",)
    needs_times = ("trend",)
    stores = (RECENT_COUNTS,)
    moves = (
        # What is on the rise. The two are so alike that neither may seem to help alone.
        Move({"trend": 1, "popularity": -0.6}, sizes(-8, 4)),
        Move({"trend": 1}, sizes(-8, 4)),
    )

    def learn(self, log: "TrainingLog", blend: TrendSettings) -> dict[str, Table]:
        if not log.has_times:
            return {}
        faded = np.rint(fading(log.pairs, blend.half_life) / _GRAIN) * _GRAIN
        matrix = log.pairs.matrix
        return {RECENT_COUNTS: log.total(np.bincount(matrix.indices, faded, matrix.shape[1]).astype(float))}

    def scorers(self, items: Items, blend: TrendSettings) -> dict[str, Scorer]:
        return {"trend": Bias(np.log1p(items.learned[RECENT_COUNTS]))} if RECENT_COUNTS in items.learned else {}


TERM = Trend()
