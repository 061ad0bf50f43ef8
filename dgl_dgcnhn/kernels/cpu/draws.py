"""The sampler's draws on a CPU."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn import hashing
from dgl_dgcnhn.graph.relation import Adjacency
from dgl_dgcnhn.kernels.cpu.launch import kernel

Array = np.ndarray

_mix = njit(hashing.mix)


@njit
def _below(limit: int, key: int, step: int, slot: int, draw: int) -> np.int64:
    state = _mix(_mix(_mix(np.uint64(key), np.uint64(step)), np.uint64(slot)), np.uint64(draw))
    return np.int64(state % np.uint64(limit))


@kernel
def _draw_from(key: int, step: int, choices: Array, out: Array) -> None:
    for slot in prange(len(out)):
        out[slot] = choices[_below(len(choices), key, step, slot, 0)]


@kernel
def _draw_items(
    key: int, step: int, slots: Array, users: Array, indptr: Array, liked: Array, item_position: Array, out: Array
) -> None:
    for at in prange(len(users)):
        start = indptr[users[at]]
        count = indptr[users[at] + 1] - start
        out[at, 0] = item_position[liked[start + _below(count, key, step, slots[at], 0)]]
        for draw in range(1, out.shape[1]):
            # The r-th item that is not liked is r, plus the number of liked items with at most r unliked ones below.
            r = _below(len(item_position) - count, key, step, slots[at], draw)
            low, high = 0, count
            while low < high:
                middle = (low + high) >> 1
                passed = liked[start + middle] - middle <= r
                low, high = (middle + 1 if passed else low), (high if passed else middle)
            out[at, draw] = item_position[r + low]


def draw_from(key: int, step: torch.Tensor, choices: torch.Tensor, count: int) -> torch.Tensor:
    """One of `choices` for each slot."""
    out = choices.new_empty(count)
    _draw_from(key, int(step), choices, out)
    return out


def draw_items(
    key: int, step: torch.Tensor, slots: torch.Tensor, users: torch.Tensor, liked: Adjacency,
    item_position: torch.Tensor, negatives: int,
) -> torch.Tensor:  # fmt: skip
    """[slots, 1 + negatives] positions: an item that the slot's user likes, then items that it doesn't."""
    out = item_position.new_empty(len(users), 1 + negatives)
    _draw_items(key, int(step), slots, users, liked.indptr, liked.indices, item_position, out)
    return out
