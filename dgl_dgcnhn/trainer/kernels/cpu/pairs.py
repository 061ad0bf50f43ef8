"""Dot products of sampled user and item rows on a CPU, without copying the rows out."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.common.jit import cached
from dgl_dgcnhn.trainer.kernels.cpu.launch import kernel
from dgl_dgcnhn.trainer.kernels.cpu.simd import columns, lanes_for, load, prefetch, store, total, zeros
from dgl_dgcnhn.trainer.kernels.cpu.spmm import Array

_ROWS_AHEAD = 12
_ROWS_IN_A_BLOCK = 4096
_EXACT_RANGE = 60  # a score this far below a slot's best rival still has a normal float32 exponential
_LARGEST_EXPONENT = 80
_GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio


@njit
def _slots_ahead(items: Array) -> int:
    return -(-_ROWS_AHEAD // items.shape[1])


@kernel
def _scores(user_rows: Array, item_rows: Array, users: Array, items: Array, out: Array, lanes: Array) -> None:
    for slot in prange(len(users)):
        soon = np.minimum(np.int64(slot) + _slots_ahead(items), len(users) - 1)
        for k in range(0, user_rows.shape[1], columns(lanes)):
            prefetch(user_rows, users[soon], k, lanes)
        for column in range(items.shape[1]):
            product = zeros(lanes)
            for k in range(0, user_rows.shape[1], columns(lanes)):
                prefetch(item_rows, items[soon, column], k, lanes)
                product += load(user_rows, users[slot], k, lanes) * load(item_rows, items[slot, column], k, lanes)
            out[slot, column] = total(product)


@njit
def _is_own(row: int, thread: int, threads: int) -> bool:
    """Rows are dealt out by a hash, since neighbouring ones tend to be equally popular."""
    return (np.uint64(np.uint32(row * _GOLDEN)) * np.uint64(threads)) >> np.uint64(32) == np.uint64(thread)


@kernel
def _user_gradient(
    item_rows: Array, users: Array, items: Array, grad: Array, out: Array, threads: int, lanes: Array
) -> None:
    for thread in prange(threads):
        for slot in range(len(users)):
            if not _is_own(users[slot], thread, threads):
                continue
            soon = min(slot + _slots_ahead(items), len(users) - 1)
            for k in range(0, out.shape[1], columns(lanes)):
                row = load(out, users[slot], k, lanes)
                for n in range(items.shape[1]):
                    prefetch(item_rows, items[soon, n], k, lanes)
                    row += load(item_rows, items[slot, n], k, lanes) * grad[slot, n]
                store(out, users[slot], k, row)


@kernel
def _item_gradient(
    user_rows: Array, users: Array, items: Array, grad: Array, out: Array, threads: int, lanes: Array
) -> None:
    for thread in prange(threads):
        slots = -(-_ROWS_IN_A_BLOCK // items.shape[1])
        own_users = np.empty(slots * items.shape[1], np.int32)
        own_items = np.empty_like(own_users)
        own_grad = np.empty(len(own_users), np.float32)
        for first in range(0, len(users), slots):
            count = 0
            for slot in range(first, min(first + slots, len(users))):
                for n in range(items.shape[1]):  # without a branch, which no CPU could predict
                    own_users[np.uint64(count)] = users[slot]
                    own_items[np.uint64(count)] = items[slot, n]
                    own_grad[np.uint64(count)] = grad[slot, n]
                    count += _is_own(items[slot, n], thread, threads)
            for at in range(count):
                soon = own_items[min(at + _ROWS_AHEAD, count - 1)]
                for k in range(0, out.shape[1], columns(lanes)):
                    prefetch(out, soon, k, lanes)
                    added = load(user_rows, own_users[at], k, lanes) * own_grad[at]
                    store(out, own_items[at], k, load(out, own_items[at], k, lanes) + added)


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    out = buffers.empty(user_rows, *items.shape)
    _scores(user_rows, item_rows, users, items, out, lanes_for(user_rows.shape[1]))
    return out


@njit(error_model="numpy", fastmath={"reassoc"})
def _add_slopes(positive: float, rivals: Array, out: Array) -> float:
    """Takes exponentials, so that a sigmoid is one division. Returns the slopes' sum."""
    summed = np.float32(0)
    for n in range(len(rivals)):
        slope = rivals[n] / (rivals[n] + positive)
        out[n] += slope
        summed += slope
    return summed  # type: ignore[return-value]


@kernel
def _rival_gradients(scores: Array, exponentials: Array, positives: int, out: Array) -> None:
    least = np.float32(np.exp(-_EXACT_RANGE))
    for slot in prange(len(scores)):
        rivals = exponentials[slot, positives:]
        of_rivals = out[slot, positives:]
        of_rivals[:] = 0
        for n in range(positives):
            if exponentials[slot, n] > least:
                out[slot, n] = -_add_slopes(exponentials[slot, n], rivals, of_rivals)
            else:
                slopes = 1 / (1 + np.exp(scores[slot, n] - scores[slot, positives:]))
                of_rivals += slopes
                out[slot, n] = -slopes.sum()


def rival_gradients(scores: torch.Tensor, positives: int) -> torch.Tensor:
    exponentials = torch.sub(scores, scores[:, positives:].amax(1, keepdim=True), out=buffers.empty(scores))
    exponentials.clamp_(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp_()
    out = buffers.empty(scores)
    _rival_gradients(scores, exponentials, positives, out)
    return out.div_(positives * (scores.shape[1] - positives))


def add_gradients(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor, grad: torch.Tensor,
    user_grad: torch.Tensor, item_grad: torch.Tensor,
) -> None:  # fmt: skip
    """Each thread adds to rows of its own, in the slots' order. So nothing is sorted, and the threads change no bit."""
    threads = torch.get_num_threads()
    lanes = lanes_for(user_rows.shape[1])
    _user_gradient(item_rows, users, items, grad, user_grad, threads, lanes)
    _item_gradient(user_rows, users, items, grad, item_grad, threads, lanes)


@cached
def _add_draws(rows: Array, positives: int, draws: Array) -> None:
    of_a_positive = np.float32(1 / positives)
    of_another = np.float32(1 / max(rows.shape[1] - positives, 1))
    for slot in range(len(rows)):
        for n in range(rows.shape[1]):
            draws[np.uint32(rows[slot, n])] += of_a_positive if n < positives else of_another


def add_draws(rows: torch.Tensor, positives: int, draws: torch.Tensor) -> None:
    _add_draws(rows.numpy(), positives, draws.numpy())
