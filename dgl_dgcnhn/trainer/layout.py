"""How a job is laid out over its ranks, and what that leaves one rank to do."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.parts import SideTables, Sizes
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe
from dgl_dgcnhn.trainer.settings import TrainerConfig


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

    def obstacle(self, config: TrainerConfig) -> str | None:
        model = config.model
        if self.columns > 1 and model.mixing == "learned" and len(model.norms) > 1 and model.layers:
            return "model.mixing=learned multiplies whole rows by a matrix, so its columns can't be split"
        if self.columns > model.dim:
            return f"model.dim={model.dim} is too few columns for {self.columns} column ranks"
        return None

    def check(self, config: TrainerConfig) -> None:
        if obstacle := self.obstacle(config):
            raise UserError(f"{obstacle}. Use as many parts as ranks, with runtime.column_ranks=1.")

    def __str__(self) -> str:
        sides = {f"{self.parts} parts ({self.mode})": self.parts, f"{self.columns} column ranks": self.columns}
        return " x ".join(side for side, ranks in sides.items() if ranks > 1) or "one rank"


ALONE = Layout()


@dataclass(frozen=True)
class Workload:
    """One rank's share of a job: all that an estimate needs."""

    config: TrainerConfig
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
    def training_pairs(self) -> int:
        return self.summary["splits"]["train"]

    @property
    def validation_users(self) -> float:
        return min(
            self.summary["users"], self.summary["splits"]["valid"], self.config.eval.validation_users or math.inf
        )

    def ranked(self, total: float) -> float:
        """Returns its part of that many users or pairs, when all ranks make lists."""
        return total * self.of_users / self.layout.columns

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.of(self.config, LogSize.of(self.summary))

    @property
    def drawn_items(self) -> float:
        """In its slots of a batch."""
        return self.recipe.slots * self.recipe.items_in_a_slot * self.of_users

    @property
    def fetched(self) -> float:
        """Item rows for a batch, at most."""
        items = self.summary["items"]
        return items if self.recipe.reaches_most_items(items, self.layout.parts) else min(items, self.drawn_items)
