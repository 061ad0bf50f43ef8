"""The fused SpMMs on a CPU. One thread sums a whole row, so results don't depend on the thread count."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.graph.relation import Adjacency, Relation
from dgl_dgcnhn.kernels.cpu.launch import kernel
from dgl_dgcnhn.kernels.cpu.simd import (
    TILE,
    load,
    load_shuffled,
    prefetch,
    store,
    store_past_cache,
    total,
    unshuffled,
    zeros,
)
from dgl_dgcnhn.kernels.interface import LayerOutputs, Shares

Array = np.ndarray

# The gathers wait on memory, not on arithmetic, so each asks for the row that it will need this many edges later.
AHEAD = 32
_ROWS_AHEAD = 4
_BLOCKS = 512
_ROW_COST = 10  # in edges
_ONE = np.float32(1)


def _blocks(rows: Adjacency) -> Array:
    """Row boundaries that give each block about the same work."""

    def build() -> Array:
        work = rows.indptr.numpy() + _ROW_COST * np.arange(len(rows) + 1)
        return np.searchsorted(work, np.linspace(0, work[-1], _BLOCKS + 1))

    return rows.derived("blocks", build)


@njit
def _at(indices: Array, edge: int) -> np.uint32:
    """Unsigned, which spares Numba's check for negative indices."""
    return np.uint32(indices[np.uint64(edge)])


@njit
def _edges(indptr: Array, row: int) -> tuple[int, int, int]:
    """A row's first edge, the one after its last, and how far each of them can look ahead."""
    return indptr[row], indptr[row + 1], min(AHEAD, indptr[-1] - indptr[row + 1])


@kernel
def _forward(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, dst_rsqrt: Array, x: Array, h: Array, out: Array,
    alpha: Array, diff: Array, wire: Array, mean: Array, scalars: Array,
) -> None:  # fmt: skip
    width = h.shape[1]
    for block in prange(len(blocks) - 1):
        of_mean, of_input, of_output, keep, bias, dim = scalars
        pending = np.empty((2, width), np.float32)
        for u in range(blocks[block], blocks[block + 1]):
            s, score, (first, last, ahead) = dst_rsqrt[u], zeros(), _edges(indptr, u)
            for k in range(0, width, TILE):
                left, sym = zeros(), zeros()
                for e in range(first, last):
                    prefetch(x, _at(indices, e + ahead), k)
                    v = _at(indices, e)
                    row = load_shuffled(x, v, k)
                    left += row
                    sym += row * src_rsqrt[v]
                own, sym = load(h, u, k), unshuffled(x, sym) * s
                gap = unshuffled(x, left) * (s * s) - sym
                score += gap * own + gap
                store(pending, 0, k, gap)
                store(pending, 1, k, own * keep + sym)
            a = _ONE / (_ONE + np.exp(-total(score) / dim - bias))
            alpha[u] = a
            for k in range(0, width, TILE):
                gap = load(pending, 0, k)
                row = load(pending, 1, k) + gap * a
                if len(mean):
                    added = load(h, u, k) * of_input + row * of_output
                    store(mean, u, k, added + load(mean, u, k) * of_mean if of_mean else added)
                if len(diff):
                    store_past_cache(diff, u, k, gap)
                if len(wire):
                    store(wire, u, k, row)
                store(out, u, k, row)


@kernel
def _held_backward(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, dst_rsqrt: Array, alpha: Array, grad: Array,
    own: Array, of_mean: Array, scale: np.float32, out: Array, wire: Array,
) -> None:  # fmt: skip
    for block in prange(len(blocks) - 1):
        for v in range(blocks[block], blocks[block + 1]):
            s, (first, last, ahead) = src_rsqrt[v], _edges(indptr, v)
            for k in range(0, out.shape[1], TILE):
                row = zeros()
                for e in range(first, last):
                    prefetch(grad, _at(indices, e + ahead), k)
                    u = _at(indices, e)
                    row += load_shuffled(grad, u, k) * (dst_rsqrt[u] * (s + alpha[u] * (dst_rsqrt[u] - s)))
                row = unshuffled(grad, row)
                if v < len(own):
                    row += load(own, v, k)
                if v < len(of_mean):
                    row += load(of_mean, v, k)
                store(out, v, k, row * scale)
                if len(wire):
                    store(wire, v, k, row * scale)


@kernel
def _emit(
    dst_rsqrt: Array, grad: Array, h: Array, diff: Array, alpha: Array, of_mean: Array, keep: np.float32,
    dim: np.float32, own: Array, messages: Array,
) -> None:  # fmt: skip
    """A message is a tile of g_left / d beside a tile of g_sym / sqrt(d). All nodes' first tiles come first."""
    width = h.shape[1]
    for u in prange(len(alpha)):
        s, a, product = dst_rsqrt[u], alpha[u], zeros()
        for k in range(0, width, TILE):
            product += load(grad, u, k) * load(diff, u, k)
        c = total(product) * a * (_ONE - a) / dim
        for k in range(0, width, TILE):
            g = load(grad, u, k)
            left = g * a + (load(h, u, k) * c + c)
            row = k // TILE * len(alpha) + np.int64(u)
            store(messages, row, 0, left * (s * s))
            store(messages, row, TILE, (g - left) * s)
            kept = g * keep + load(diff, u, k) * c
            store(own, u, k, kept + load(of_mean, u, k) if len(of_mean) else kept)


@kernel
def _collect(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, messages: Array, scale: np.float32, out: Array,
    started: int, k: int,
) -> None:  # fmt: skip
    """The tile of `out` that starts at column k, from that tile's messages."""
    for block in prange(len(blocks) - 1):
        for v in range(blocks[block], blocks[block + 1]):
            left, sym, (first, last, ahead) = zeros(), zeros(), _edges(indptr, v)
            prefetch(out, min(v + _ROWS_AHEAD, len(out) - 1), k)
            for e in range(first, last):
                soon, u = _at(indices, e + ahead), _at(indices, e)
                prefetch(messages, soon, 0)
                prefetch(messages, soon, TILE)
                left += load_shuffled(messages, u, 0)
                sym += load_shuffled(messages, u, TILE)
            row = unshuffled(messages, left + sym * src_rsqrt[v])
            store(out, v, k, (row + load(out, v, k) if v < started else row) * scale)


@kernel
def _weighted_sum(
    blocks: Array, indptr: Array, indices: Array, weights: Array, x: Array, start: Array, out: Array
) -> None:
    for block in prange(len(blocks) - 1):
        for u in range(blocks[block], blocks[block + 1]):
            first, last, ahead = _edges(indptr, u)
            for k in range(0, out.shape[1], TILE):
                row = zeros()
                for e in range(first, last):
                    prefetch(x, _at(indices, e + ahead), k)
                    row += load_shuffled(x, _at(indices, e), k) * weights[np.uint64(e)]
                row = unshuffled(x, row)
                store(out, u, k, row + load(start, u, k) if len(start) else row)


def _given(like: torch.Tensor, *tables: torch.Tensor | None) -> list[torch.Tensor]:
    """With an empty table for each missing one, so that one compiled kernel serves every case."""
    return [like[:0] if table is None else table for table in tables]


def hybrid_forward(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, to: LayerOutputs, shares: Shares, residual: bool, bias: float,
    dim: int,
) -> None:  # fmt: skip
    rows, scalars = relation.incoming, np.array([*shares, residual, bias, dim], np.float32)
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt, relation.dst_rsqrt
    _forward(*graph, x, h, to.rows, to.alpha, *_given(x, to.diff, to.wire), *_given(h, to.total), scalars)


def held_backward(
    relation: Relation, alpha: torch.Tensor, grad: torch.Tensor, own: torch.Tensor | None,
    of_mean: torch.Tensor | None, scale: float, out: torch.Tensor, wire: torch.Tensor | None,
) -> None:  # fmt: skip
    rows = relation.outgoing
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt, relation.dst_rsqrt
    _held_backward(*graph, alpha, grad, *_given(out, own, of_mean), np.float32(scale), out, *_given(grad, wire))


def emit(
    relation: Relation, grad: torch.Tensor, h: torch.Tensor, diff: torch.Tensor, alpha: torch.Tensor,
    of_mean: torch.Tensor | None, residual: bool, dim: int, own: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    tiles, numbers = h.shape[1] // TILE, (np.float32(residual), np.float32(dim))
    messages = buffers.empty(diff, tiles * len(h), 2 * TILE)
    _emit(relation.dst_rsqrt, grad, h, diff, alpha, *_given(grad, of_mean), *numbers, own, messages)
    return messages.view(tiles, len(h), 2 * TILE)


def collect(relation: Relation, messages: torch.Tensor, scale: float, out: torch.Tensor, started: int) -> None:
    """One tile at a time over all rows, so that the messages in use are few enough to stay in cache."""
    rows = relation.outgoing
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt
    for tile, its_messages in enumerate(messages):
        _collect(*graph, its_messages, np.float32(scale), out, started, tile * TILE)


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = buffers.empty(x, len(rows), x.shape[1], dtype=torch.float32)
    _weighted_sum(_blocks(rows), rows.indptr, rows.indices, weights, x, *_given(out, start), out)
    return out
