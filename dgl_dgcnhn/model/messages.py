"""Our message and reduce functions, and how `update_all` lowers them.

DGL runs plain Python functions degree by degree, hundreds of times slower than an SpMM. But it looks a built-in pair up
as `dgl.ops.<message name>_<reduce name>`, so a pair of our own with an operator registered under that name runs fused.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from dgl_dgcnhn.graph.dgl_import import dgl, fn
from dgl_dgcnhn.kernels import fused, stock

# An edge carries its source's "h" with both ends' degrees; the destination's "h" steers the attention.
hybrid_message = fn.message.BinaryMessageFunction("hybrid", fn.TargetCode.SRC, fn.TargetCode.DST, "h", "h", "m")
copy_message = fn.copy_u("h", "m")


@cache
def _lower(message: Any, operator: Callable[..., torch.Tensor], *options: Any) -> Any:
    """A reduce function that, paired with `message`, runs `operator`. DGL passes on no options, so the name does."""
    name = f"{operator.__name__}{options}"
    setattr(dgl.ops, f"{message.name}_{name}", lambda view, *features: operator(view.relation, *features, *options))
    return fn.reducer.SimpleReduceFunction(name, "m", "next")


def hybrid_reduce(residual: bool, left_bias: float, wire: torch.dtype) -> Any:
    return _lower(hybrid_message, fused.hybrid_attention, residual, left_bias, wire)


def weighing_reduce(residual: bool, left_bias: float, wire: torch.dtype) -> Any:
    return _lower(hybrid_message, fused.hybrid_with_weight, residual, left_bias, wire)


def average_reduce(norms: tuple[str, ...], residual: bool, wire: torch.dtype) -> Any:
    return _lower(hybrid_message, fused.average, norms, residual, wire)


def stock_reduce(device: torch.device) -> Any:
    return fn.sum("m", "next") if device.type == "cpu" else _lower(copy_message, stock.csr_sum)
