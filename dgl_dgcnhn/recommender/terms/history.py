"""How much each of a user's items counts."""

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.data.order import in_time_order
from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.recommender.terms.term import SharedSettings

_NEGLIGIBLE = 1e-3  # of the latest event: one that counts less is left out


def fading(history: Pairs, half_life: float) -> np.ndarray:
    """Returns for each pair a half to the power of its age in half-lives."""
    return 0.5 ** (history.edge_values(AGES).astype(np.float64) / half_life)


def from_the_end(history: Pairs, recency: float, join: np.ufunc) -> np.ndarray:
    """Returns for each pair its events' `recency` to the power of the number of events after them, joined."""
    users, items, back = in_time_order(history.in_order)
    near = np.flatnonzero(back <= np.log(_NEGLIGIBLE) / np.log(np.clip(recency, 1e-9, 1 - 1e-9)))
    values = np.zeros(history.matrix.nnz, np.float32)
    join.at(values, history.entries(users[near], items[near]), (recency ** back[near]).astype(np.float32))
    return values


def by_age_and_strength(settings: SharedSettings, history: Pairs) -> csr_array:
    values = np.ones(history.matrix.nnz, np.float32)
    if settings.history_half_life:
        values *= fading(history, settings.history_half_life)
    if settings.history_recency < 1:
        values *= from_the_end(history, settings.history_recency, np.maximum)
    if settings.strength:
        values *= history.strengths() ** settings.strength
    return history.valued(values)
