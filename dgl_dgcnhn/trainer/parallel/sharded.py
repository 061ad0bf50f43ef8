"""`sharded`: a rank holds only the rows that it owns. The halo exchange brings their whole gradient home."""

import numpy as np
import torch

from dgl_dgcnhn.trainer.distributed.world import Pending
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.parallel.mode import Mode
from dgl_dgcnhn.trainer.parts import Nodes


class Sharded(Mode):
    def _held(self, nodes: Nodes) -> np.ndarray:
        return nodes.owned_ids

    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        return table

    def start_holding(self, ntype: str, owned: torch.Tensor) -> Pending:
        return lambda: owned

    def layer_zero(self) -> ByNodeType:
        return self.tables()

    @classmethod
    def state_rows(cls, load: Workload) -> int:
        return 3 * load.owned
