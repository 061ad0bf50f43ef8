"""The fused operators with their hand-written backward passes, over the kernels of a tensor's device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.relation import Relation
from dgl_dgcnhn.trainer.kernels.choice import kernels_for
from dgl_dgcnhn.trainer.kernels.interface import POWERS, BatchKernels, Halfway, LayerOutputs, Pass, Shares
from dgl_dgcnhn.trainer.settings import Norm

# From what is added to the destinations' own share of the gradient, and the table for that: the messages.
Emit = Callable[[torch.Tensor | None, torch.Tensor], torch.Tensor]

_EDGES_AT_A_TIME = 2**20


def padded(x: torch.Tensor, kernels: BatchKernels | None = None) -> torch.Tensor:
    """Zero columns change no sum, and let the kernels work in whole vectors."""
    if x.dtype != torch.float32:
        raise TypeError(f"The fused kernels take float32, not {x.dtype}. Convert it, or use kernel='stock'.")
    missing = (kernels or kernels_for(x.device)).padded_width(x.shape[1]) - x.shape[1]
    return (F.pad(x, (0, missing)) if missing else x).contiguous()


def trimmed(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x if x.shape[1] == dim else x[:, :dim].contiguous()


def hybrid_into(
    relation: Relation, x: torch.Tensor, h: torch.Tensor, to: LayerOutputs, shares: Shares, residual: bool, bias: float,
    dim: int,
) -> torch.Tensor:  # fmt: skip
    """The paper's layer, without autograd: both normalizations from one read of each neighbour, mixed by attention."""
    forward = partial(kernels_for(x.device).hybrid_forward, relation, x, h)
    columns = relation.columns
    if columns is None:
        forward(to, shares, residual, bias, dim, Pass.WHOLE, Halfway())
        return to.rows
    # The second half reads `h` only for the mean, so otherwise the first may overwrite it.
    base = buffers.empty(h) if to.total is not None and to.rows.data_ptr() == h.data_ptr() else to.rows
    if to.diff is not None and to.diff.dtype == h.dtype:
        halfway = Halfway(base, to.diff)
        to = replace(to, diff=None)
    else:
        halfway = Halfway(base, buffers.empty(h))
    forward(to, shares, residual, bias, columns.dim, Pass.TO_SUMS, halfway)
    columns.after_sum(to.alpha, partial(forward, to, shares, residual, bias, columns.dim, Pass.FROM_SUMS, halfway))
    return to.rows


def start_emit(
    relation: Relation, grad: torch.Tensor, h: torch.Tensor, diff: torch.Tensor, alpha: torch.Tensor, residual: bool,
    dim: int,
) -> Emit:  # fmt: skip
    """Returns `Kernels.emit` over all ranks' columns. Their sums travel until it is called."""
    run = partial(kernels_for(grad.device).emit, relation, grad, h, diff, alpha)
    if (columns := relation.columns) is None:
        return lambda added, own: run(added, residual, dim, own, Pass.WHOLE, None)
    run(None, residual, columns.dim, grad, Pass.TO_SUMS, sums := buffers.empty(alpha))
    arrival = columns.world.start_sum(sums)
    return lambda added, own: run(added, residual, columns.dim, own, Pass.FROM_SUMS, arrival())


class _Hybrid(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h_src: torch.Tensor, h: torch.Tensor, relation: Relation, residual: bool, bias: float,
        wire: torch.dtype, exact: bool, dim: int,
    ) -> torch.Tensor:  # fmt: skip
        to = LayerOutputs(buffers.empty(h), buffers.empty(h, len(h)), buffers.empty(h, dtype=wire) if exact else None)
        ctx.save_for_backward(h if exact else None, to.diff, to.alpha)
        ctx.state = relation, residual, wire, dim
        return hybrid_into(relation, buffers.cast(h_src, wire), h, to, (0, 0, 0), residual, bias, dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (relation, residual, wire, dim) = ctx.state
        (h, diff, alpha) = ctx.saved_tensors
        kernels = kernels_for(grad.device)
        grad = grad.contiguous()
        grad_src = buffers.empty(grad, len(relation.outgoing), grad.shape[1])
        if diff is None:
            grad_dst = grad if residual else None
            kernels.held_backward(relation, alpha, buffers.cast(grad, wire), None, None, grad_src, None)
        else:
            messages = start_emit(relation, grad, h, diff, alpha, residual, dim)(None, grad_dst := buffers.empty(h))
            kernels.collect(relation, messages, None, grad_src)
        return grad_src, grad_dst, None, None, None, None, None, None


def hybrid_attention(
    relation: Relation, h_src: torch.Tensor, h_dst: torch.Tensor, residual: bool, bias: float, wire: torch.dtype,
    exact: bool,
) -> torch.Tensor:  # fmt: skip
    """`hybrid_into` as one differentiable operator. Unless it is `exact`, backward holds the attention constant."""
    dim = h_dst.shape[1]
    return trimmed(_Hybrid.apply(padded(h_src), padded(h_dst), relation, residual, bias, wire, exact, dim), dim)


def _edge_weights(relation: Relation, norms: tuple[Norm, ...], backward: bool) -> torch.Tensor:
    rows = relation.outgoing if backward else relation.incoming

    def build() -> torch.Tensor:
        weights = relation.src_rsqrt.new_empty(len(rows.indices))
        # In blocks, since all at once would take eight times the weights' own memory.
        for start in range(0, len(weights), _EDGES_AT_A_TIME):
            edges = torch.arange(start, min(start + _EDGES_AT_A_TIME, len(weights)), device=weights.device)
            ends = (torch.searchsorted(rows.indptr, edges, right=True) - 1, rows.indices[edges])
            src, dst = ends if backward else ends[::-1]
            src = relation.src_rsqrt[src]
            dst = relation.dst_rsqrt[dst]
            weights[edges] = torch.stack([src ** POWERS[norm][0] * dst ** POWERS[norm][1] for norm in norms]).mean(0)
        return weights

    return rows.derived(("weights", norms, backward), build)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h_src: torch.Tensor, h_dst: torch.Tensor | None, relation: Relation, norms: tuple[Norm, ...],
        wire: torch.dtype,
    ) -> torch.Tensor:  # fmt: skip
        ctx.state = relation, norms, wire, h_dst is not None
        weights = _edge_weights(relation, norms, backward=False)
        return kernels_for(h_src.device).weighted_sum(relation.incoming, weights, buffers.cast(h_src, wire), h_dst)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        relation, norms, wire, residual = ctx.state
        weights = _edge_weights(relation, norms, backward=True)
        messages = buffers.cast(grad.contiguous(), wire)
        grad_src = kernels_for(grad.device).weighted_sum(relation.outgoing, weights, messages, None)
        return grad_src, grad if residual else None, None, None, None


def average(
    relation: Relation, h_src: torch.Tensor, h_dst: torch.Tensor, norms: tuple[Norm, ...], residual: bool,
    wire: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    """The mean of the normalizations' aggregates, as one weighted SpMM."""
    out = _Average.apply(padded(h_src), padded(h_dst) if residual else None, relation, norms, wire)
    return trimmed(out, h_src.shape[1])
