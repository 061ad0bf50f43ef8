"""The fused twins of the message and reduce functions in `paper.py`, and how `update_all` runs them.

DGL looks a built-in pair up as `dgl.ops.<message name>_<reduce name>`. So a pair of our own, with an operator
registered under that name, runs as one SpMM.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from dgl_dgcnhn.common.dgl_import import dgl, fn
from dgl_dgcnhn.trainer.graph.shard import EdgeType, Shard
from dgl_dgcnhn.trainer.kernels import fused, stock
from dgl_dgcnhn.trainer.kernels.interface import LayerOutputs, Shares

# An edge carries its source's "h" with both ends' degrees; the destination's "h" steers the attention.
fused_message = fn.message.BinaryMessageFunction("hybrid", fn.TargetCode.SRC, fn.TargetCode.DST, "h", "h", "m")
copy_message = fn.copy_u("h", "m")
weighted_message = fn.u_mul_e("h", "weight", "m")


def update(
    shard: Shard, etype: EdgeType, message: Any, reduce: Any, src: torch.Tensor, dst: torch.Tensor,
    to: LayerOutputs | None = None,
) -> torch.Tensor:  # fmt: skip
    """One `update_all`. `to` is for `reduce_into`, which finds those tables among the destinations' data."""
    with shard.local_scope():
        # Not `dstdata`, which writes to the source side when both sides share type names.
        sources = shard.srcnodes[etype[0]].data
        destinations = shard.dstnodes[etype[2]].data
        sources["h"] = src
        destinations["h"] = dst
        destinations.update({name: table for name, table in (vars(to) if to else {}).items() if table is not None})
        shard.update_all(message, reduce, etype=etype)
        return destinations["next"]


@cache
def _lower(message: Any, operator: Callable[..., torch.Tensor], *options: Any) -> Any:
    """A reduce function that, paired with `message`, runs `operator`. DGL passes on no options, so the name does."""

    def lowered(view: Shard, *features: Any) -> torch.Tensor:
        if operator is fused.hybrid_into:
            data = view.dstdata
            features += (LayerOutputs(**{name: data[name] for name in data if name != "h"}),)
        return operator(view.relation, *features, *options)

    name = f"{operator.__name__}{options}"
    setattr(dgl.ops, f"{message.name}_{name}", lowered)
    return fn.reducer.SimpleReduceFunction(name, "m", "next")


def fused_reduce(residual: bool, left_bias: float, wire: torch.dtype, exact: bool) -> Any:
    return _lower(fused_message, fused.hybrid_attention, residual, left_bias, wire, exact)


def reduce_into(shares: Shares, residual: bool, left_bias: float, dim: int) -> Any:
    """`fused_reduce` without autograd, into tables that the caller provides."""
    return _lower(fused_message, fused.hybrid_into, shares, residual, left_bias, dim)


def average_reduce(norms: tuple[str, ...], residual: bool, wire: torch.dtype) -> Any:
    return _lower(fused_message, fused.average, norms, residual, wire)


def weighted_sums(
    shard: Shard, etype: EdgeType, src: torch.Tensor, dst: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """One `update_all` with DGL's `u_mul_e`. The weights are in the order of the shard's edges."""
    with shard.local_scope():
        shard.edges[etype].data["weight"] = weights[:, None]
        return update(shard, etype, weighted_message, _lower(weighted_message, stock.weighted_sum), src, dst)


def stock_reduce(device: torch.device) -> Any:
    return fn.sum("m", "next") if device.type == "cpu" else _lower(copy_message, stock.csr_sum)
