"""`sharded`: a rank holds only the rows that it owns. The halo exchange brings their whole gradient home."""

import numpy as np
import torch

from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.parallel.grid import Share
from dgl_dgcnhn.parallel.mode import Mode
from dgl_dgcnhn.store.parts import Nodes


class Sharded(Mode):
    def _held(self, nodes: Nodes) -> np.ndarray:
        return nodes.owned_ids

    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        return table

    def held_rows(self, ntype: str, owned: torch.Tensor) -> torch.Tensor:
        return owned

    def layer_zero(self) -> Embeddings:
        return self.tables()

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        if self.world.size > 1:  # no all-reduce has averaged these
            for table in self.tables.weight.values():
                table.grad.div_(self.world.size)

    @classmethod
    def state_rows(cls, share: Share) -> int:
        return 3 * share.owned
