"""Item neighbours: the sum, over a user's items, of their sparse weights toward the scored item."""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.climbing import Ladder
from dgl_dgcnhn.config import BlendConfig, Count, Penalty, Power, Weight
from dgl_dgcnhn.terms.history import by_age_and_strength
from dgl_dgcnhn.terms.scorers import ItemItem, Scorer
from dgl_dgcnhn.terms.term import Items, Move, Table, Term, Tuning, sizes

if TYPE_CHECKING:
    from dgl_dgcnhn.terms.log import TrainingLog

POWERS = Ladder([-0.75, -0.5, -0.375, -0.25, -0.125, 0.0, 0.125, 0.25, 0.5])


class NeighbourSettings(BlendConfig):
    neighbours: Weight = 0.0
    """the weight of the item-neighbour score: the sum, over the user's items, of their weights toward the item"""
    method: Literal["regression", "cosine", "ease"] = "regression"
    """how the neighbours' weights are found: see [the blend](fit.md#the-blend)"""
    count: Count = 200
    """the most neighbours that an item has"""
    ridge: Penalty = 16.0
    """the L2 penalty of `regression` and `ease`, and the shrinkage of `cosine`"""
    source_power: Power = 0.0
    """scales a neighbour's weight by this power of the degree of the item that the user has"""
    target_power: Power = 0.0
    """likewise, of the item that is scored"""


def scaled_by_degrees(weights: csr_array, degree: np.ndarray, source_power: float, target_power: float) -> csr_array:
    """Returns the source x target weights, scaled in place by degrees relative to a typical interaction's."""
    logs = np.log(np.maximum(degree, 1))
    logs -= logs @ degree / degree.sum()
    if source_power:
        weights.data *= np.repeat(np.exp(source_power * logs), np.diff(weights.indptr))
    if target_power:
        weights.data *= np.exp(target_power * logs).astype(np.float32)[weights.indices]
    return weights


def by_source(
    toward: csr_array, degree: np.ndarray, blend: NeighbourSettings, targets: np.ndarray | None = None
) -> csr_array:
    """Returns scaled source x target weights. `toward` has a row for each of `targets`, by default all, ascending."""
    weights = toward.T.tocsr()
    if targets is not None:
        columns = targets.astype(np.int32)[weights.indices]
        weights = csr_array((weights.data, columns, weights.indptr), (len(degree), len(degree)))
    return scaled_by_degrees(weights, degree, blend.source_power, blend.target_power)


def learned_weights(
    log: "TrainingLog",
    name: str,
    rows: csr_array,
    options: tuple[str, int, float],
    powers: tuple[float, float] = (0, 0),
) -> csr_array:
    """Returns source x target weights from those rows of items. An earlier table's stay where they are not stale."""
    from dgl_dgcnhn.terms.neighbour_weights import Solver

    earlier: Any = log.context.learned.get(name)
    stale = log.context.stale
    if earlier is None or stale is None:
        stale = np.ones(len(log.degree), bool)
    if not stale.any():
        return earlier

    def solve(matrix: csr_array, targets: np.ndarray) -> csr_array:
        solved = Solver(matrix, *options).toward(targets[stale[targets]])
        indptr = solved.indptr[np.concatenate([[0], np.cumsum(stale[targets])])]
        return csr_array((solved.data, solved.indices, indptr), (len(targets), len(stale)))

    weights = scaled_by_degrees(log.solved(rows, solve, (name, options)).T.tocsr(), log.degree, *powers)
    return weights if stale.all() else weights + csr_array(earlier.multiply(~stale))


class Neighbours(Term):
    Settings = NeighbourSettings
    weights = ("neighbours",)
    stores = ("neighbours",)
    moves = (Move({"neighbours": 1}, sizes(-6, 10)),)
    goes_on = True
    likeness = {"neighbours": 0.5}
    tuning = Tuning(
        {"source_power": -0.25, "target_power": -0.125, "ridge": 16.0, "count": 200},
        {
            "source_power": POWERS,
            "target_power": POWERS,
            "ridge": Ladder([2.0**n for n in range(9)]),
            "count": Ladder([50, 100, 200, 400]),
        },
    )

    def learn(self, log: "TrainingLog", blend: NeighbourSettings) -> dict[str, Table]:
        if not blend.neighbours:
            return {}
        options = blend.method, blend.count, blend.ridge
        powers = blend.source_power, blend.target_power
        return {"neighbours": learned_weights(log, "neighbours", log.pairs.matrix, options, powers)}

    def scorers(self, items: Items, blend: NeighbourSettings) -> dict[str, Scorer]:
        if "neighbours" not in items.learned:
            return {}
        return {"neighbours": ItemItem(items.learned["neighbours"], partial(by_age_and_strength, blend))}

    def export_links(self, items: Items, blend: NeighbourSettings) -> dict[str, csr_array]:
        none = csr_array((len(items.degree), len(items.degree)), dtype=np.float32)
        return {"neighbours": blend.neighbours * items.learned.get("neighbours", none)}


TERM = Neighbours()
