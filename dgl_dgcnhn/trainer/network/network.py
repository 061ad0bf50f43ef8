"""The layers stacked: residual within each, holistic over all."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.common.hashing import Stream, keyed_uniform, stream_key
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard, Sources
from dgl_dgcnhn.trainer.kernels.interface import WIRE
from dgl_dgcnhn.trainer.network.layer import Layer
from dgl_dgcnhn.trainer.network.stack import is_stacked, stack
from dgl_dgcnhn.trainer.settings import TrainerConfig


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


class Network(nn.Module):
    def __init__(self, config: TrainerConfig) -> None:
        super().__init__()
        model = config.model
        runtime = config.runtime
        self.layers = nn.ModuleList(Layer(config) for _ in range(model.layers))
        self.holistic = model.holistic
        self.wire = WIRE[runtime.precision]
        self.config = config
        self.stacked = is_stacked(config)
        key = stream_key(config.train.seed, Stream.DENSE_WEIGHTS)
        for number, weight in enumerate(self.parameters()):
            bound = math.sqrt(6 / sum(weight.shape))
            values = keyed_uniform(key ^ number, np.arange(len(weight)), range(model.dim), bound)
            weight.data.copy_(torch.from_numpy(values))

    def forward(self, shard: Shard, h: ByNodeType) -> ByNodeType:
        """From layer 0, the mean of layers 0..L for the nodes that this rank owns: [owned, dim] per node type."""
        if self.stacked:
            return stack(shard, h, self.config)
        readout = Readout(h, self.holistic)
        sources = Sources(shard, h, self.wire, len(self.layers))
        for layer in self.layers:
            h = layer(shard, (sources, h))
            readout.add(h)
        return readout.embeddings()

    def trace(self, shard: Shard, h: ByNodeType) -> Iterator[tuple[ByNodeType, ByNodeType]]:
        """Each layer's output in turn, with its weights for the normalizations."""
        for layer in self.layers:
            h, weights = cast(Layer, layer).output_and_weights(shard, h)
            yield h, weights


def recompute_span(layers: int) -> int:
    """Layers between kept activations. One table a span and two a layer within it are least at about this length."""
    return max(1, round(math.sqrt(layers / 2)))


class RecomputingNetwork(Network):
    def _span(self, shard: Shard, layers: list[nn.Module], *rows: torch.Tensor) -> tuple[ByNodeType, ByNodeType]:
        """The last of these layers' outputs, and the sum of them all."""
        h = dict(zip(("user", "item"), rows, strict=True))
        total: ByNodeType = {}
        sources = Sources(shard, h, self.wire, len(layers))
        for layer in layers:
            h = layer(shard, (sources, h))
            if self.holistic:
                accumulate(total, h)
        return h, total

    def forward(self, shard: Shard, h: ByNodeType) -> ByNodeType:
        layers = list(self.layers)
        span = recompute_span(len(self.layers))
        total = h
        if self.stacked or not layers or not torch.is_grad_enabled():
            return super().forward(shard, h)
        for start in range(0, len(layers), span):
            arguments = shard, layers[start : start + span], h["user"], h["item"]
            # Nothing here is random, and reading the generator's state is not allowed while a CUDA graph records.
            h, part = checkpoint(self._span, *arguments, use_reentrant=False, preserve_rng_state=False)
            total = {ntype: x.add_(total[ntype]) for ntype, x in part.items()}
        return mean_of_layers(total, len(layers)) if self.holistic else h
