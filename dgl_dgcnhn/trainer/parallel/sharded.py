"""`sharded`: a rank holds only the rows that it owns. The halo exchange brings their whole gradient home."""

import numpy as np
import torch

from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.parallel.mode import Mode
from dgl_dgcnhn.trainer.parts import Nodes


class Sharded(Mode):
    def _held(self, nodes: Nodes) -> np.ndarray:
        return nodes.owned_ids

    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        return table

    def held_rows(self, ntype: str, owned: torch.Tensor) -> torch.Tensor:
        return owned

    def layer_zero(self) -> ByNodeType:
        return self.tables()

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        if self.world.size > 1:  # no all-reduce has averaged these
            for table in self.tables.weight.values():
                table.grad.div_(self.world.size)

    @classmethod
    def state_rows(cls, load: Workload) -> int:
        return 3 * load.owned
