"""The sampler's draws on a CPU."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers, hashing
from dgl_dgcnhn.trainer.graph.relation import Adjacency
from dgl_dgcnhn.trainer.kernels.cpu.launch import kernel

Array = np.ndarray

_SLOTS_IN_A_BLOCK = 256

_mix = njit(hashing.mix)


@njit
def _state(key: int, step: int, slot: int) -> np.uint64:
    return _mix(_mix(np.uint64(key), np.uint64(step)), np.uint64(slot))


@njit(error_model="numpy")
def _below(limit: int, state: np.uint64, draw: int) -> np.int64:
    return np.int64(_mix(state, np.uint64(draw)) % np.uint64(limit))


@kernel
def _draw_from(key: int, step: int, choices: Array, out: Array) -> None:
    for slot in prange(len(out)):
        out[slot] = choices[_below(len(choices), _state(key, step, slot), 0)]


@kernel
def _draw_items(
    key: int, step: int, slots: Array, users: Array, indptr: Array, liked: Array, item_position: Array,
    positives: int, out: Array,
) -> None:  # fmt: skip
    negatives = out.shape[1] - positives
    for block in prange(-(-len(users) // _SLOTS_IN_A_BLOCK)):
        wanted = np.empty(negatives, np.int64)
        passed = np.empty(negatives, np.int64)
        for at in range(block * _SLOTS_IN_A_BLOCK, min((block + 1) * _SLOTS_IN_A_BLOCK, len(users))):
            start = indptr[users[at]]
            state = _state(key, step, slots[at])
            count = indptr[users[at] + 1] - start
            first = _below(count, state, 0)
            for n in range(positives):
                place = first + n * count // positives
                out[at, n] = item_position[liked[start + place - count * (place >= count)]]
            for n in range(negatives):
                wanted[n] = _below(len(item_position) - count, state, n + 1)
                passed[n] = 0
            # The r-th item that is not liked is r, plus the number of liked items with at most r unliked ones below.
            # A slot's binary searches go in step and without branches, so that their loads overlap.
            answers = count + 1
            while answers > 1:
                half = answers >> 1
                for n in range(negatives):
                    probe = passed[n] + half - 1
                    passed[n] += half * (liked[np.uint64(start + probe)] - probe <= wanted[n])
                answers -= half
            for n in range(negatives):
                out[at, positives + n] = item_position[np.uint64(wanted[n] + passed[n])]


def draw_from(key: int, step: torch.Tensor, choices: torch.Tensor, count: int) -> torch.Tensor:
    out = choices.new_empty(count)
    _draw_from(key, int(step), choices, out)
    return out


def draw_items(
    key: int, step: torch.Tensor, slots: torch.Tensor, users: torch.Tensor, liked: Adjacency,
    item_position: torch.Tensor, positives: int, negatives: int,
) -> torch.Tensor:  # fmt: skip
    out = buffers.empty(item_position, len(users), positives + negatives)
    _draw_items(key, int(step), slots, users, liked.indptr, liked.indices, item_position, positives, out)
    return out
