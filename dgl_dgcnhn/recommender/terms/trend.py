"""What many users have had lately."""

import numpy as np

from dgl_dgcnhn.common.settings import HalfLife, Weight
from dgl_dgcnhn.data.pairs import AGES_OF, TARGET
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import Items, SharedSettings, Tables, Term, TermMemory, sizes
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import Bias, Scorer, Users

_RECENT_COUNTS = "recent"
_BY_HALF_LIFE = "recent_by_half_life"  # items x those: a share of all recent pairs, over an even one
_HALF_LIVES = (0.005, 0.02, 0.08, 0.32)
# Sums of multiples of this are exact in float64, so they don't depend on how ranks share the pairs out.
_GRAIN = 2.0**-20
_BYTES_OF_A_PAIR = 70  # while the counts are made


class TrendSettings(SharedSettings):
    trend: Weight = 0.0
    """the weight of log(1 + the item's recent count); needs times"""
    half_life: HalfLife = 0.04
    """in the recent count, a pair counts half once this share of the training pairs has come after it"""


def _recent_counts(log: TrainingLog, half_life: float, of_the_target: bool = False) -> np.ndarray:
    weights, ages = log.without_bursts
    ages = log.pairs.edge_values(AGES_OF[TARGET]).astype(float) if of_the_target else ages
    faded = np.rint(weights * 0.5 ** (ages / half_life) / _GRAIN) * _GRAIN
    matrix = log.pairs.matrix
    return log.total(np.bincount(matrix.indices, faded, matrix.shape[1]).astype(float))


class Trend(Term[TrendSettings]):
    Settings = TrendSettings
    weights = ("trend",)
    needs = "times"
    stores = (_RECENT_COUNTS, _BY_HALF_LIFE)
    spreads = sizes(-8, 4)
    weight_in_together = 1e-4  # it fills a short list

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        pairs = load.ranked(load.training_pairs)
        return TermMemory(fitting=_BYTES_OF_A_PAIR * pairs if load.config.data.uses_times and on_cpu else 0)

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        if not log.has_times:
            return {}
        counts = np.stack([_recent_counts(log, half_life) for half_life in _HALF_LIVES], 1)
        shares = (counts * np.count_nonzero(log.degree) / counts.sum(0)).astype(np.float32)
        # The ranker's table counts every type, since a rise in views foretells one in purchases.
        recent = _recent_counts(log, self.settings.half_life, log.pairs.has_types)
        return {_RECENT_COUNTS: recent, _BY_HALF_LIFE: shares}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        return {"trend": Bias(np.log1p(items.learned[_RECENT_COUNTS]))} if _RECENT_COUNTS in items.learned else {}

    def recent_counts(self, items: Items) -> np.ndarray | None:
        return items.learned.get(_RECENT_COUNTS)

    def ranker_inputs(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        if _BY_HALF_LIFE not in items.learned:
            return {}
        logs = np.log(items.learned[_BY_HALF_LIFE][candidates] + 0.1)
        inputs = {f"trend_{at}": logs[..., at] for at in range(len(_HALF_LIVES))}
        return inputs | {f"rise_{at}": logs[..., at] - logs[..., -1] for at in range(len(_HALF_LIVES) - 1)}
