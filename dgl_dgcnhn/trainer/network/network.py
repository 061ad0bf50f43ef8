"""The layers stacked: residual within each, holistic over all."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import nn

from dgl_dgcnhn.common.hashing import Stream, keyed_uniform, stream_key
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard
from dgl_dgcnhn.trainer.kernels.norms import WIRE
from dgl_dgcnhn.trainer.network.layer import Layer
from dgl_dgcnhn.trainer.network.readout import Readout
from dgl_dgcnhn.trainer.network.stack import is_stacked, stack
from dgl_dgcnhn.trainer.settings import TrainerConfig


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
        for layer in self.layers:
            h = layer(shard, (shard.with_halo(h, self.wire), h))
            readout.add(h)
        return readout.embeddings()

    def trace(self, shard: Shard, h: ByNodeType) -> Iterator[tuple[ByNodeType, ByNodeType]]:
        """Each layer's output in turn, with its weights for the normalizations."""
        for layer in self.layers:
            h, weights = cast(Layer, layer).output_and_weights(shard, shard.with_halo(h, self.wire), h)
            yield h, weights
