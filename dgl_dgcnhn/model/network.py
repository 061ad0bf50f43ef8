"""The layers stacked: residual within each, holistic over all."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dgl_dgcnhn import buffers
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.graph.shard import Embeddings, Shard
from dgl_dgcnhn.hashing import Stream, keyed_uniform, stream_key
from dgl_dgcnhn.kernels.norms import WIRE
from dgl_dgcnhn.model.layer import HybridConv


def recompute_span(layers: int) -> int:
    """Layers between kept activations. One table a span and two a layer within it are least at about this length."""
    return max(1, round(math.sqrt(layers / 2)))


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


class Network(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        model, runtime = config.model, config.runtime
        variant = model.model_dump(exclude={"layers", "holistic"})
        self.layers = nn.ModuleList(
            HybridConv(**variant, kernel=runtime.kernel, precision=runtime.precision) for _ in range(model.layers)
        )
        self.holistic, self.recompute, self.wire = model.holistic, runtime.recompute, WIRE[runtime.precision]
        key = stream_key(config.train.seed, Stream.DENSE_WEIGHTS)
        for number, weight in enumerate(self.parameters()):
            values = keyed_uniform(key ^ number, np.arange(len(weight)), model.dim, math.sqrt(6 / sum(weight.shape)))
            weight.data.copy_(torch.from_numpy(values))

    def walk(self, shard: Shard, h: Embeddings, start: int = 0, stop: int | None = None) -> Iterator[Embeddings]:
        """The output of each layer in turn."""
        for layer in list(self.layers)[start:stop]:
            h = layer(shard, (shard.with_halo(h, self.wire), h))
            yield h

    def _span(self, shard: Shard, start: int, stop: int, *rows: torch.Tensor) -> tuple[Embeddings, Embeddings]:
        """The last of these layers' outputs, and the sum of them all."""
        h = dict(zip(("user", "item"), rows, strict=True))
        total = {ntype: buffers.empty(x).zero_() for ntype, x in h.items()} if self.holistic else {}
        for h in self.walk(shard, h, start, stop):  # noqa: B020
            for ntype in total:
                total[ntype] += h[ntype]
        return h, total

    def forward(self, shard: Shard, h: Embeddings) -> Embeddings:
        """From layer 0, the mean of layers 0..L for the nodes that this rank owns: [owned, dim] per node type."""
        depth, recompute = len(self.layers), self.recompute and torch.is_grad_enabled()
        span = recompute_span(depth) if recompute else max(depth, 1)
        total = h
        for start in range(0, depth, span):
            arguments = shard, start, start + span, h["user"], h["item"]
            h, part = checkpoint(self._span, *arguments, use_reentrant=False) if recompute else self._span(*arguments)
            total = {ntype: x.add_(total[ntype]) for ntype, x in part.items()}
        if not self.holistic or not depth:
            return h
        return {ntype: _Scale.apply(x, 1 / (depth + 1)) for ntype, x in total.items()}

    def attention(self, shard: Shard, h: Embeddings) -> Iterator[Embeddings]:
        """Each layer's weights for the normalizations."""
        layer: HybridConv
        for layer in self.layers:  # type: ignore[assignment]
            sources = shard.with_halo(h, self.wire)
            yield layer._attention(shard, sources, h)
            h = layer(shard, (sources, h))
