"""What a term provides, and what it is given."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from dgl_dgcnhn.common.settings import Fraction, HalfLife, NamedWeights, Section
from dgl_dgcnhn.data.order import in_time_order
from dgl_dgcnhn.data.pairs import AGES, TARGET, Pairs
from dgl_dgcnhn.recommender.climbing import Axis, Point
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import Scorer, Users

_FEWEST_DENSE_TOKENS = 16


# With a row for each item; a sparse one has a column for each too. A rival, which is never stored, may keep a scorer.
Table: TypeAlias = np.ndarray | csr_array
Tables = dict[str, Table]
Need = Literal["times", "order", "repeats", "item_features", "user_features"]
ExportColumns = dict[str, Any]  # of an export, by name. A sparse matrix stands for the lists of its rows' values


USERS_BY_TYPE = "users_by_type"  # items x TYPES, of a log with a target

_NEGLIGIBLE = 1e-3  # of the latest event: one that counts less is left out


class FeatureRows(NamedTuple):
    """Items x tokens. Those that most items have are a dense table, which BLAS can multiply."""

    sparse: csr_array
    dense: np.ndarray
    dense_tokens: np.ndarray

    @staticmethod
    def of(features: csr_array) -> "FeatureRows":
        is_dense = 2 * np.bincount(features.indices, minlength=features.shape[1]) > features.shape[0]
        tokens = np.flatnonzero(is_dense)
        if len(tokens) < _FEWEST_DENSE_TOKENS:
            return FeatureRows(features, np.zeros((features.shape[0], 0), features.dtype), tokens[:0])
        others = features.copy()
        others.data[is_dense[others.indices]] = 0
        others.eliminate_zeros()
        return FeatureRows(others.copy(), features[:, tokens].toarray(), tokens)

    def take(self, items: np.ndarray) -> "FeatureRows":
        return FeatureRows(self.sparse[items], self.dense[items], self.dense_tokens)

    def times(self, by_token: np.ndarray) -> np.ndarray:
        product = self.sparse @ by_token
        if len(self.dense_tokens):
            product += self.dense @ by_token[self.dense_tokens]
        return product

    def transposed_times(self, by_item: np.ndarray) -> np.ndarray:
        product = self.sparse.T @ by_item
        product[self.dense_tokens] += self.dense.T @ by_item
        return product


class SharedSettings(Section):
    """The settings that all terms share. Each term adds its own in a subclass."""

    cold: Literal["popular", "recent"] = "popular"
    """what a user without training interactions gets: the items with the most of them, or by the recent count"""
    history_half_life: HalfLife | None = None
    """the half-life of a user's items in the neighbour and profile scores; by default they don't fade"""
    history_recency: Fraction = 1.0
    """in those scores, an item counts by this power of the number of the user's events since it last had it"""
    strength: Fraction = 0.0
    """in those scores, a user's items count by this power of their strength"""
    repeats: bool = False
    """a list may hold items that its user has, and [a repeated event](signals.md#repeats) is split and scored"""
    new_only: NamedWeights | None = None
    """with repeats or a target, other weights for the lists of `--new-only`, as in `neighbours:2,trend:0.5`"""


@dataclass(frozen=True)
class Items:
    """What a model knows of its items, by global id."""

    degree: np.ndarray
    features: csr_array | None = None  # items x tokens
    learned: Mapping[str, Table] = field(default_factory=dict)  # by the terms, under the names in their `stores`
    device: Any = "cpu"  # that ranks
    embeddings: Embeddings | None = None  # a baseline has none

    @property
    def has_types(self) -> bool:
        return USERS_BY_TYPE in self.learned

    @cached_property
    def successes(self) -> np.ndarray:
        """The number of each item's users that had a target event with it."""
        return self.learned[USERS_BY_TYPE][:, TARGET] if self.has_types else self.degree

    @cached_property
    def new(self) -> np.ndarray:
        """Whether each item is known by its features alone."""
        return (self.degree == 0) & (self.features is not None)

    @cached_property
    def feature_rows(self) -> FeatureRows:
        assert self.features is not None
        return FeatureRows.of(self.features)

    @cached_property
    def directions(self) -> Tensor:
        """The items' vectors at length 1."""
        assert self.embeddings is not None
        vectors = self.embeddings.item_vectors
        return vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)

    @cached_property
    def untrained(self) -> np.ndarray:
        """Whether nothing is known of each item, so that its vector means nothing."""
        has_no_features = True if self.features is None else np.diff(self.features.indptr) == 0
        return (self.degree == 0) & has_no_features


class TermMemory(NamedTuple):
    """What a term takes on each rank."""

    kept: float = 0  # bytes of its tables
    fitting: float = 0  # bytes beside those, while it is fitted
    columns: float = 0  # of its own vectors
    links: float = 0  # from each item


def sizes(lowest: int, highest: int) -> list[float]:
    """Returns the powers of the root of 2 between those exponents."""
    return [2 ** (exponent / 2) for exponent in range(lowest, highest + 1)]


@dataclass(frozen=True)
class Tuning:
    """`blend.*` settings to start from, and those of them to tune."""

    start: Point
    axes: Mapping[str, Axis]


S = TypeVar("S", bound=SharedSettings)


@dataclass(frozen=True)
class Term(ABC, Generic[S]):
    """One signal, with its settings."""

    settings: S

    Settings: ClassVar[type[SharedSettings]]  # with a field and a description for each of its `blend.*` settings
    weights: ClassVar[tuple[str, ...]]  # those of them that weigh a scorer, the main one first
    # Those of them that need `data.target_event`, each with its default then. `fit` chooses them by `spreads` too.
    with_a_target: ClassVar[Mapping[str, float]] = {}
    needs: ClassVar[Need | None] = None  # of a log, for its main weight to be above 0
    is_on_with_its_table: ClassVar[bool] = False  # whether that weight is 1 by default where it has what it needs
    stores: ClassVar[tuple[str, ...]] = ()  # the names of the tables that it fits
    stores_whole: ClassVar[tuple[str, ...]] = ()  # and of the arrays that have no row for each item
    reads_embeddings: ClassVar[bool] = False
    trains: ClassVar[bool] = False  # whether it is fitted by many steps, on all ranks and with checkpoints
    warm_starts: ClassVar[bool] = False  # whether it can start from an earlier model's tables, in its log's context
    # For `fit` to choose its main weight: the spreads to try for its scores, over that of the rest of the blend.
    spreads: ClassVar[Sequence[float]] = ()
    tuning: ClassVar[Tuning | None] = None  # of its other settings, which `fit` runs on this term alone
    weight_in_similar: ClassVar[float] = 0
    weight_in_together: ClassVar[float] = 0

    @property
    def is_on(self) -> bool:
        return bool(getattr(self.settings, self.weights[0]))

    def turned_on(self) -> Self:
        return replace(self, settings=self.settings.model_copy(update={self.weights[0]: 1}))

    @property
    def fitted_by(self) -> dict[str, Any]:
        """The settings on which its tables depend, if it is on."""
        ignored = {*self.weights, *SharedSettings.model_fields} - {"repeats"}
        return {name: value for name, value in self.settings if name not in ignored}

    def check(self, shape: tuple[int, int]) -> None:
        """Refuses a log of that many users and items, if it can't be fitted to one."""
        return None

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        """Main memory counts only where it is the device's."""
        return TermMemory()

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        """Returns those of its tables that it needs. Every rank calls it, and gets the same."""
        return {}

    def tables(self, log: TrainingLog, embeddings: Embeddings | None = None, given: Tables | None = None) -> Tables:
        """Returns what `fit` does, or the `given` tables. The log remembers them, for models that differ otherwise."""
        if log.purpose == "rival":  # of which only one at a time is in memory
            return self.fit(log, embeddings)
        key = self.fitted_by, weakref.ref(embeddings) if embeddings and self.reads_embeddings else None
        slot = self.weights[0], self.is_on
        if given is not None or log.fitted.get(slot, (None,))[0] != key:
            log.fitted.pop(slot, None)  # before its successor is made
            log.fitted[slot] = key, self.fit(log, embeddings) if given is None else given
        return log.fitted[slot][1]

    def epoch_seconds(self, log: TrainingLog) -> float:
        """Returns how long a pass over the log takes, if it trains."""
        return 0.0

    def completed(self, items: Items) -> Items:
        """Returns the items with any change that it makes to their embeddings."""
        return items

    @abstractmethod
    def scorers(self, items: Items) -> dict[str, Scorer]:
        """Returns its scores before their weights, by the weight's name. It has none without the data for them."""

    def cold_scorer(self, items: Items, counts: np.ndarray) -> Scorer | None:
        """Returns what it adds for a user without events, who gets the items by those counts."""
        return None

    def recent_counts(self, items: Items) -> np.ndarray | None:
        return None

    def likeness(self, items: Items, scorers: Mapping[str, Scorer], query: Users) -> np.ndarray:
        """Returns how like each item is to those of one user, whose vector is the mean of their directions."""
        return scorers[self.weights[0]].of_one(query)

    def ranker_inputs(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        """Returns what the ranker reads of a log with times beside its scores: [users, candidates] or [users, 1]."""
        return {}

    def inputs_by_type(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        """Likewise, of a log with a target."""
        return {}

    def export_users(self, users: Users, items: Items) -> ExportColumns:
        """Returns its columns of users.parquet. A `Bias` needs none, since the export adds those up."""
        return {}

    def export_items(self, numbers: np.ndarray, items: Items) -> ExportColumns:
        """Returns its columns of items.parquet."""
        return {}

    def export_weights(self) -> dict[str, float]:
        """Returns its entries of blend.json."""
        return {}

    def export_links(self, items: Items) -> dict[str, csr_array]:
        """Returns its source x target weights, each by the name of its file."""
        return {}


def fading(history: Pairs, half_life: float, ages: str = AGES) -> np.ndarray:
    """Returns for each pair a half to the power of its age in half-lives."""
    return 0.5 ** (history.edge_values(ages).astype(np.float64) / half_life)


def from_the_end(history: Pairs, recency: float, join: np.ufunc) -> np.ndarray:
    """Returns for each pair its events' `recency` to the power of the number of events after them, joined."""
    users, items, back = in_time_order(history.in_order)
    near = np.flatnonzero(back <= np.log(_NEGLIGIBLE) / np.log(np.clip(recency, 1e-9, 1 - 1e-9)))
    values = np.zeros(history.matrix.nnz, np.float32)
    join.at(values, history.entries(users[near], items[near]), (recency ** back[near]).astype(np.float32))
    return values


def by_age_and_strength(settings: SharedSettings, history: Pairs) -> csr_array:
    values = np.ones(history.matrix.nnz, np.float32)
    if settings.history_half_life:
        values *= fading(history, settings.history_half_life)
    if settings.history_recency < 1:
        values *= from_the_end(history, settings.history_recency, np.maximum)
    if settings.strength:
        values *= history.strengths() ** settings.strength
    return history.valued(values)
