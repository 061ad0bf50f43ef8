"""The same network, keeping only a few layers' activations and computing the others again in backward."""

import math

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard
from dgl_dgcnhn.trainer.network.network import Network
from dgl_dgcnhn.trainer.network.readout import accumulate, mean_of_layers


def recompute_span(layers: int) -> int:
    """Layers between kept activations. One table a span and two a layer within it are least at about this length."""
    return max(1, round(math.sqrt(layers / 2)))


class RecomputingNetwork(Network):
    def _span(self, shard: Shard, layers: list[nn.Module], *rows: torch.Tensor) -> tuple[ByNodeType, ByNodeType]:
        """The last of these layers' outputs, and the sum of them all."""
        h = dict(zip(("user", "item"), rows, strict=True))
        total: ByNodeType = {}
        for layer in layers:
            h = layer(shard, (shard.with_halo(h, self.wire), h))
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
