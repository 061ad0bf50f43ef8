"""The fused SpMMs on a GPU. Messages may be bfloat16; every sum is float32."""

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.graph.relation import Adjacency, Relation
from dgl_dgcnhn.kernels.cuda.gather import BOTH_HALVES, BOTH_NORMS, EDGE_WEIGHTED, prepare, row_sums
from dgl_dgcnhn.kernels.cuda.tiles import launch, load_rows, my_rows, store_rows


@triton.jit
def _forward(
    X: tl.tensor, SRC_RSQRT: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor, DST_RSQRT: tl.tensor,
    H: tl.tensor, OUT: tl.tensor, DIFF: tl.tensor, ALPHA: tl.tensor, bias: tl.tensor, count: tl.tensor,
    RESIDUAL: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live, plain, scaled = row_sums(X, SRC_RSQRT, INDICES, PLAN, PARTIAL, count, BOTH_NORMS, D, W, R)
    s, h = tl.load(DST_RSQRT + u)[:, None], load_rows(H, u, live, D, W)
    sym = scaled * s
    diff = plain * (s * s) - sym
    alpha = tl.sigmoid(tl.sum(diff * (1 + h), 1) / D + bias)
    out = sym + alpha[:, None] * diff
    if RESIDUAL:
        out += h
    store_rows(OUT, u, live, out, D, W)
    store_rows(DIFF, u, live, diff, D, W)
    tl.store(ALPHA + u, alpha, live)


@triton.jit
def _emit(
    GRAD: tl.tensor, DST_RSQRT: tl.tensor, H: tl.tensor, DIFF: tl.tensor, ALPHA: tl.tensor, GRAD_DST: tl.tensor,
    MESSAGES: tl.tensor, count: tl.tensor, RESIDUAL: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live = my_rows(count, R)
    s, alpha = tl.load(DST_RSQRT + u, live, 0.0)[:, None], tl.load(ALPHA + u, live, 0.0)[:, None]
    grad, diff = load_rows(GRAD, u, live, D, W), load_rows(DIFF, u, live, D, W)
    c = tl.sum(grad * diff, 1)[:, None] * alpha * (1 - alpha) / D
    left = alpha * grad + c * (1 + load_rows(H, u, live, D, W))
    store_rows(MESSAGES, 2 * u, live, left * (s * s), D, W)
    store_rows(MESSAGES, 2 * u + 1, live, (grad - left) * s, D, W)
    own = c * diff
    if RESIDUAL:
        own += grad
    store_rows(GRAD_DST, u, live, own, D, W)


@triton.jit
def _collect(
    MESSAGES: tl.tensor, SRC_RSQRT: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor, OUT: tl.tensor,
    count: tl.tensor, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    v, live, left, sym = row_sums(MESSAGES, SRC_RSQRT, INDICES, PLAN, PARTIAL, count, BOTH_HALVES, D, W, R)
    store_rows(OUT, v, live, left + sym * tl.load(SRC_RSQRT + v)[:, None], D, W)


@triton.jit
def _weighted_sum(
    X: tl.tensor, WEIGHTS: tl.tensor, INDICES: tl.tensor, PLAN: tl.tensor, PARTIAL: tl.tensor, START: tl.tensor,
    OUT: tl.tensor, count: tl.tensor, ADD: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    u, live, out, _ = row_sums(X, WEIGHTS, INDICES, PLAN, PARTIAL, count, EDGE_WEIGHTED, D, W, R)
    if ADD:
        out += load_rows(START, u, live, D, W)
    store_rows(OUT, u, live, out, D, W)


def hybrid_forward(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, residual: bool, bias: float, dim: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    out, diff, alpha = torch.empty_like(h), torch.empty_like(h, dtype=x.dtype), h.new_empty(len(h))
    sums = prepare(relation.incoming, x, relation.src_rsqrt, BOTH_NORMS)
    launch(_forward, len(h), dim, *sums, relation.dst_rsqrt, h, out, diff, alpha, float(bias), RESIDUAL=residual)
    return out, diff, alpha


def hybrid_backward(
    relation: Relation, grad: torch.Tensor, h: torch.Tensor, diff: torch.Tensor, alpha: torch.Tensor,
    residual: bool, dim: int,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    rows = relation.outgoing
    grad_src, grad_dst, messages = h.new_empty(len(rows), dim), torch.empty_like(h), diff.new_empty(2 * len(h), dim)
    launch(_emit, len(h), dim, grad, relation.dst_rsqrt, h, diff, alpha, grad_dst, messages, RESIDUAL=residual)
    launch(_collect, len(rows), dim, *prepare(rows, messages, relation.src_rsqrt, BOTH_HALVES), grad_src)
    return grad_src, grad_dst


def weighted_sum(rows: Adjacency, weights: torch.Tensor, x: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    out = x.new_empty((len(rows), x.shape[1]), dtype=torch.float32)
    sums = prepare(rows, x, weights, EDGE_WEIGHTED)
    launch(_weighted_sum, len(rows), x.shape[1], *sums, out if start is None else start, out, ADD=start is not None)
    return out
