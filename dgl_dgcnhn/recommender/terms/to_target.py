"""Neighbours toward the target: what was bought by the users who viewed an item, or carted it, or bought it."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import TARGET, TYPES
from dgl_dgcnhn.recommender.terms.counting import cooccurrences
from dgl_dgcnhn.recommender.terms.log import TrainingLog

TO_TARGET = "to_target"  # the table from events of any type
FROM_TYPE = tuple(f"{name}_to_target" for name in TYPES)
LINKS = 200  # the most from one item, in each table
_SHRINKAGE = 5  # users


def _with_any(bits: int, by_user: csr_array) -> csr_array:
    """Returns a 1 for each pair that has one of those bits."""
    found = csr_array((by_user.data & bits > 0, by_user.indices, by_user.indptr), by_user.shape, np.float32, copy=True)
    found.eliminate_zeros()
    return found


def cosines(bits: int, by_user: csr_array, sources: np.ndarray) -> csr_array:
    """Returns sources x all items. `by_user` has a bit for each type of a pair, and `bits` picks the sources' types."""
    from dgl_dgcnhn.recommender.terms.neighbour_weights import with_long_histories_sampled

    by_user = with_long_histories_sampled(by_user)  # or the time would grow with the square of a user's items
    by_source = _with_any(bits, by_user).T.tocsr()
    targets = _with_any(1 << TARGET, by_user)
    norms = np.sqrt(by_source.sum(1) + _SHRINKAGE), np.sqrt(targets.sum(0) + _SHRINKAGE)
    return cooccurrences(by_source, targets, sources, norms, LINKS)


def links_to_target(log: TrainingLog) -> dict[str, csr_array]:
    """A collective: returns each table by its name. No setting changes them, so the log keeps them."""
    if TO_TARGET not in log.fitted:
        has = [log.pairs.has(each) for each in range(len(TYPES))]
        types = log.pairs.valued(np.packbits(has, axis=0, bitorder="little")[0].astype(np.int32))
        bits = {TO_TARGET: 2 ** len(TYPES) - 1} | {name: 1 << each for each, name in enumerate(FROM_TYPE)}
        log.fitted[TO_TARGET] = {name: log.solved(types, partial(cosines, bits[name]), None) for name in bits}
    return log.fitted[TO_TARGET]
