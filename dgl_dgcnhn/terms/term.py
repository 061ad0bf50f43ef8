"""What a term provides, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.climbing import Axis, Point
from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.terms.feature_rows import FeatureRows
from dgl_dgcnhn.terms.scorers import Scorer, Users

if TYPE_CHECKING:
    from dgl_dgcnhn.terms.log import TrainingLog

Table: TypeAlias = np.ndarray | csr_array  # with a row for each item; a sparse one has a column for each too
Columns = dict[str, Any]  # of an export, by name. A sparse matrix stands for the lists of its rows' values


@dataclass(frozen=True)
class Items:
    """What a model knows of its items beside their vectors, by global id."""

    degree: np.ndarray
    features: csr_array | None = None  # items x tokens
    learned: Mapping[str, Table] = field(default_factory=dict)  # by the terms, under the names in their `stores`
    device: Any = "cpu"  # that ranks

    @cached_property
    def new(self) -> np.ndarray:
        """Whether each item is known by its features alone."""
        return (self.degree == 0) & (self.features is not None)

    @cached_property
    def feature_rows(self) -> FeatureRows:
        assert self.features is not None
        return FeatureRows.of(self.features)

    @cached_property
    def untrained(self) -> np.ndarray:
        """Whether nothing is known of each item, so that its vector means nothing."""
        has_no_features = True if self.features is None else np.diff(self.features.indptr) == 0
        return (self.degree == 0) & has_no_features


@dataclass(frozen=True)
class Move:
    """A way for the search to change the weights."""

    direction: Mapping[str, float]  # by weight
    sizes: Sequence[float]  # to try: the spread that it adds to the scores, over that of the rest of the blend


def sizes(lowest: int, highest: int) -> list[float]:
    """Returns the powers of the root of 2 between those exponents."""
    return [2 ** (exponent / 2) for exponent in range(lowest, highest + 1)]


@dataclass(frozen=True)
class Tuning:
    """`blend.*` settings to start from, and those of them to tune."""

    start: Point
    axes: Mapping[str, Axis]


class Term(ABC):
    """One signal. In each method, `blend` has the settings of all terms."""

    Settings: ClassVar[type[BlendConfig]]  # with a field and a description for each of its `blend.*` settings
    weights: ClassVar[tuple[str, ...]]  # those of them that weigh a scorer, the main one first
    needs_times: ClassVar[tuple[str, ...]] = ()  # those that can be above 0 only for a log with times
    needs_order: ClassVar[tuple[str, ...]] = ()  # those that read each user's events in turn
    stores: ClassVar[tuple[str, ...]] = ()  # the names of the tables that it learns
    stores_whole: ClassVar[tuple[str, ...]] = ()  # and of the arrays that have no row for each item
    trains: ClassVar[bool] = False  # whether it learns by many steps, with checkpoints, and can go on from its tables
    goes_on: ClassVar[bool] = False  # whether it can start from an earlier model's tables, in its log's context
    moves: ClassVar[Sequence[Move]] = ()
    likeness: ClassVar[Mapping[str, float]] = {}  # by scorer, how much it counts in finding similar items
    tuning: ClassVar[Tuning | None] = None  # of its other settings, which `fit` runs on this term alone

    def is_on(self, blend: Any) -> bool:
        return bool(getattr(blend, self.weights[0]))

    def learn(self, log: "TrainingLog", blend: Any) -> dict[str, Table]:
        """Returns those of its tables that it needs. Every rank calls it, and gets the same."""
        return {}

    @abstractmethod
    def scorers(self, items: Items, blend: Any) -> dict[str, Scorer]:
        """Returns its scores before their weights, by the weight's name. It has none without the data for them."""

    def cold_scorer(self, items: Items, blend: Any, counts: np.ndarray) -> Scorer | None:
        """Returns what it adds for a user without events, who gets the items by those counts."""
        return None

    def ranker_inputs(self, items: Items, blend: Any, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        """Returns what the ranker reads of a log with times beside its scores: [users, candidates] or [users, 1]."""
        return {}

    def export_users(self, users: Users, items: Items, blend: Any) -> Columns:
        """Returns its columns of users.parquet. A `Bias` needs none, since the export adds those up."""
        return {}

    def export_items(self, numbers: np.ndarray, items: Items, blend: Any) -> Columns:
        """Returns its columns of items.parquet."""
        return {}

    def export_weights(self, blend: Any) -> dict[str, float]:
        """Returns its entries of blend.json."""
        return {}

    def export_links(self, items: Items, blend: Any) -> dict[str, csr_array]:
        """Returns its source x target weights, each by the name of its file."""
        return {}
