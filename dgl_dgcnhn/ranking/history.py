"""How much each of a user's items counts: by its age, its strength and its repeats."""

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.store.pairs import AGES, COUNTS, WEIGHTS, Pairs


def strengths(history: Pairs) -> np.ndarray:
    """Each pair's weight over the mean of its user's, so that neither the unit nor a user's habits matter."""
    weights, users = history.mark(WEIGHTS), history.users
    means = np.bincount(users, weights)[users] / history.sizes[users]
    return np.divide(weights, means, out=np.ones(len(weights)), where=means > 0)


def fading(history: Pairs, half_life: float) -> np.ndarray:
    return 0.5 ** (history.mark(AGES).astype(np.float64) / half_life)


def evenly(history: Pairs) -> csr_array:
    return history.matrix.astype(np.float32)


def by_age_and_strength(blend: BlendConfig, history: Pairs) -> csr_array:
    values = np.ones(history.matrix.nnz, np.float32)
    if blend.history_half_life:
        values *= fading(history, blend.history_half_life)
    if blend.strength:
        values *= strengths(history) ** blend.strength
    return history.valued(values)


def by_habit(blend: BlendConfig, history: Pairs) -> csr_array:
    """How often and how lately."""
    return history.valued(np.log1p(history.mark(COUNTS) * fading(history, blend.own_half_life)).astype(np.float32))
