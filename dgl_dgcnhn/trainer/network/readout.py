"""The final embedding from the layers' outputs, without a fresh table for each of them."""

from typing import Any

import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType


class _Scale(torch.autograd.Function):
    """In place, and with the gradient in a reused buffer: a fresh table costs more in page faults than to fill."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, factor: float) -> torch.Tensor:
        ctx.factor = factor
        ctx.mark_dirty(x)
        return x.mul_(factor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.mul(grad, ctx.factor, out=buffers.empty(grad)), None


def accumulate(total: ByNodeType, h: ByNodeType) -> None:
    """`total += h`, where an empty `total` is zero."""
    for ntype, rows in h.items():
        total[ntype] = total[ntype].add_(rows) if ntype in total else buffers.empty(rows).copy_(rows)


def mean_of_layers(total: ByNodeType, layers: int) -> ByNodeType:
    """`total` is the sum of layers 0..L, and is used up."""
    return {ntype: _Scale.apply(rows, 1 / (layers + 1)) for ntype, rows in total.items()}


class Readout:
    """The mean of layer 0 and those added to it; without the holistic connection, the last of them."""

    def __init__(self, layer_zero: ByNodeType, holistic: bool) -> None:
        self._first = self._last = layer_zero
        self._holistic = holistic
        self._layers = 0
        self._total: ByNodeType = {}

    def add(self, h: ByNodeType) -> None:
        self._last = h
        self._layers = self._layers + 1
        if self._holistic:
            accumulate(self._total, h)

    def embeddings(self) -> ByNodeType:
        """Once, after the last layer."""
        if not self._total:
            return self._last
        accumulate(self._total, self._first)
        return mean_of_layers(self._total, self._layers)
