"""What many users have had lately."""

from typing import TYPE_CHECKING

import numpy as np

from dgl_dgcnhn.config import BlendConfig, HalfLife, Weight
from dgl_dgcnhn.terms.scorers import Bias, Scorer, Users
from dgl_dgcnhn.terms.term import Items, Move, Table, Term, sizes

if TYPE_CHECKING:
    from dgl_dgcnhn.terms.log import TrainingLog

RECENT_COUNTS = "recent"
_BY_HALF_LIFE = "recent_by_half_life"  # items x those: a share of all recent pairs, over an even one
_HALF_LIVES = (0.005, 0.02, 0.08, 0.32)
# Sums of multiples of this are exact in float64, so they don't depend on how ranks share the pairs out.
_GRAIN = 2.0**-20


class TrendSettings(BlendConfig):
    trend: Weight = 0.0
    """the weight of log(1 + the item's recent count); needs times"""
    half_life: HalfLife = 0.04
    """in the recent count, a pair counts half once this share of the training pairs has come after it"""


def _recent_counts(log: "TrainingLog", half_life: float) -> np.ndarray:
    weights, ages = log.without_bursts
    faded = np.rint(weights * 0.5 ** (ages / half_life) / _GRAIN) * _GRAIN
    matrix = log.pairs.matrix
    return log.total(np.bincount(matrix.indices, faded, matrix.shape[1]).astype(float))


class Trend(Term):
    Settings = TrendSettings
    weights = ("trend",)
    needs_times = ("trend",)
    stores = (RECENT_COUNTS, _BY_HALF_LIFE)
    moves = (
        # What is on the rise. The two are so alike that neither may seem to help alone.
        Move({"trend": 1, "popularity": -0.6}, sizes(-8, 4)),
        Move({"trend": 1}, sizes(-8, 4)),
    )

    def learn(self, log: "TrainingLog", blend: TrendSettings) -> dict[str, Table]:
        if not log.has_times:
            return {}
        counts = np.stack([_recent_counts(log, half_life) for half_life in _HALF_LIVES], 1)
        shares = (counts * np.count_nonzero(log.degree) / counts.sum(0)).astype(np.float32)
        return {RECENT_COUNTS: _recent_counts(log, blend.half_life), _BY_HALF_LIFE: shares}

    def scorers(self, items: Items, blend: TrendSettings) -> dict[str, Scorer]:
        return {"trend": Bias(np.log1p(items.learned[RECENT_COUNTS]))} if RECENT_COUNTS in items.learned else {}

    def ranker_inputs(
        self, items: Items, blend: TrendSettings, users: Users, candidates: np.ndarray
    ) -> dict[str, np.ndarray]:
        if _BY_HALF_LIFE not in items.learned:
            return {}
        logs = np.log(items.learned[_BY_HALF_LIFE][candidates] + 0.1)
        inputs = {f"trend_{at}": logs[..., at] for at in range(len(_HALF_LIVES))}
        return inputs | {f"rise_{at}": logs[..., at] - logs[..., -1] for at in range(len(_HALF_LIVES) - 1)}


TERM = Trend()
