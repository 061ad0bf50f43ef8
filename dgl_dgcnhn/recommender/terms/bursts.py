"""Bounds what one account can do to the recent counts, by its own pairs and by making all others older."""

import numpy as np

from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.trainer.distributed.world import World

_PAUSE = 30  # pairs of other users, which end a burst
_ORDINARY = 0.95  # the quantile of the bursts' sizes for which an outsized one counts
_OUTSIZED = 3  # times that size,
_HARMLESS = 20  # and more pairs than this
_LARGEST_BOUND = 2**12


def _burst_sizes(users: np.ndarray, newer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair's burst, and each burst's pairs. `newer` counts the pairs of all users that came after each."""
    order = np.argsort(users.astype(np.int64) << 32 | newer, kind="stable")
    users = users[order]
    newer = newer[order]
    is_another_user = np.diff(users, prepend=-1) != 0
    places = np.arange(len(users))
    first_of_its_time = np.maximum.accumulate(places * (is_another_user | (np.diff(newer, prepend=-1) != 0)))
    begins = is_another_user | (np.diff(newer - first_of_its_time, prepend=0) > _PAUSE)
    bursts = np.empty(len(users), np.int32)
    bursts[order] = begins.cumsum() - 1
    return bursts, np.bincount(bursts)


def bounded(pairs: Pairs, world: World) -> tuple[np.ndarray, np.ndarray]:
    """A collective: returns the weight of each of this rank's pairs, and its age as a share of all pairs' weight."""
    total = sum(world.gather(pairs.matrix.nnz))
    ages = pairs.edge_values(AGES).astype(np.float64)
    newer = np.rint(ages * total).astype(np.int64)
    bursts, sizes = _burst_sizes(pairs.users, newer)
    at_most = np.sum(
        world.gather(np.bincount(sizes.clip(max=_LARGEST_BOUND), minlength=_LARGEST_BOUND + 1)), 0
    ).cumsum()
    bound = at_most.searchsorted(_ORDINARY * at_most[-1])
    weights = np.where(sizes > max(_OUTSIZED * bound, _HARMLESS), bound / sizes, 1)[bursts]

    is_cut = weights < 1
    when = world.concatenate(newer[is_cut])
    excess = world.concatenate(1 - weights[is_cut])
    order = np.lexsort((excess, when))  # so that the sums don't depend on the ranks
    excess = np.concatenate([[0], excess[order].cumsum()])
    return weights, (ages - excess[when[order].searchsorted(newer)] / total) / (1 - excess[-1] / total)
