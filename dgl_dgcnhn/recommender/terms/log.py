"""The training events, as a term sees them on any number of ranks."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.recommender.terms.solutions import REMEMBERED, Solutions, Solve
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.rows import all_pairs, all_rows
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.parts import Part, side_tables_of

_PAUSE = 30  # pairs of other users, which end a burst
_ORDINARY = 0.95  # the quantile of the bursts' sizes for which an outsized one counts
_OUTSIZED = 3  # times that size,
_HARMLESS = 20  # and more pairs than this
_LARGEST_BOUND = 2**12


def _burst_sizes(users: np.ndarray, newer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair's burst, and each burst's pairs. `newer` counts the pairs of all users that came after each."""
    order = np.argsort(users.astype(np.int64) << 32 | newer, kind="stable")
    users = users[order]
    newer = newer[order]
    is_another_user = np.diff(users, prepend=-1) != 0
    places = np.arange(len(users))
    first_of_its_time = np.maximum.accumulate(places * (is_another_user | (np.diff(newer, prepend=-1) != 0)))
    begins = is_another_user | (np.diff(newer - first_of_its_time, prepend=0) > _PAUSE)
    bursts = np.empty(len(users), np.int32)
    bursts[order] = begins.cumsum() - 1
    return bursts, np.bincount(bursts)


def bounded(pairs: Pairs, world: World) -> tuple[np.ndarray, np.ndarray]:
    """A collective: returns the weight of each of this rank's pairs, and its age as a share of all pairs' weight."""
    total = sum(world.gather(pairs.matrix.nnz))
    ages = pairs.edge_values(AGES).astype(np.float64)
    newer = np.rint(ages * total).astype(np.int64)
    bursts, sizes = _burst_sizes(pairs.users, newer)
    at_most = np.sum(
        world.gather(np.bincount(sizes.clip(max=_LARGEST_BOUND), minlength=_LARGEST_BOUND + 1)), 0
    ).cumsum()
    bound = at_most.searchsorted(_ORDINARY * at_most[-1])
    weights = np.where(sizes > max(_OUTSIZED * bound, _HARMLESS), bound / sizes, 1)[bursts]

    is_cut = weights < 1
    when = world.concatenate(newer[is_cut])
    excess = world.concatenate(1 - weights[is_cut])
    order = np.lexsort((excess, when))  # so that the sums don't depend on the ranks
    excess = np.concatenate([[0], excess[order].cumsum()])
    return weights, (ages - excess[when[order].searchsorted(newer)] / total) / (1 - excess[-1] / total)


@dataclass(frozen=True)
class Context:
    """What a term that trains needs beside the events."""

    seed: int = 0
    checkpoints: Location | None = None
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
    solutions: Solutions = field(default_factory=Solutions, repr=False)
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
            part.train_pairs(), world, features, owned, Solutions(), context, part.baskets, part.own_attributes()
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
        return replace(self, solutions=Solutions(REMEMBERED))

    def solved(self, by_user: csr_array, solve: Solve, key: Hashable) -> csr_array:
        """Returns a row for each item. Ranks share the items out, and `solve` gets all users' rows and some items.

        `key` holds all that the solution depends on.
        """
        if self.owned is not None:
            matrix = by_user if by_user is self.baskets else self.whole(by_user)
            with self.world.together():
                rows = solve(matrix, self.owned["item"])
            return all_rows(self.owned["item"], rows, self.world)
        return self.solutions.get(key, solve, by_user, np.arange(len(self.degree)))
