"""Sums over each row's neighbours on a GPU, without atomics. Hub rows are cut up and summed by a pass of their own."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.trainer.graph.relation import Adjacency
from dgl_dgcnhn.trainer.kernels.cuda import tiles
from dgl_dgcnhn.trainer.kernels.cuda.tiles import launch, load_rows, my_rows, store_rows

HUB_EDGES = 64

# What the two sums of a row are, for a table X and scales S:
BOTH_NORMS = tl.constexpr(0)  # of X[v], and of X[v] * S[v], from one read of X[v]
BOTH_HALVES = tl.constexpr(1)  # of X[2v], and of X[2v + 1]
EDGE_WEIGHTED = tl.constexpr(2)  # of X[v] * S[edge], and nothing
ATTENDED = tl.constexpr(3)  # of X[v] * a s^2, and of X[v] * (1 - a) s, where a is A[v] and s is S[v]
_UNROLL = tl.constexpr(8)


@dataclass(frozen=True)
class Schedule:
    rows: torch.Tensor  # [rows, 5]: row, first edge, edges to sum directly, first chunk, chunks
    chunks: torch.Tensor  # [chunks, 2]: first edge, edges


def make_plan(indptr: torch.Tensor, by_length: bool) -> Schedule:
    """As they are stored, rows come by cluster, which spares the cache, and within one by length."""
    degree = indptr.diff()
    # The square root keeps both a chunk and a hub's list of chunks short, however large the hub.
    size = degree.double().sqrt().ceil().long().clamp(min=HUB_EDGES)
    chunks = torch.where(degree > HUB_EDGES, (degree + size - 1) // size, 0)
    first_chunk = chunks.cumsum(0) - chunks
    direct = torch.where(chunks > 0, 0, degree)
    hub = torch.repeat_interleave(chunks)
    skipped = (torch.arange(len(hub), device=hub.device) - first_chunk[hub]) * size[hub]
    order = torch.arange(len(degree), device=degree.device)
    if by_length:  # so that the rows of one program finish together
        order = torch.argsort(direct + chunks * (HUB_EDGES + 1), descending=True, stable=True)
    return Schedule(
        torch.stack([order, indptr[order], direct[order], first_chunk[order], chunks[order]], 1),
        torch.stack([indptr[hub] + skipped, torch.minimum(degree[hub] - skipped, size[hub])], 1),
    )


@triton.jit
def _sum_edges(
    X: tl.tensor, S: tl.tensor, A: tl.tensor, INDICES: tl.tensor, start: tl.tensor, length: tl.tensor,
    MODE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> Any:  # fmt: skip
    first = tl.zeros((R, W), tl.float32)
    second = tl.zeros((R, W), tl.float32)
    for done in range(0, tl.max(length), _UNROLL):
        for step in tl.static_range(_UNROLL):
            live = done + step < length
            edge = start + done + step
            v = tl.load(INDICES + edge, live, 0).to(tl.int64)
            if MODE == BOTH_NORMS:
                x = load_rows(X, v, live, D, W)
                first += x
                second += x * tl.load(S + v, live, 0.0)[:, None]
            elif MODE == BOTH_HALVES:
                first += load_rows(X, 2 * v, live, D, W)
                second += load_rows(X, 2 * v + 1, live, D, W)
            elif MODE == ATTENDED:
                s = tl.load(S + v, live, 0.0)[:, None]
                a = tl.load(A + v, live, 0.0)[:, None]
                x = load_rows(X, v, live, D, W)
                first += x * (a * s * s)
                second += x * ((1 - a) * s)
            else:
                first += load_rows(X, v, live, D, W) * tl.load(S + edge, live, 0.0)[:, None]
    return first, second


@triton.jit
def _sum_chunks(
    X: tl.tensor, S: tl.tensor, A: tl.tensor, INDICES: tl.tensor, CHUNKS: tl.tensor, PARTIAL: tl.tensor,
    count: tl.tensor, MODE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    chunk, live = my_rows(count, R)
    start = tl.load(CHUNKS + 2 * chunk, live, 0)
    length = tl.load(CHUNKS + 2 * chunk + 1, live, 0).to(tl.int32)
    first, second = _sum_edges(X, S, A, INDICES, start, length, MODE, D, W, R)
    store_rows(PARTIAL, 2 * chunk, live, first, D, W)
    if MODE != EDGE_WEIGHTED:
        store_rows(PARTIAL, 2 * chunk + 1, live, second, D, W)


@triton.jit
def row_sums(
    X: tl.tensor, S: tl.tensor, A: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    count: tl.tensor, MODE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> Any:  # fmt: skip
    """This program's rows, which of them exist, and their two sums."""
    place, live = my_rows(count, R)
    entry = PLAN + 5 * place
    start = tl.load(entry + 1, live, 0)
    length = tl.load(entry + 2, live, 0).to(tl.int32)
    first, second = _sum_edges(X, S, A, INDICES, start, length, MODE, D, W, R)
    chunk = tl.load(entry + 3, live, 0)
    chunks = tl.load(entry + 4, live, 0).to(tl.int32)
    for done in range(0, tl.max(chunks), 4):
        for step in tl.static_range(4):
            first += load_rows(PARTIAL, 2 * (chunk + done + step), done + step < chunks, D, W)
            if MODE != EDGE_WEIGHTED:
                second += load_rows(PARTIAL, 2 * (chunk + done + step) + 1, done + step < chunks, D, W)
    return tl.load(entry, live, 0), live, first, second


def prepare(
    rows: Adjacency, x: torch.Tensor, scales: torch.Tensor, mode: tl.constexpr, alpha: torch.Tensor | None = None
) -> tuple[Any, ...]:
    """Sums the hubs' chunks, and returns the first six arguments of `row_sums`."""
    by_length = tiles.runtime.gpu_row_order == "length"
    plan = rows.derived(("plan", by_length), lambda: make_plan(rows.indptr, by_length))
    dim = x.shape[1]
    partial = x.new_empty((2 * max(len(plan.chunks), 1), dim), dtype=torch.float32)
    launch(_sum_chunks, len(plan.chunks), dim, x, scales, alpha, rows.indices, plan.chunks, partial, MODE=mode)
    return x, scales, alpha, rows.indices, plan.rows, partial
