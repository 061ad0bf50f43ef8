"""The fused SpMMs on a CPU. One thread sums a whole row, so results don't depend on the thread count."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.graph.relation import Adjacency, Relation
from dgl_dgcnhn.kernels.cpu.launch import kernel
from dgl_dgcnhn.kernels.cpu.simd import TILE, load, prefetch, store, store_past_cache, total, zeros

Array = np.ndarray

# The gathers wait on memory, not on arithmetic, so each asks for the row that it will need this many edges later.
AHEAD = 32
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
def _ahead(indices: Array, edge: int) -> np.uint32:
    return _at(indices, min(edge + AHEAD, len(indices) - 1))


@kernel
def _forward(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, dst_rsqrt: Array, x: Array, h: Array,
    keep: np.float32, bias: np.float32, dim: np.float32, out: Array, diff: Array, alpha: Array,
) -> None:  # fmt: skip
    width = h.shape[1]
    for block in prange(len(blocks) - 1):
        pending = np.empty((2, width), np.float32)
        for u in range(blocks[block], blocks[block + 1]):
            s, score = dst_rsqrt[u], zeros()
            for k in range(0, width, TILE):
                left, sym = zeros(), zeros()
                for e in range(indptr[u], indptr[u + 1]):
                    prefetch(x, _ahead(indices, e), k)
                    v = _at(indices, e)
                    row = load(x, v, k)
                    left += row
                    sym += row * src_rsqrt[v]
                own, sym = load(h, u, k), sym * s
                gap = left * (s * s) - sym
                score += gap * own + gap
                store(pending, 0, k, gap)
                store(pending, 1, k, own * keep + sym)
            a = _ONE / (_ONE + np.exp(-total(score) / dim - bias))
            alpha[u] = a
            for k in range(0, width, TILE):
                gap = load(pending, 0, k)
                store_past_cache(diff, u, k, gap)
                store(out, u, k, load(pending, 1, k) + gap * a)


@kernel
def _emit(
    dst_rsqrt: Array, grad: Array, h: Array, diff: Array, alpha: Array, keep: np.float32, dim: np.float32,
    grad_dst: Array, messages: Array,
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
            store(grad_dst, u, k, g * keep + load(diff, u, k) * c)


@kernel
def _collect(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, messages: Array, out: Array, k: int
) -> None:
    """The tile of `out` that starts at column k, from that tile's messages."""
    for block in prange(len(blocks) - 1):
        for v in range(blocks[block], blocks[block + 1]):
            left, sym = zeros(), zeros()
            for e in range(indptr[v], indptr[v + 1]):
                soon, u = _ahead(indices, e), _at(indices, e)
                prefetch(messages, soon, 0)
                prefetch(messages, soon, TILE)
                left += load(messages, u, 0)
                sym += load(messages, u, TILE)
            store(out, v, k, left + sym * src_rsqrt[v])


@kernel
def _weighted_sum(
    blocks: Array, indptr: Array, indices: Array, weights: Array, x: Array, start: Array, out: Array
) -> None:
    for block in prange(len(blocks) - 1):
        for u in range(blocks[block], blocks[block + 1]):
            for k in range(0, out.shape[1], TILE):
                row = zeros()
                for e in range(indptr[u], indptr[u + 1]):
                    prefetch(x, _ahead(indices, e), k)
                    row += load(x, _at(indices, e), k) * weights[np.uint64(e)]
                store(out, u, k, row + load(start, u, k) if len(start) else row)


def hybrid_forward(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, residual: bool, bias: float, dim: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = relation.incoming
    out, diff, alpha = buffers.empty(h), buffers.empty(h, dtype=x.dtype), buffers.empty(h, len(h))
    scalars = np.float32(residual), np.float32(bias), np.float32(dim)
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt, relation.dst_rsqrt
    _forward(*graph, x, h, *scalars, out, diff, alpha)
    return out, diff, alpha


def hybrid_backward(
    relation: Relation, grad: torch.Tensor, h: torch.Tensor, diff: torch.Tensor, alpha: torch.Tensor,
    residual: bool, dim: int,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    rows, width = relation.outgoing, h.shape[1]
    grad_dst, messages = buffers.empty(h), buffers.empty(diff, width // TILE * len(h), 2 * TILE)
    _emit(relation.dst_rsqrt, grad, h, diff, alpha, np.float32(residual), np.float32(dim), grad_dst, messages)
    grad_src = buffers.empty(h, len(rows), width)
    # One tile at a time over all rows, so that the messages in use are few enough to stay in cache.
    for tile, its_messages in enumerate(messages.view(width // TILE, len(h), 2 * TILE)):
        _collect(_blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt, its_messages, grad_src, tile * TILE)
    return grad_src, grad_dst


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = buffers.empty(x, len(rows), x.shape[1], dtype=torch.float32)
    _weighted_sum(_blocks(rows), rows.indptr, rows.indices, weights, x, out[:0] if start is None else start, out)
    return out
