"""The fused operators with their hand-written backward passes, over the kernels of a tensor's device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.config import Norm
from dgl_dgcnhn.graph.relation import Relation
from dgl_dgcnhn.kernels.interface import kernels_for
from dgl_dgcnhn.kernels.norms import POWERS


def _padded(x: torch.Tensor) -> torch.Tensor:
    """Zero columns change no sum, and let the kernels work in whole vectors."""
    if x.dtype != torch.float32:
        raise TypeError(f"The fused kernels take float32, not {x.dtype}. Convert it, or use kernel='stock'.")
    missing = -x.shape[1] % kernels_for(x.device).COLUMN_MULTIPLE
    return (F.pad(x, (0, missing)) if missing else x).contiguous()


def _trimmed(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x if x.shape[1] == dim else x[:, :dim].contiguous()


class _Hybrid(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h_src: torch.Tensor, h_dst: torch.Tensor, relation: Relation, residual: bool, bias: float,
        wire: torch.dtype, dim: int,
    ) -> torch.Tensor:  # fmt: skip
        x = buffers.cast(h_src, wire)
        out, diff, alpha = kernels_for(x.device).hybrid_forward(relation, x, h_dst, residual, bias, dim)
        ctx.save_for_backward(h_dst, diff, alpha)
        ctx.state = relation, residual, dim
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        relation, residual, dim = ctx.state
        h, diff, alpha = ctx.saved_tensors
        grads = kernels_for(grad.device).hybrid_backward(relation, grad.contiguous(), h, diff, alpha, residual, dim)
        return *grads, None, None, None, None, None


def hybrid_attention(
    relation: Relation, h_src: torch.Tensor, h_dst: torch.Tensor, residual: bool, bias: float, wire: torch.dtype
) -> torch.Tensor:
    """The paper's layer: left and symmetric normalization from one read of each neighbour, mixed by attention."""
    dim = h_dst.shape[1]
    return _trimmed(_Hybrid.apply(_padded(h_src), _padded(h_dst), relation, residual, bias, wire, dim), dim)


def hybrid_with_weight(
    relation: Relation, h_src: torch.Tensor, h_dst: torch.Tensor, residual: bool, bias: float, wire: torch.dtype
) -> torch.Tensor:
    """`hybrid_attention` without a gradient, and with the weight of left as one more column."""
    dim, x = h_dst.shape[1], buffers.cast(_padded(h_src), wire)
    out, _, alpha = kernels_for(x.device).hybrid_forward(relation, x, _padded(h_dst), residual, bias, dim)
    return torch.cat([out[:, :dim], alpha[:, None]], 1)


def _edge_weights(relation: Relation, norms: tuple[Norm, ...], backward: bool) -> torch.Tensor:
    rows = relation.outgoing if backward else relation.incoming

    def build() -> torch.Tensor:
        ends = (rows.row_of_each_edge(), rows.indices)
        src, dst = ends if backward else ends[::-1]
        src, dst = relation.src_rsqrt[src], relation.dst_rsqrt[dst]
        return torch.stack([src ** POWERS[norm][0] * dst ** POWERS[norm][1] for norm in norms]).mean(0)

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
        weights, messages = _edge_weights(relation, norms, backward=True), buffers.cast(grad.contiguous(), wire)
        grad_src = kernels_for(grad.device).weighted_sum(relation.outgoing, weights, messages, None)
        return grad_src, grad if residual else None, None, None, None


def average(
    relation: Relation, h_src: torch.Tensor, h_dst: torch.Tensor, norms: tuple[Norm, ...], residual: bool,
    wire: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    """The mean of the normalizations' aggregates, as one weighted SpMM."""
    out = _Average.apply(_padded(h_src), _padded(h_dst) if residual else None, relation, norms, wire)
    return _trimmed(out, h_src.shape[1])


class _PairScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return kernels_for(tensors[0].device).pair_scores(*tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        user_rows, item_rows, users, items = ctx.saved_tensors
        grads = kernels_for(grad.device).pair_gradients(user_rows, item_rows, users, items, grad.contiguous())
        return *grads, None, None


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    """`out[b, n] = user_rows[users[b]] . item_rows[items[b, n]]`, for int32 indices."""
    return _PairScores.apply(_padded(user_rows), _padded(item_rows), users, items.contiguous())
