"""Dot products of sampled user and item rows on a CPU, without copying the rows out."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.relation import Adjacency
from dgl_dgcnhn.trainer.kernels.cpu.launch import kernel
from dgl_dgcnhn.trainer.kernels.cpu.simd import columns, lanes_for, load, prefetch, total, zeros
from dgl_dgcnhn.trainer.kernels.cpu.spmm import Array, weighted_sum

_SLOTS_AHEAD = 6


@kernel
def _scores(user_rows: Array, item_rows: Array, users: Array, items: Array, out: Array, lanes: Array) -> None:
    for slot in prange(len(users)):
        soon = np.minimum(np.int64(slot) + _SLOTS_AHEAD, len(users) - 1)
        for column in range(items.shape[1]):
            product = zeros(lanes)
            for k in range(0, user_rows.shape[1], columns(lanes)):
                prefetch(user_rows, users[soon], k, lanes)
                prefetch(item_rows, items[soon, column], k, lanes)
                product += load(user_rows, users[slot], k, lanes) * load(item_rows, items[slot, column], k, lanes)
            out[slot, column] = total(product)


@njit
def _group(users: Array, items: Array, grad: Array, by_item: bool, ends: Array, others: Array, weights: Array) -> None:
    """A counting sort of the batch's pairs into compressed rows. `ends` is zeros, and two longer than the rows."""
    for slot in range(len(users)):
        for n in range(items.shape[1]):
            ends[np.uint32((items[slot, n] if by_item else users[slot]) + 2)] += 1
    for row in range(2, len(ends)):
        ends[row] += ends[row - 1]
    for slot in range(len(users)):
        for n in range(items.shape[1]):
            row, other = (items[slot, n], users[slot]) if by_item else (users[slot], items[slot, n])
            at = np.uint64(ends[np.uint32(row + 1)])
            others[at] = other
            weights[at] = grad[slot, n]
            ends[np.uint32(row + 1)] += 1


@kernel
def _group_both_ways(
    users: Array, items: Array, grad: Array, user_ends: Array, item_ends: Array, others: Array, weights: Array
) -> None:
    for side in prange(2):
        _group(users, items, grad, side == 1, item_ends if side else user_ends, others[side], weights[side])


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    out = user_rows.new_empty(items.shape)
    _scores(user_rows, item_rows, users, items, out, lanes_for(user_rows.shape[1]))
    return out


def pair_gradients(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The batch is a small sparse matrix, so each side's gradient is an SpMM, with no two threads on one row."""
    ends = [torch.zeros(len(rows) + 2, dtype=torch.int64) for rows in (user_rows, item_rows)]
    others = buffers.empty(items, 2, items.numel())
    weights = buffers.empty(grad, 2, items.numel())
    _group_both_ways(users, items, grad, *ends, others, weights)
    return (
        weighted_sum(Adjacency(ends[0][:-1], others[0]), weights[0], item_rows, None),
        weighted_sum(Adjacency(ends[1][:-1], others[1]), weights[1], user_rows, None),
    )
