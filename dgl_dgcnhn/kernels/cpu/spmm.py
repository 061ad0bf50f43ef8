"""The fused SpMMs on a CPU. One thread sums a whole row, so results don't depend on the thread count."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.graph.relation import Adjacency, Relation
from dgl_dgcnhn.kernels.cpu.launch import kernel
from dgl_dgcnhn.kernels.cpu.simd import TILE, load, prefetch, store, store_past_cache, total, zeros
from dgl_dgcnhn.kernels.interface import LayerOutputs, OwnTerms, Shares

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
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, dst_rsqrt: Array, x: Array, h: Array, out: Array,
    alpha: Array, diff: Array, wire: Array, mean: Array, scalars: Array,
) -> None:  # fmt: skip
    width = h.shape[1]
    for block in prange(len(blocks) - 1):
        of_mean, of_input, of_output, keep, bias, dim = scalars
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
def _factors(dst_rsqrt: Array, alpha: Array, grad: Array, diff: Array, dim: np.float32, out: Array) -> None:
    for u in prange(len(alpha)):
        s, a = dst_rsqrt[u], alpha[u]
        out[u, 0], out[u, 1] = a * s * s, (_ONE - a) * s
        if len(diff):
            product = zeros()
            for k in range(0, grad.shape[1], TILE):
                product += load(grad, u, k) * load(diff, u, k)
            out[u, 2], out[u, 3] = s, total(product) * a * (_ONE - a) / dim


@kernel
def _backward(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, factors: Array, grad: Array, h: Array,
    own_grad: Array, of_mean: Array, own_diff: Array, own_factors: Array, scale: np.float32, out: Array, wire: Array,
) -> None:  # fmt: skip
    width = out.shape[1]
    for block in prange(len(blocks) - 1):
        for v in range(blocks[block], blocks[block + 1]):
            s = src_rsqrt[v]
            for k in range(0, width, TILE):
                row = zeros()
                if len(h):
                    steering, ones = zeros(), np.float32(0)
                    for e in range(indptr[v], indptr[v + 1]):
                        soon, u = _ahead(indices, e), _at(indices, e)
                        prefetch(grad, soon, k)
                        prefetch(h, soon, k)
                        weight = factors[u, 3] * factors[u, 2] * (factors[u, 2] - s)
                        row += load(grad, u, k) * (factors[u, 0] + factors[u, 1] * s)
                        steering += load(h, u, k) * weight
                        ones += weight
                    row += steering + ones
                else:
                    for e in range(indptr[v], indptr[v + 1]):
                        prefetch(grad, _ahead(indices, e), k)
                        u = _at(indices, e)
                        row += load(grad, u, k) * (factors[u, 0] + factors[u, 1] * s)
                if v < len(own_grad):
                    row += load(own_grad, v, k)
                if v < len(of_mean):
                    row += load(of_mean, v, k)
                if v < len(own_diff):
                    row += load(own_diff, v, k) * own_factors[v, 3]
                store(out, v, k, row * scale)
                if len(wire):
                    store(wire, v, k, row * scale)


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


def backward_factors(
    relation: Relation, alpha: torch.Tensor, grad: torch.Tensor, diff: torch.Tensor | None, dim: int
) -> torch.Tensor:
    out = buffers.empty(alpha, len(alpha), 2 if diff is None else 4)
    _factors(relation.dst_rsqrt, alpha, grad, *_given(grad, diff), np.float32(dim), out)
    return out


def hybrid_backward(
    relation: Relation, factors: torch.Tensor, grad: torch.Tensor, h: torch.Tensor | None, own: OwnTerms, scale: float,
    out: torch.Tensor, wire: torch.Tensor | None,
) -> None:  # fmt: skip
    rows, (h, diff, wire) = relation.outgoing, _given(grad, h, own.diff, wire)
    terms = *_given(out, own.grad, own.of_mean), diff, *_given(factors, own.factors)
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt
    _backward(*graph, factors, grad, h, *terms, np.float32(scale), out, wire)


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = buffers.empty(x, len(rows), x.shape[1], dtype=torch.float32)
    _weighted_sum(_blocks(rows), rows.indptr, rows.indices, weights, x, *_given(out, start), out)
    return out
