"""One rank's share of a model: its block of the graph, its rows, and the layers."""

import torch

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard
from dgl_dgcnhn.trainer.kernels.choice import launch_as
from dgl_dgcnhn.trainer.layout import ALONE, Layout
from dgl_dgcnhn.trainer.network.losses import squared_norms
from dgl_dgcnhn.trainer.network.network import Network, RecomputingNetwork
from dgl_dgcnhn.trainer.parallel import mode_for
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.rows import dense_name
from dgl_dgcnhn.trainer.settings import TrainerConfig

Parameters = dict[str, torch.Tensor]  # the tables by node type, and the dense weights by name


class Diverged(UserError):
    def __str__(self) -> str:
        return f"{self.args[0]}. Lower train.lr or model.layers, or find the layer with --debug."


class LocalModel:
    """It trains on its columns of the nodes of `part`, and gives whole rows for the nodes of `piece`."""

    def __init__(self, part: Part, config: TrainerConfig, world: World, layout: Layout = ALONE) -> None:
        """A collective."""
        launch_as(config.runtime, world.device)
        self.part = part
        self.config = config
        self.world = world
        self.layout = layout
        grid = Grid(world, layout, config.model.dim)
        self.columns = grid.columns
        self.shard = Shard.from_part(part, grid.across, grid.columns)
        self.piece = grid.piece_of(part)
        self.mode = mode_for(layout)(part, config, grid)
        self.network = (RecomputingNetwork if config.runtime.recompute else Network)(config).to(world.device)
        self.dense: Parameters = {dense_name(number): weight for number, weight in enumerate(self.network.parameters())}
        self.parameters: Parameters = {**self.mode.tables.weight, **self.dense}

    def stored(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A collective: what this rank stores of a parameter, or of a tensor laid out like it."""
        tensor = tensor.detach()
        return tensor if name in self.dense else self.columns.to_rows(self.mode.owned_rows(name, tensor))

    def snapshot(self) -> Parameters:
        """A collective."""
        return {name: self.stored(name, weight).clone() for name, weight in self.parameters.items()}

    def adopt(self, snapshot: Parameters) -> None:
        """A collective."""
        for name, values in snapshot.items():
            if name not in self.dense:
                values = self.mode.start_holding(name, self.columns.from_rows(values, self.part.nodes[name].owned))()
            self.parameters[name].data.copy_(values)

    def layer_zero(self) -> ByNodeType:
        """The owned rows, outside of a training step."""
        return {ntype: self.mode.owned_rows(ntype, table.detach()) for ntype, table in self.mode.tables().items()}

    def whole_rows(self, final: ByNodeType) -> ByNodeType:
        """A collective: from the network's output, the piece's whole rows."""
        final = {ntype: self.columns.to_rows(rows) for ntype, rows in final.items()}
        if not all(self.world.gather(all(bool(squared_norms(rows).isfinite().all()) for rows in final.values()))):
            raise Diverged("The scores are not finite")
        return final

    @torch.no_grad()
    def embeddings(self) -> ByNodeType:
        """A collective: the final embeddings of the piece's nodes."""
        return self.whole_rows(self.network(self.shard, self.layer_zero()))
