"""The layer-0 embeddings."""

import math

import numpy as np
import torch
from torch import nn

from dgl_dgcnhn.common.hashing import Stream, keyed_uniform, stream_key
from dgl_dgcnhn.graph.shard import Embeddings

_STREAMS = {"user": Stream.USER_TABLE, "item": Stream.ITEM_TABLE}


class Tables(nn.Module):
    """The rows `ids` of Xavier-uniform tables of `totals` rows. A row's values depend on its id alone."""

    def __init__(
        self, ids: dict[str, np.ndarray], totals: dict[str, int], dim: int, seed: int, device: torch.device
    ) -> None:
        super().__init__()
        self.weight = nn.ParameterDict()
        for ntype, total in totals.items():
            values = keyed_uniform(stream_key(seed, _STREAMS[ntype]), ids[ntype], dim, math.sqrt(6 / (total + dim)))
            # Copied, because torch aligns rows with cache lines and NumPy does not.
            self.weight[ntype] = nn.Parameter(torch.tensor(values, device=device))

    def forward(self) -> Embeddings:
        return dict(self.weight.items())
