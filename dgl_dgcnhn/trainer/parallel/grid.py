"""Ranks as a grid: across the parts they share out rows, and within a part, columns."""

from dgl_dgcnhn.trainer.distributed.columns import ColumnRanks
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.layout import Layout, Workload
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.settings import TrainerConfig


class Grid:
    """One rank's place. Making one is a collective."""

    def __init__(self, world: World, layout: Layout, dim: int) -> None:
        ranks = range(layout.ranks)
        parts = layout.parts
        self._world = world
        self.across = world.split(tuple(ranks[first : first + parts] for first in ranks[::parts]))
        self.columns = ColumnRanks(world.split(tuple(ranks[part::parts] for part in range(parts))), dim)

    def warm_up(self) -> None:
        """A collective: uses each kind of collective once, in each group that a job uses."""
        teams = [team for team in (self.across, self.columns.world) if team is not self._world]
        for world in (self._world, *teams):
            world.warm_up()

    def piece_of(self, part: Part) -> Part:
        """Returns the nodes of its part whose whole rows this rank evaluates and stores."""
        return part.piece({ntype: self.columns.share(nodes.owned) for ntype, nodes in part.nodes.items()})

    @staticmethod
    def _sums_in_a_layer(config: TrainerConfig) -> int:
        """Over columns, for each node: forward, again if it is recomputed, and backward."""
        model = config.model
        exact = config.train.attention_gradient
        scores = 0 if model.mixing == "average" else {1: 0, 2: 1, 3: 3}[len(model.norms)]
        return scores * (1 + exact + (exact and config.runtime.recompute))

    @classmethod
    def traffic(cls, load: Workload) -> float:
        """Bytes that a rank sends in a step to the other ranks of its part, by ring all-reduces."""
        config = load.config
        ranks = load.layout.columns
        numbers = config.model.layers * cls._sums_in_a_layer(config) * load.owned + load.drawn_items
        return 4 * numbers * 2 * (ranks - 1) / ranks

    @classmethod
    def collectives(cls, load: Workload) -> int:
        """In a step, within the part and across the parts."""
        layers = load.config.model.layers
        layout = load.layout
        within = 2 * layers * cls._sums_in_a_layer(load.config) + 4
        across = 4 * (layers + bool(load.recipe.damping)) + 5
        return within * (layout.columns > 1) + across * (layout.parts > 1)
