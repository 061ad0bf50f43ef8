"""Dot products of sampled user and item rows on a CPU, without copying the rows out."""

import numpy as np
import torch
from numba import prange

from dgl_dgcnhn.common.jit import cached
from dgl_dgcnhn.graph.relation import Adjacency
from dgl_dgcnhn.kernels.cpu.launch import kernel
from dgl_dgcnhn.kernels.cpu.simd import TILE, load, prefetch, total, zeros
from dgl_dgcnhn.kernels.cpu.spmm import Array, weighted_sum

_SLOTS_AHEAD = 6


@kernel
def _scores(user_rows: Array, item_rows: Array, users: Array, items: Array, out: Array) -> None:
    for slot in prange(len(users)):
        soon = np.minimum(np.int64(slot) + _SLOTS_AHEAD, len(users) - 1)
        for column in range(items.shape[1]):
            product = zeros()
            for k in range(0, user_rows.shape[1], TILE):
                prefetch(user_rows, users[soon], k)
                prefetch(item_rows, items[soon, column], k)
                product += load(user_rows, users[slot], k) * load(item_rows, items[slot, column], k)
            out[slot, column] = total(product)


@cached
def _group(rows: Array, columns: Array, weights: Array, count: int) -> tuple[Array, Array, Array]:
    """A counting sort of (row, column, weight) entries into compressed rows."""
    ends = np.zeros(count + 2, np.int64)
    for row in rows:
        ends[row + 2] += 1
    ends = np.cumsum(ends)
    sorted_columns, sorted_weights = np.empty_like(columns), np.empty_like(weights)
    for entry in range(len(rows)):
        at = ends[rows[entry] + 1]
        sorted_columns[at], sorted_weights[at] = columns[entry], weights[entry]
        ends[rows[entry] + 1] = at + 1
    return ends[:-1], sorted_columns, sorted_weights


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    out = user_rows.new_empty(items.shape)
    _scores(user_rows, item_rows, users, items, out)
    return out


def pair_gradients(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The batch is a small sparse matrix, so each side's gradient is an SpMM, with no two threads on one row."""
    user_of, item_of = np.repeat(users.numpy(), items.shape[1]), items.numpy().ravel()

    def gradient(rows: Array, columns: Array, count: int, other: torch.Tensor) -> torch.Tensor:
        indptr, indices, weights = map(torch.from_numpy, _group(rows, columns, grad.numpy().ravel(), count))
        return weighted_sum(Adjacency(indptr, indices), weights, other, None)

    return gradient(user_of, item_of, len(user_rows), item_rows), gradient(item_of, user_of, len(item_rows), user_rows)
