"""The layer-0 embeddings."""

import math

import numpy as np
import torch
from torch import nn

from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.graph.parts import Part
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.hashing import Stream, keyed_uniform, stream_key

_STREAMS = {"user": Stream.USER_TABLE, "item": Stream.ITEM_TABLE}


class Tables(nn.Module):
    """Xavier-uniform rows, keyed by id. A rank holds either every row, for DDP to keep in step, or only its own."""

    def __init__(self, part: Part, dim: int, seed: int, replicated: bool, device: torch.device) -> None:
        super().__init__()
        self.held_ids = {t: np.arange(n.total) if replicated else n.owned_ids for t, n in part.nodes.items()}
        self._owned = {t: torch.from_numpy(n.owned_ids).long().to(device) for t, n in part.nodes.items() if replicated}
        self.weight = nn.ParameterDict()
        for ntype, nodes in part.nodes.items():
            bound = math.sqrt(6 / (nodes.total + dim))
            values = keyed_uniform(stream_key(seed, _STREAMS[ntype]), self.held_ids[ntype], dim, bound)
            # Copied, because torch aligns rows with cache lines and NumPy does not.
            self.weight[ntype] = nn.Parameter(torch.tensor(values, device=device))

    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        """Of any tensor that is laid out like the weight."""
        return table.index_select(0, self._owned[ntype]) if self._owned else table

    def held_rows(self, ntype: str, owned: torch.Tensor, world: World) -> torch.Tensor:
        """The inverse of `owned_rows`, and a collective."""
        if not self._owned:
            return owned
        return world.sum(torch.zeros_like(self.weight[ntype]).index_copy_(0, self._owned[ntype], owned))

    def set_owned_rows(self, ntype: str, rows: torch.Tensor) -> None:
        self.weight[ntype].data[self._owned[ntype] if self._owned else slice(None)] = rows

    def forward(self) -> Embeddings:
        return {ntype: self.owned_rows(ntype, weight) for ntype, weight in self.weight.items()}
