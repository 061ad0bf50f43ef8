"""Ranks as a grid: across the parts they share out rows, and within a part, columns."""

import math
from dataclasses import dataclass, field

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.columns import Columns
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.dataset import Summary
from dgl_dgcnhn.store.parts import Part, SideTables, Sizes


@dataclass(frozen=True)
class Layout:
    parts: int = 1
    columns: int = 1  # ranks for each part
    mode: str | None = None  # across the parts, if there are several

    @property
    def ranks(self) -> int:
        return self.parts * self.columns

    def part_of(self, rank: int) -> int:
        """Neighbouring ranks, which tend to share a machine, take different parts, since halos are the most traffic."""
        return rank % self.parts

    def obstacle(self, config: Config) -> str | None:
        model = config.model
        if self.columns > 1 and model.mixing == "learned" and len(model.norms) > 1 and model.layers:
            return "model.mixing=learned multiplies whole rows by a matrix, so its columns can't be split"
        if self.columns > model.dim:
            return f"model.dim={model.dim} is too few columns for {self.columns} column ranks"
        return None

    def check(self, config: Config) -> None:
        if obstacle := self.obstacle(config):
            raise UserError(f"{obstacle}. Use as many parts as ranks, with runtime.column_ranks=1.")

    def __str__(self) -> str:
        rows = f"{self.parts} parts ({self.mode})"
        columns = f"{self.columns} column ranks"
        return " x ".join([rows] * (self.parts > 1) + [columns] * (self.columns > 1)) or "one rank"


ALONE = Layout()


@dataclass(frozen=True)
class Share:
    """One rank's share of a job: all that an estimate needs."""

    config: Config
    sizes: Sizes
    summary: Summary
    layout: Layout
    side_tables: SideTables = field(default_factory=SideTables)

    @property
    def width(self) -> int:
        return math.ceil(self.config.model.dim / self.layout.columns)

    @property
    def nodes(self) -> int:
        return self.summary["users"] + self.summary["items"]

    @property
    def owned(self) -> int:
        return self.sizes["users"] + self.sizes["items"]

    @property
    def halo(self) -> int:
        return self.sizes["halo_users"] + self.sizes["halo_items"]

    @property
    def of_users(self) -> float:
        return self.sizes["users"] / self.summary["users"]

    @property
    def slots(self) -> float:
        return self.config.train.batch_size * self.of_users

    @property
    def fetched(self) -> float:
        """Item rows for a batch, at most."""
        return min(self.summary["items"], self.slots * (1 + self.config.negatives))


class Grid:
    """One rank's place. Making one is a collective."""

    def __init__(self, world: World, layout: Layout, dim: int) -> None:
        ranks = range(layout.ranks)
        parts = layout.parts
        self._world = world
        self.across = world.split(tuple(ranks[first : first + parts] for first in ranks[::parts]))
        self.columns = Columns(world.split(tuple(ranks[part::parts] for part in range(parts))), dim)

    def warm_up(self) -> None:
        """A collective: uses each kind of collective once, in each group that a job uses."""
        teams = [team for team in (self.across, self.columns.world) if team is not self._world]
        for world in (self._world, *teams):
            world.warm_up()

    def piece_of(self, part: Part) -> Part:
        """Returns the nodes of its part whose whole rows this rank evaluates and stores."""
        return part.piece({ntype: self.columns.share(nodes.owned) for ntype, nodes in part.nodes.items()})

    @staticmethod
    def _sums_in_a_layer(config: Config) -> int:
        """Over columns, for each node: forward, again if it is recomputed, and backward."""
        model = config.model
        exact = config.train.attention_gradient
        scores = 0 if model.mixing == "average" else {1: 0, 2: 1, 3: 3}[len(model.norms)]
        return scores * (1 + exact + (exact and config.runtime.recompute))

    @classmethod
    def traffic(cls, share: Share) -> float:
        """Bytes that a rank sends in a step to the other ranks of its part, by ring all-reduces."""
        config = share.config
        ranks = share.layout.columns
        pairs = 1 + config.negatives + (config.train.loss == "bpr" and config.negatives > 1)
        numbers = config.model.layers * cls._sums_in_a_layer(config) * share.owned + pairs * share.slots
        return 4 * numbers * 2 * (ranks - 1) / ranks

    @classmethod
    def collectives(cls, share: Share) -> int:
        """In a step, within the part and across the parts."""
        layers = share.config.model.layers
        layout = share.layout
        within = 2 * layers * cls._sums_in_a_layer(share.config) + 2
        across = 4 * layers + 7
        return within * (layout.columns > 1) + across * (layout.parts > 1)
