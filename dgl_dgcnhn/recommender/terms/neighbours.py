"""Item neighbours: the sum, over a user's items, of their sparse weights toward the scored item."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.settings import Count, Penalty, Power, Weight
from dgl_dgcnhn.data.pairs import TYPES, Pairs
from dgl_dgcnhn.recommender.climbing import Choices, Ladder
from dgl_dgcnhn.recommender.limits import WEIGHTS_AT_A_TIME, hub_table_bytes, most_links
from dgl_dgcnhn.recommender.terms.ease import Ease, check_ease
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import (
    Items,
    SharedSettings,
    Tables,
    Term,
    TermMemory,
    Tuning,
    by_age_and_strength,
    sizes,
)
from dgl_dgcnhn.recommender.terms.to_target import FROM_TYPE, LINKS, TO_TARGET, links_to_target
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.kernels.links import Links
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, Scorer, Users

POWERS = Ladder([-0.75, -0.5, -0.375, -0.25, -0.125, 0.0, 0.125, 0.25, 0.5])
_REGRESSIONS = ("regression", "signed")

Options = tuple[str, int, float]  # the method, the count and the ridge


class NeighbourSettings(SharedSettings):
    neighbours: Weight = 0.0
    """the weight of the item-neighbour score: the sum, over the user's items, of their weights toward the item"""
    to_target: Weight = 0.0
    """the weight of [what the users of the user's items bought](target.md); 1 by default with a target"""
    method: Literal["regression", "signed", "cosine", "ease"] = "regression"
    """how the neighbours' weights are found: see [the blend](fit.md#the-blend)"""
    count: Count = 200
    """the most neighbours that an item has"""
    ridge: Penalty = 16.0
    """the L2 penalty of `regression`, `signed` and `ease`, and the shrinkage of `cosine`"""
    source_power: Power = 0.0
    """scales a neighbour's weight by this power of the degree of the item that the user has"""
    target_power: Power = 0.0
    """scales a neighbour's weight by this power of the scored item's degree"""


def scaled_by_degrees(weights: csr_array, degree: np.ndarray, source_power: float, target_power: float) -> csr_array:
    """Returns the source x target weights, scaled in place by degrees relative to a typical interaction's."""
    logs = np.log(np.maximum(degree, 1))
    logs -= logs @ degree / degree.sum()
    if source_power:
        weights.data *= np.repeat(np.exp(source_power * logs), np.diff(weights.indptr))
    if target_power:
        weights.data *= np.exp(target_power * logs).astype(np.float32)[weights.indices]
    return weights


class _ByBlock(ItemItem):
    """Finds the weights toward a block of items when that is ranked, and keeps none. It serves `top_k` only."""

    def __init__(self, log: TrainingLog, settings: NeighbourSettings) -> None:
        from dgl_dgcnhn.recommender.terms.neighbour_weights import Solver

        super().__init__(csr_array((len(log.degree), len(log.degree)), dtype=np.float32))
        self._solver = Solver(log.pairs.matrix, settings.method, settings.count, settings.ridge)
        self._degree = log.degree
        self._powers = settings.source_power, settings.target_power

    @property
    def scores_whole_rows(self) -> bool:
        return False

    def toward(self, items: np.ndarray) -> Links:
        found = self._solver.toward(items).T.tocsr()
        weights = csr_array((found.data, items.astype(np.int32)[found.indices], found.indptr), self.weights.shape)
        return Links(scaled_by_degrees(weights, self._degree, *self._powers))

    def largest_block(self) -> int:
        return max(1, WEIGHTS_AT_A_TIME * len(self._degree) // max(int(self._solver.counts.sum()), 1))


def _toward_the_stale(options: Options, stale: np.ndarray, matrix: csr_array, targets: np.ndarray) -> csr_array:
    """Returns targets x source items, with empty rows for the targets that are not stale."""
    from dgl_dgcnhn.recommender.terms.neighbour_weights import Solver

    solved = Solver(matrix, *options).toward(targets[stale[targets]])
    indptr = solved.indptr[np.concatenate([[0], np.cumsum(stale[targets])])]
    return csr_array((solved.data, solved.indices, indptr), (len(targets), len(stale)))


def learned_weights(
    log: TrainingLog, name: str, rows: csr_array, options: Options, powers: tuple[float, float] = (0, 0)
) -> csr_array:
    """Returns source x target weights from those rows of items. An earlier table's stay where they are not stale."""
    earlier: Any = log.context.learned.get(name)
    stale = log.context.stale
    if earlier is None or stale is None:
        stale = np.ones(len(log.degree), bool)
    if not stale.any():
        return earlier
    solve = partial(_toward_the_stale, options, stale)
    weights = scaled_by_degrees(log.solved(rows, solve, (name, options)).T.tocsr(), log.degree, *powers)
    return weights if stale.all() else weights + csr_array(earlier.multiply(~stale))


def _of_type(settings: NeighbourSettings, event_type: int, history: Pairs) -> csr_array:
    return history.valued(by_age_and_strength(settings, history).data * history.has(event_type))


class Neighbours(Term[NeighbourSettings]):
    Settings = NeighbourSettings
    weights = ("neighbours", TO_TARGET)
    with_a_target = {TO_TARGET: 1.0}
    stores = ("neighbours", TO_TARGET, *FROM_TYPE)
    spreads = sizes(-6, 10)
    warm_starts = True
    weight_in_similar = 0.5
    tuning = Tuning(
        {"source_power": -0.25, "target_power": -0.125, "method": "regression", "ridge": 16.0, "count": 200},
        {
            "source_power": POWERS,
            "target_power": POWERS,
            "method": Choices(_REGRESSIONS),
            "ridge": Ladder([2.0**n for n in range(9)]),
            "count": Ladder([50, 100, 200, 400]),
        },
    )

    def check(self, shape: tuple[int, int]) -> None:
        if self.settings.method == "ease":
            check_ease(shape)

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        """The weights exist twice while they are transposed, beside all the pairs by user and by item."""
        items = load.summary["items"]
        pairs = load.training_pairs
        links: float = min(self.settings.count, items) if self.is_on else 0
        if self.settings.method != "ease":
            links = min(links, most_links(pairs) / items)
        weights = 8 * items * links
        of_hubs = hub_table_bytes(items, pairs) * (self.settings.method in _REGRESSIONS)
        fitting = max(weights, of_hubs) + 16 * pairs + 4 * load.width * load.owned
        tables = len(load.summary["events_by_type"]) + 1 if "events_by_type" in load.summary else 0
        weights += 8 * tables * min(items * LINKS, most_links(pairs))
        return TermMemory(weights, fitting, links=links) if weights and on_cpu else TermMemory(links=links)

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        of_the_target = links_to_target(log) if log.pairs.has_types and log.purpose != "rival" else {}
        return {**of_the_target, **self._neighbours(log)}

    def _neighbours(self, log: TrainingLog) -> Tables:
        if not self.settings.neighbours:
            return {}
        if log.purpose == "rival" and self.settings.method == "ease":  # of which a stored model keeps the largest
            return {"neighbours": Ease(log.pairs.matrix, self.settings.ridge)}
        if log.purpose == "rival" and not log.solutions.most:
            return {"neighbours": _ByBlock(log, self.settings)}
        options = self.settings.method, self.settings.count, self.settings.ridge
        powers = self.settings.source_power, self.settings.target_power
        return {"neighbours": learned_weights(log, "neighbours", log.pairs.matrix, options, powers)}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        weigh = partial(by_age_and_strength, self.settings)
        tables = {name: items.learned[name] for name in self.weights if name in items.learned}
        return {name: table if isinstance(table, Scorer) else ItemItem(table, weigh) for name, table in tables.items()}

    def likeness(self, items: Items, scorers: Mapping[str, Scorer], query: Users) -> np.ndarray:
        return scorers[TO_TARGET if TO_TARGET in scorers else "neighbours"].of_one(query)

    def inputs_by_type(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        inputs: dict[str, np.ndarray] = {}
        for each in range(len(TYPES)) if TO_TARGET in items.learned else ():
            name = FROM_TYPE[each]
            links = ItemItem(items.learned[name], partial(_of_type, self.settings, each))
            scores = links.at(users, candidates) if links.weights.nnz else np.zeros(candidates.shape)
            inputs |= {name: scores, f"{name}_behind": scores - scores.max(1, keepdims=True)}
        return inputs

    def export_links(self, items: Items) -> dict[str, csr_array]:
        none = csr_array((len(items.degree), len(items.degree)), dtype=np.float32)
        of_the_target = {TO_TARGET: self.settings.to_target * items.learned[TO_TARGET]} if items.has_types else {}
        return {"neighbours": self.settings.neighbours * items.learned.get("neighbours", none), **of_the_target}
