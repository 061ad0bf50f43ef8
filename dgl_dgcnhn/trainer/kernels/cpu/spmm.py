"""The fused SpMMs on a CPU. One thread sums a whole row, so results don't depend on the thread count."""

import numpy as np
import torch
from numba import njit, prange

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.relation import Adjacency, Relation
from dgl_dgcnhn.trainer.kernels.cpu.launch import kernel
from dgl_dgcnhn.trainer.kernels.cpu.simd import (
    columns,
    lanes_for,
    load,
    load_shuffled,
    prefetch,
    store,
    store_past_cache,
    total,
    unshuffled,
    zeros,
)
from dgl_dgcnhn.trainer.kernels.interface import Halfway, LayerOutputs, Pass, Shares

Array = np.ndarray

# The gathers wait on memory, not on arithmetic, so each asks for the row that it will need this many edges later.
AHEAD = 32
_ROWS_AHEAD = 4
_BLOCKS = 512
_ROW_COST = 10  # in edges
_ONE = np.float32(1)
_WHOLE, _TO_SUMS, _FROM_SUMS = map(int, Pass)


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
    alpha: Array, diff: Array, wire: Array, mean: Array, half_bases: Array, half_gaps: Array, scalars: Array,
    stage: int, lanes: Array,
) -> None:  # fmt: skip
    width = h.shape[1]
    for block in prange(len(blocks) - 1):
        of_mean, of_input, of_output, keep, bias, dim = scalars
        bases = half_bases if stage != _WHOLE else np.empty((1, width), np.float32)
        gaps = half_gaps if stage != _WHOLE else np.empty((1, width), np.float32)
        for u in range(blocks[block], blocks[block + 1]):
            at = u if stage != _WHOLE else 0
            if stage != _FROM_SUMS:
                s = dst_rsqrt[u]
                score = zeros(lanes)
                (first, last, ahead) = _edges(indptr, u)
                for k in range(0, width, columns(lanes)):
                    left = zeros(lanes)
                    sym = zeros(lanes)
                    for e in range(first, last):
                        prefetch(x, _at(indices, e + ahead), k, lanes)
                        v = _at(indices, e)
                        row = load_shuffled(x, v, k, lanes)
                        left += row
                        sym += row * src_rsqrt[v]
                    own = load(h, u, k, lanes)
                    sym = unshuffled(x, sym) * s
                    gap = unshuffled(x, left) * (s * s) - sym
                    score += gap * own + gap
                    store(gaps, at, k, gap)
                    store(bases, at, k, own * keep + sym)
                alpha[u] = total(score)
            if stage == _TO_SUMS:
                continue
            a = _ONE / (_ONE + np.exp(-alpha[u] / dim - bias))
            alpha[u] = a
            for k in range(0, width, columns(lanes)):
                gap = load(gaps, at, k, lanes)
                row = load(bases, at, k, lanes) + gap * a
                if len(mean):
                    added = load(h, u, k, lanes) * of_input + row * of_output
                    store(mean, u, k, added + load(mean, u, k, lanes) * of_mean if of_mean else added)
                if len(diff):
                    store_past_cache(diff, u, k, gap)
                if len(wire):
                    store(wire, u, k, row)
                store(out, u, k, row)


@kernel
def _held_backward(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, dst_rsqrt: Array, alpha: Array, grad: Array,
    own: Array, of_mean: Array, out: Array, wire: Array, lanes: Array,
) -> None:  # fmt: skip
    for block in prange(len(blocks) - 1):
        for v in range(blocks[block], blocks[block + 1]):
            s = src_rsqrt[v]
            (first, last, ahead) = _edges(indptr, v)
            for k in range(0, out.shape[1], columns(lanes)):
                row = zeros(lanes)
                for e in range(first, last):
                    prefetch(grad, _at(indices, e + ahead), k, lanes)
                    u = _at(indices, e)
                    row += load_shuffled(grad, u, k, lanes) * (dst_rsqrt[u] * (s + alpha[u] * (dst_rsqrt[u] - s)))
                row = unshuffled(grad, row)
                if v < len(own):
                    row += load(own, v, k, lanes)
                if v < len(of_mean):
                    row += load(of_mean, v, k, lanes)
                store(out, v, k, row)
                if len(wire):
                    store(wire, v, k, row)


@kernel
def _emit(
    dst_rsqrt: Array, grad: Array, h: Array, diff: Array, alpha: Array, of_mean: Array, keep: np.float32,
    dim: np.float32, own: Array, messages: Array, sums: Array, stage: int, lanes: Array,
) -> None:  # fmt: skip
    """A message is a tile of g_left / d beside a tile of g_sym / sqrt(d). All nodes' first tiles come first."""
    width = h.shape[1]
    for u in prange(len(alpha)):
        s = dst_rsqrt[u]
        a = alpha[u]
        product = zeros(lanes)
        tile = columns(lanes)
        for k in range(0, 0 if stage == _FROM_SUMS else width, tile):
            product += load(grad, u, k, lanes) * load(diff, u, k, lanes)
        if stage == _TO_SUMS:
            sums[u] = total(product)
        c = (total(product) if stage == _WHOLE else sums[u]) * a * (_ONE - a) / dim
        for k in range(0, 0 if stage == _TO_SUMS else width, tile):
            g = load(grad, u, k, lanes)
            left = g * a + (load(h, u, k, lanes) * c + c)
            row = k // tile * len(alpha) + np.int64(u)
            store(messages, row, 0, left * (s * s))
            store(messages, row, tile, (g - left) * s)
            kept = g * keep + load(diff, u, k, lanes) * c
            store(own, u, k, kept + load(of_mean, u, k, lanes) if len(of_mean) else kept)


@kernel
def _collect(
    blocks: Array, indptr: Array, indices: Array, src_rsqrt: Array, messages: Array, start: Array, out: Array,
    k: int, lanes: Array,
) -> None:  # fmt: skip
    """The tile of `out` that starts at column k, from that tile's messages."""
    for block in prange(len(blocks) - 1):
        for v in range(blocks[block], blocks[block + 1]):
            left = zeros(lanes)
            sym = zeros(lanes)
            (first, last, ahead) = _edges(indptr, v)
            prefetch(out, min(v + _ROWS_AHEAD, len(out) - 1), k, lanes)
            if v + _ROWS_AHEAD < len(start):
                prefetch(start, v + _ROWS_AHEAD, k, lanes)
            for e in range(first, last):
                soon = _at(indices, e + ahead)
                u = _at(indices, e)
                prefetch(messages, soon, 0, lanes)
                prefetch(messages, soon, columns(lanes), lanes)
                left += load_shuffled(messages, u, 0, lanes)
                sym += load_shuffled(messages, u, columns(lanes), lanes)
            row = unshuffled(messages, left + sym * src_rsqrt[v])
            store(out, v, k, row + load(start, v, k, lanes) if v < len(start) else row)


@kernel
def _weighted_sum(
    blocks: Array, indptr: Array, indices: Array, weights: Array, x: Array, start: Array, out: Array, lanes: Array
) -> None:
    for block in prange(len(blocks) - 1):
        for u in range(blocks[block], blocks[block + 1]):
            first, last, ahead = _edges(indptr, u)
            for k in range(0, out.shape[1], columns(lanes)):
                row = zeros(lanes)
                for e in range(first, last):
                    prefetch(x, _at(indices, e + ahead), k, lanes)
                    row += load_shuffled(x, _at(indices, e), k, lanes) * weights[np.uint64(e)]
                row = unshuffled(x, row)
                store(out, u, k, row + load(start, u, k, lanes) if len(start) else row)


def _given(like: torch.Tensor, *tables: torch.Tensor | None) -> list[torch.Tensor]:
    """With an empty table for each missing one, so that one compiled kernel serves every case."""
    return [like[:0] if table is None else table for table in tables]


def hybrid_forward(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, to: LayerOutputs, shares: Shares, residual: bool, bias: float,
    dim: int, stage: Pass, halfway: Halfway,
) -> None:  # fmt: skip
    rows = relation.incoming
    scalars = np.array([*shares, residual, bias, dim], np.float32)
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt, relation.dst_rsqrt
    outputs = to.rows, to.alpha, *_given(x, to.diff, to.wire), *_given(h, to.total, *halfway)
    _forward(*graph, x, h, *outputs, scalars, int(stage), lanes_for(h.shape[1]))


def held_backward(
    relation: Relation, alpha: torch.Tensor, grad: torch.Tensor, own: torch.Tensor | None,
    of_mean: torch.Tensor | None, out: torch.Tensor, wire: torch.Tensor | None,
) -> None:  # fmt: skip
    rows = relation.outgoing
    lanes = lanes_for(out.shape[1])
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt, relation.dst_rsqrt
    _held_backward(*graph, alpha, grad, *_given(out, own, of_mean), out, *_given(grad, wire), lanes)


def emit(
    relation: Relation, grad: torch.Tensor, h: torch.Tensor, diff: torch.Tensor, alpha: torch.Tensor,
    of_mean: torch.Tensor | None, residual: bool, dim: int, own: torch.Tensor, stage: Pass, sums: torch.Tensor | None,
) -> torch.Tensor:  # fmt: skip
    lanes = lanes_for(h.shape[1])
    numbers = (np.float32(residual), np.float32(dim))
    tiles = h.shape[1] // lanes.itemsize
    messages = buffers.empty(diff, tiles * len(h), 2 * lanes.itemsize)
    inputs = relation.dst_rsqrt, grad, h, diff, alpha, *_given(grad, of_mean)
    _emit(*inputs, *numbers, own, messages, *_given(alpha, sums), int(stage), lanes)
    return messages.view(tiles, len(h), 2 * lanes.itemsize)


def collect(relation: Relation, messages: torch.Tensor, start: torch.Tensor | None, out: torch.Tensor) -> None:
    """One tile at a time over all rows, so that the messages in use are few enough to stay in cache."""
    rows = relation.outgoing
    lanes = lanes_for(out.shape[1])
    graph = _blocks(rows), rows.indptr, rows.indices, relation.src_rsqrt
    for tile, its_messages in enumerate(messages):
        _collect(*graph, its_messages, *_given(out, start), out, tile * lanes.itemsize, lanes)


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = buffers.empty(x, len(rows), x.shape[1], dtype=torch.float32)
    _weighted_sum(_blocks(rows), rows.indptr, rows.indices, weights, x, *_given(out, start), out, lanes_for(x.shape[1]))
    return out
