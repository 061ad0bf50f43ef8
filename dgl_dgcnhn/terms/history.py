"""How much each of a user's items counts."""

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.store.pairs import AGES, Pairs


def fading(history: Pairs, half_life: float) -> np.ndarray:
    """Returns for each pair a half to the power of its age in half-lives."""
    return 0.5 ** (history.mark(AGES).astype(np.float64) / half_life)


def evenly(history: Pairs) -> csr_array:
    return history.matrix.astype(np.float32)


def by_age_and_strength(blend: BlendConfig, history: Pairs) -> csr_array:
    values = np.ones(history.matrix.nnz, np.float32)
    if blend.history_half_life:
        values *= fading(history, blend.history_half_life)
    if blend.strength:
        values *= history.strengths() ** blend.strength
    return history.valued(values)
