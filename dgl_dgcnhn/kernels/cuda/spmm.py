"""The fused SpMMs on a GPU. Messages may be bfloat16; every sum is float32."""

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.graph.relation import Adjacency, Relation
from dgl_dgcnhn.kernels.cuda.gather import BOTH_NORMS, EDGE_WEIGHTED, EXACT_GRADIENT, HELD_GRADIENT, prepare, row_sums
from dgl_dgcnhn.kernels.cuda.tiles import launch, load_rows, my_rows, store_rows
from dgl_dgcnhn.kernels.interface import LayerOutputs, OwnTerms, Shares


@triton.jit
def _forward(
    X: tl.tensor, Y: tl.tensor, SRC_RSQRT: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    DST_RSQRT: tl.tensor, H: tl.tensor, OUT: tl.tensor, ALPHA: tl.tensor, DIFF: tl.tensor, WIRE: tl.tensor,
    TOTAL: tl.tensor, of_total: tl.tensor, of_input: tl.tensor, of_output: tl.tensor, bias: tl.tensor,
    count: tl.tensor, RESIDUAL: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live, plain, scaled = row_sums(X, Y, SRC_RSQRT, INDICES, PLAN, PARTIAL, count, BOTH_NORMS, D, W, R)
    s, h = tl.load(DST_RSQRT + u)[:, None], load_rows(H, u, live, D, W)
    sym = scaled * s
    diff = plain * (s * s) - sym
    alpha = tl.sigmoid(tl.sum(diff * (1 + h), 1) / D + bias)
    out = sym + alpha[:, None] * diff
    if RESIDUAL:
        out += h
    if TOTAL is not None:
        before = load_rows(TOTAL, u, live & (of_total != 0), D, W)
        store_rows(TOTAL, u, live, before * of_total + h * of_input + out * of_output, D, W)
    if DIFF is not None:
        store_rows(DIFF, u, live, diff, D, W)
    if WIRE is not None:
        store_rows(WIRE, u, live, out, D, W)
    store_rows(OUT, u, live, out, D, W)
    tl.store(ALPHA + u, alpha, live)


@triton.jit
def _factors(
    ALPHA: tl.tensor, DST_RSQRT: tl.tensor, GRAD: tl.tensor, DIFF: tl.tensor, OUT: tl.tensor, count: tl.tensor,
    D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live = my_rows(count, R)
    s, alpha = tl.load(DST_RSQRT + u, live, 0.0), tl.load(ALPHA + u, live, 0.0)
    out = OUT + 2 * u
    if DIFF is not None:
        out += 2 * u
        product = tl.sum(load_rows(GRAD, u, live, D, W) * load_rows(DIFF, u, live, D, W), 1)
        tl.store(out + 2, s, live)
        tl.store(out + 3, product * alpha * (1 - alpha) / D, live)
    tl.store(out, alpha * s * s, live)
    tl.store(out + 1, (1 - alpha) * s, live)


@triton.jit
def _backward(
    GRAD: tl.tensor, H: tl.tensor, FACTORS: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    SRC_RSQRT: tl.tensor, OWN_GRAD: tl.tensor, OF_MEAN: tl.tensor, OWN_DIFF: tl.tensor, OWN_FACTORS: tl.tensor,
    OUT: tl.tensor, WIRE: tl.tensor, scale: tl.tensor, owned: tl.tensor, count: tl.tensor,
    MODE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    v, live, left, sym = row_sums(GRAD, H, FACTORS, INDICES, PLAN, PARTIAL, count, MODE, D, W, R)
    out, own = left + sym * tl.load(SRC_RSQRT + v)[:, None], live & (v < owned)
    if OWN_GRAD is not None:
        out += load_rows(OWN_GRAD, v, own, D, W)
    if OF_MEAN is not None:
        out += load_rows(OF_MEAN, v, own, D, W)
    if OWN_DIFF is not None:
        out += load_rows(OWN_DIFF, v, own, D, W) * tl.load(OWN_FACTORS + 4 * v + 3, own, 0.0)[:, None]
    store_rows(OUT, v, live, out * scale, D, W)
    if WIRE is not None:
        store_rows(WIRE, v, live, out * scale, D, W)


@triton.jit
def _weighted_sum(
    X: tl.tensor, Y: tl.tensor, WEIGHTS: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor,
    START: tl.tensor, OUT: tl.tensor, count: tl.tensor, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live, out, _ = row_sums(X, Y, WEIGHTS, INDICES, PLAN, PARTIAL, count, EDGE_WEIGHTED, D, W, R)
    if START is not None:
        out += load_rows(START, u, live, D, W)
    store_rows(OUT, u, live, out, D, W)


def hybrid_forward(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, to: LayerOutputs, shares: Shares, residual: bool, bias: float,
    dim: int,
) -> None:  # fmt: skip
    sums = prepare(relation.incoming, x, None, relation.src_rsqrt, BOTH_NORMS)
    outputs, numbers = (to.rows, to.alpha, to.diff, to.wire, to.total), map(float, (*shares, bias))
    launch(_forward, len(h), dim, *sums, relation.dst_rsqrt, h, *outputs, *numbers, RESIDUAL=residual)


def backward_factors(
    relation: Relation, alpha: torch.Tensor, grad: torch.Tensor, diff: torch.Tensor | None, dim: int
) -> torch.Tensor:
    out = alpha.new_empty((len(alpha), 2 if diff is None else 4))
    launch(_factors, len(alpha), dim, alpha, relation.dst_rsqrt, grad, diff, out)
    return out


def hybrid_backward(
    relation: Relation, factors: torch.Tensor, grad: torch.Tensor, h: torch.Tensor | None, own: OwnTerms, scale: float,
    out: torch.Tensor, wire: torch.Tensor | None,
) -> None:  # fmt: skip
    mode, terms = HELD_GRADIENT if h is None else EXACT_GRADIENT, (own.grad, own.of_mean, own.diff, own.factors)
    owned = max((len(term) for term in terms if term is not None), default=0)
    arguments = *prepare(relation.outgoing, grad, h, factors, mode), relation.src_rsqrt, *terms, out, wire
    launch(_backward, len(out), out.shape[1], *arguments, float(scale), owned, MODE=mode)


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = x.new_empty((len(rows), x.shape[1]), dtype=torch.float32)
    launch(_weighted_sum, len(rows), x.shape[1], *prepare(rows, x, None, weights, EDGE_WEIGHTED), start, out)
    return out
