"""The layer-0 embeddings."""

import math

import numpy as np
import torch
from torch import nn

from dgl_dgcnhn.common.hashing import Stream, keyed_uniform, stream_key
from dgl_dgcnhn.trainer.graph.shard import ByNodeType

_STREAMS = {"user": Stream.USER_TABLE, "item": Stream.ITEM_TABLE}


class EmbeddingTables(nn.Module):
    """Some rows and columns of Xavier-uniform tables of `totals` x `dim`. A value depends on its place alone."""

    def __init__(
        self,
        ids: dict[str, np.ndarray],
        totals: dict[str, int],
        dim: int,
        columns: slice,
        seed: int,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.weight = nn.ParameterDict()
        for ntype, total in totals.items():
            key = stream_key(seed, _STREAMS[ntype])
            bound = math.sqrt(6 / (total + dim))
            values = keyed_uniform(key, ids[ntype], range(dim)[columns], bound)
            # Copied, because torch aligns rows with cache lines and NumPy does not.
            self.weight[ntype] = nn.Parameter(torch.tensor(values, device=device))

    def forward(self) -> ByNodeType:
        return dict(self.weight.items())
