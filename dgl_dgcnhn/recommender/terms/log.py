"""The training events, as a term sees them on any number of ranks."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.recommender.terms.bursts import bounded
from dgl_dgcnhn.trainer.distributed.rows import all_pairs, all_rows
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.parts import Part, side_tables_of

_REMEMBERED = 3  # solutions: the best so far, the one that is being tried, and one that all trials share


@dataclass(frozen=True)
class Context:
    """What a term that trains needs beside the events."""

    seed: int = 0
    checkpoints: Path | None = None
    checkpoint_minutes: float = 10.0
    learned: Mapping[str, Any] = field(default_factory=dict)  # tables from most of these events, for a warm start
    fine_tuning: float = 0.2  # the share of its epochs for which a term that trains is then fine-tuned
    stale: np.ndarray | None = None  # a mask of the items whose weights are then solved for again, by default all
    unlearned: np.ndarray | None = None  # a mask of the items of which those tables know little or nothing


@dataclass(frozen=True)
class TrainingLog:
    """On several ranks, `degree` and all methods are collectives."""

    pairs: Pairs  # this rank's users x all items
    world: World
    features: csr_array | None = None
    owned: dict[str, np.ndarray] | None = None  # this rank's global ids by node type, unless it has all in their order
    solutions: dict[Hashable, csr_array] | None = field(default=None, repr=False)
    context: Context = field(default_factory=Context)
    baskets: csr_array | None = None  # of all ranks' users: baskets x items
    attributes: csr_array | None = None  # this rank's users x tokens
    # Of its models: to be stored and asked for any list, to rank for users in a trial, or to do so once as a rival.
    purpose: Literal["stored", "trial", "rival"] = "stored"
    fitted: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)  # see `Term.tables`

    @staticmethod
    def of(dataset: Dataset, device: torch.device) -> "TrainingLog":
        """Returns the log of a data set's training pairs, for trials in one process."""
        side = side_tables_of(dataset)
        features, attributes = (table.rows if table else None for table in (side.features, side.attributes))
        return TrainingLog(
            dataset.aged(), World(device), features, baskets=side.baskets, attributes=attributes, purpose="trial"
        )

    @staticmethod
    def of_part(part: Part, world: World, context: Context) -> "TrainingLog":
        owned = {ntype: nodes.owned_ids for ntype, nodes in part.nodes.items()}
        features = part.features.rows if part.features else None
        return TrainingLog(
            part.train_pairs(), world, features, owned, None, context, part.baskets, part.own_attributes()
        )

    @property
    def has_times(self) -> bool:
        return AGES in self.pairs.edge_data

    @cached_property
    def degree(self) -> np.ndarray:
        """The number of each item's users."""
        return self.total(np.bincount(self.pairs.matrix.indices, minlength=self.pairs.matrix.shape[1]))

    @cached_property
    def without_bursts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's weight and age, when an outsized burst of one user counts like a large ordinary one."""
        return bounded(self.pairs, self.world)

    def total(self, by_item: np.ndarray) -> np.ndarray:
        """Returns the sum over all ranks."""
        return self.world.sum(torch.from_numpy(by_item)).numpy()

    def whole(self, by_user: csr_array) -> csr_array:
        """Returns all ranks' rows."""
        return by_user if self.owned is None else all_rows(self.owned["user"], by_user, self.world)

    def gathered(self) -> "TrainingLog":
        """Returns all users' events, for one process to work on alone."""
        pairs = self.pairs if self.owned is None else all_pairs(self.owned["user"], self.pairs, self.world)
        return TrainingLog(pairs, World(self.world.device))

    def for_rivals(self) -> "TrainingLog":
        """Returns the pairs alone."""
        return TrainingLog(self.pairs, self.world, solutions=self.solutions, purpose="rival")

    def provides(self, need: str | None) -> bool:
        """Returns whether it has what a term `needs`, but for repeats, which are a setting."""
        tables = {"order": self.pairs.order, "item_features": self.features, "user_features": self.attributes}
        return self.has_times if need == "times" else tables.get(need or "", ()) is not None

    def remembering(self) -> "TrainingLog":
        """Returns a log that keeps its last solutions, for a search that needs some again."""
        return replace(self, solutions={})

    def solved(
        self, by_user: csr_array, solve: Callable[[csr_array, np.ndarray], csr_array], key: Hashable
    ) -> csr_array:
        """Returns a row for each item. Ranks share the items out, and `solve` gets all users' rows and some items.

        `key` holds all that the solution depends on.
        """
        if self.owned is not None:
            matrix = by_user if by_user is self.baskets else self.whole(by_user)
            with self.world.together():
                rows = solve(matrix, self.owned["item"])
            return all_rows(self.owned["item"], rows, self.world)
        solutions = {} if self.solutions is None else self.solutions
        rows = solutions.pop(key) if key in solutions else solve(by_user, np.arange(len(self.degree)))
        solutions[key] = rows
        if len(solutions) > _REMEMBERED:
            del solutions[next(iter(solutions))]
        return rows
