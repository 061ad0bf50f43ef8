"""`ddp`: every rank holds every row, and DistributedDataParallel all-reduces their gradient."""

import numpy as np
import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.distributed.exchange import Exchange
from dgl_dgcnhn.trainer.distributed.world import Pending
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parallel.mode import Mode
from dgl_dgcnhn.trainer.parts import Nodes, Part
from dgl_dgcnhn.trainer.settings import TrainerConfig


class Replicated(Mode):
    def __init__(self, part: Part, config: TrainerConfig, grid: Grid) -> None:
        super().__init__(part, config, grid)
        device = self.world.device
        self._owned = {t: torch.from_numpy(nodes.owned_ids).long().to(device) for t, nodes in part.nodes.items()}
        self._tables = self.synchronized(self.tables)
        self._all_nodes = {t: Exchange.of_all(self.world, nodes.offsets.tolist()) for t, nodes in part.nodes.items()}
        ids = {ntype: self.world.concatenate(nodes.owned_ids) for ntype, nodes in part.nodes.items()}
        self._positions = {ntype: torch.from_numpy(np.argsort(each)).to(device) for ntype, each in ids.items()}

    def _held(self, nodes: Nodes) -> np.ndarray:
        return np.arange(nodes.total)

    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, self._owned[ntype])

    def start_holding(self, ntype: str, owned: torch.Tensor) -> Pending:
        arrival = self._all_nodes[ntype].start_fetching(owned)
        return lambda: torch.index_select(rows := arrival(), 0, self._positions[ntype], out=buffers.empty(rows))

    def layer_zero(self) -> ByNodeType:
        return {ntype: self.owned_rows(ntype, table) for ntype, table in self._tables().items()}

    @classmethod
    def state_rows(cls, load: Workload) -> int:
        # DDP adds its bucket, a dense gradient and the owned rows' copy. Damping's two tables are whole ones, too
        # large to reuse a step's memory.
        return (7 if load.recipe.damping else 5) * load.nodes + load.owned

    @classmethod
    def traffic(cls, load: Workload) -> float:
        tables = 2 + bool(load.recipe.damping)  # an all-reduce, and an all-gather of the damped update
        return super().traffic(load) + tables * 4 * load.width * load.nodes * (1 - 1 / load.layout.parts)
