"""The fused SpMMs on a GPU. Messages may be bfloat16; every sum is float32."""

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.trainer.graph.relation import Adjacency, Relation
from dgl_dgcnhn.trainer.kernels.cuda.gather import ATTENDED, BOTH_HALVES, BOTH_NORMS, EDGE_WEIGHTED, prepare, row_sums
from dgl_dgcnhn.trainer.kernels.cuda.tiles import launch, load_rows, my_rows, store_rows
from dgl_dgcnhn.trainer.kernels.interface import Halfway, LayerOutputs, Pass, Shares

_TO_SUMS = tl.constexpr(int(Pass.TO_SUMS))
_FROM_SUMS = tl.constexpr(int(Pass.FROM_SUMS))


@triton.jit
def _forward(
    X: tl.tensor, SRC_RSQRT: tl.tensor, A: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    DST_RSQRT: tl.tensor, H: tl.tensor, OUT: tl.tensor, ALPHA: tl.tensor, DIFF: tl.tensor, WIRE: tl.tensor,
    TOTAL: tl.tensor, HALF_BASE: tl.tensor, HALF_DIFF: tl.tensor, of_total: tl.tensor, of_input: tl.tensor,
    of_output: tl.tensor, bias: tl.tensor, dim: tl.tensor, count: tl.tensor,
    RESIDUAL: tl.constexpr, STAGE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    if STAGE == _FROM_SUMS:
        u, live = my_rows(count, R)
        base = load_rows(HALF_BASE, u, live, D, W)
        diff = load_rows(HALF_DIFF, u, live, D, W)
        h = load_rows(H, u, live & (of_input != 0), D, W)
        score = tl.load(ALPHA + u, live, 0.0)
    else:
        u, live, plain, scaled = row_sums(X, SRC_RSQRT, A, INDICES, PLAN, PARTIAL, count, BOTH_NORMS, D, W, R)
        s = tl.load(DST_RSQRT + u)[:, None]
        h = load_rows(H, u, live, D, W)
        base = scaled * s
        diff = plain * (s * s) - base
        score = tl.sum(diff * (1 + h), 1)
        if RESIDUAL:
            base += h
    if STAGE == _TO_SUMS:
        store_rows(HALF_BASE, u, live, base, D, W)
        store_rows(HALF_DIFF, u, live, diff, D, W)
        tl.store(ALPHA + u, score, live)
    else:
        alpha = tl.sigmoid(score / dim + bias)
        out = base + alpha[:, None] * diff
        if TOTAL is not None:
            before = load_rows(TOTAL, u, live & (of_total != 0), D, W)
            store_rows(TOTAL, u, live, before * of_total + h * of_input + out * of_output, D, W)
        if DIFF is not None:
            store_rows(DIFF, u, live, diff, D, W)
        if WIRE is not None:
            store_rows(WIRE, u, live, out, D, W)
        store_rows(OUT, u, live, out, D, W)
        tl.debug_barrier()  # other threads may still have the score to read
        tl.store(ALPHA + u, alpha, live)


@triton.jit
def _held_backward(
    GRAD: tl.tensor, DST_RSQRT: tl.tensor, ALPHA: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    SRC_RSQRT: tl.tensor, OWN: tl.tensor, OF_MEAN: tl.tensor, OUT: tl.tensor, WIRE: tl.tensor, owned: tl.tensor,
    count: tl.tensor, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    v, live, left, sym = row_sums(GRAD, DST_RSQRT, ALPHA, INDICES, PLAN, PARTIAL, count, ATTENDED, D, W, R)
    out = left + sym * tl.load(SRC_RSQRT + v)[:, None]
    if OWN is not None:
        out += load_rows(OWN, v, live & (v < owned), D, W)
    if OF_MEAN is not None:
        out += load_rows(OF_MEAN, v, live & (v < owned), D, W)
    store_rows(OUT, v, live, out, D, W)
    if WIRE is not None:
        store_rows(WIRE, v, live, out, D, W)


@triton.jit
def _emit(
    GRAD: tl.tensor, DST_RSQRT: tl.tensor, H: tl.tensor, DIFF: tl.tensor, ALPHA: tl.tensor, OF_MEAN: tl.tensor,
    OWN: tl.tensor, MESSAGES: tl.tensor, SUMS: tl.tensor, dim: tl.tensor, count: tl.tensor,
    RESIDUAL: tl.constexpr, STAGE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live = my_rows(count, R)
    grad = load_rows(GRAD, u, live, D, W)
    diff = load_rows(DIFF, u, live, D, W)
    product = tl.load(SUMS + u, live, 0.0) if STAGE == _FROM_SUMS else tl.sum(grad * diff, 1)
    if STAGE == _TO_SUMS:
        tl.store(SUMS + u, product, live)
    else:
        s = tl.load(DST_RSQRT + u, live, 0.0)[:, None]
        alpha = tl.load(ALPHA + u, live, 0.0)[:, None]
        c = product[:, None] * alpha * (1 - alpha) / dim
        left = alpha * grad + c * (1 + load_rows(H, u, live, D, W))
        store_rows(MESSAGES, 2 * u, live, left * (s * s), D, W)
        store_rows(MESSAGES, 2 * u + 1, live, (grad - left) * s, D, W)
        own = c * diff
        if RESIDUAL:
            own += grad
        if OF_MEAN is not None:
            own += load_rows(OF_MEAN, u, live, D, W)
        store_rows(OWN, u, live, own, D, W)


@triton.jit
def _collect(
    MESSAGES: tl.tensor, SRC_RSQRT: tl.tensor, A: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    START: tl.tensor, OUT: tl.tensor, started: tl.tensor, count: tl.tensor,
    D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    v, live, left, sym = row_sums(MESSAGES, SRC_RSQRT, A, INDICES, PLAN, PARTIAL, count, BOTH_HALVES, D, W, R)
    out = left + sym * tl.load(SRC_RSQRT + v)[:, None] + load_rows(START, v, live & (v < started), D, W)
    store_rows(OUT, v, live, out, D, W)


@triton.jit
def _weighted_sum(
    X: tl.tensor, WEIGHTS: tl.tensor, A: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    START: tl.tensor, OUT: tl.tensor, count: tl.tensor, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live, out, _ = row_sums(X, WEIGHTS, A, INDICES, PLAN, PARTIAL, count, EDGE_WEIGHTED, D, W, R)
    if START is not None:
        out += load_rows(START, u, live, D, W)
    store_rows(OUT, u, live, out, D, W)


def hybrid_forward(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, to: LayerOutputs, shares: Shares, residual: bool, bias: float,
    dim: int, stage: Pass, halfway: Halfway,
) -> None:  # fmt: skip
    gathers = stage != Pass.FROM_SUMS
    sums = prepare(relation.incoming, x, relation.src_rsqrt, BOTH_NORMS) if gathers else (x, *[None] * 5)
    tables = relation.dst_rsqrt, h, to.rows, to.alpha, to.diff, to.wire, to.total, *halfway
    numbers = map(float, (*shares, bias, dim))
    launch(_forward, len(h), h.shape[1], *sums, *tables, *numbers, RESIDUAL=residual, STAGE=int(stage))


def held_backward(
    relation: Relation, alpha: torch.Tensor, grad: torch.Tensor, own: torch.Tensor | None,
    of_mean: torch.Tensor | None, out: torch.Tensor, wire: torch.Tensor | None,
) -> None:  # fmt: skip
    owned = max((len(term) for term in (own, of_mean) if term is not None), default=0)
    sums = prepare(relation.outgoing, grad, relation.dst_rsqrt, ATTENDED, alpha)
    launch(_held_backward, len(out), out.shape[1], *sums, relation.src_rsqrt, own, of_mean, out, wire, owned)


def emit(
    relation: Relation, grad: torch.Tensor, h: torch.Tensor, diff: torch.Tensor, alpha: torch.Tensor,
    of_mean: torch.Tensor | None, residual: bool, dim: int, own: torch.Tensor, stage: Pass, sums: torch.Tensor | None,
) -> torch.Tensor:  # fmt: skip
    messages = diff.new_empty(2 * len(h), h.shape[1])
    tables = grad, relation.dst_rsqrt, h, diff, alpha, of_mean, own, messages, sums
    launch(_emit, len(h), h.shape[1], *tables, float(dim), RESIDUAL=residual, STAGE=int(stage))
    return messages


def collect(relation: Relation, messages: torch.Tensor, start: torch.Tensor | None, out: torch.Tensor) -> None:
    sums = prepare(relation.outgoing, messages, relation.src_rsqrt, BOTH_HALVES)
    started = 0 if start is None else len(start)
    launch(_collect, len(out), out.shape[1], *sums, start if started else out, out, started)


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = x.new_empty((len(rows), x.shape[1]), dtype=torch.float32)
    launch(_weighted_sum, len(rows), x.shape[1], *prepare(rows, x, weights, EDGE_WEIGHTED), start, out)
    return out
