"""The second stage: gradient-boosted trees put the best items of the blend's sum into a new order.

The candidates trade their scores, so a list keeps its scale, and all of them stay ahead of all other items.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.order import latest
from dgl_dgcnhn.data.pairs import AGES, Pairs, are_in, picked
from dgl_dgcnhn.data.reading import a_few
from dgl_dgcnhn.recommender.limits import RERANKED_AT_A_TIME
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.recommender.terms.term import Items
from dgl_dgcnhn.trainer.validation.scorers import Scorer, Users, tensor
from dgl_dgcnhn.trainer.validation.topk import Lists

Inputs = dict[str, np.ndarray]  # by name, [users, candidates] or [users, 1]

_GRAIN = 2.0**-12  # inputs are rounded to it, so that the order of a float sum hardly ever decides a split


log = logging.getLogger(__name__)

_LOWEST = np.finfo(np.float32).min
_APART = 2.0**-16  # of a user's largest score. Each place is raised by that much over the next, so that none tie


def _of_scores(scores: Inputs, real: np.ndarray) -> Inputs:
    """Returns them also as they stand among the user's candidates, which holds when the terms are trained anew."""
    stacked = np.stack(list(scores.values()), dtype=np.float32)
    count = real.sum(1, keepdims=True, dtype=np.float32).clip(min=1)
    centred = stacked - (stacked * real).sum(2, keepdims=True) / count
    spread = np.sqrt((np.square(centred) * real).sum(2, keepdims=True) / count)
    standard = centred / (spread + 1e-3 * np.abs(stacked).max(2, keepdims=True) + 1e-20)
    behind = stacked - stacked.max(2, keepdims=True)
    forms = {"": stacked, "_standard": standard, "_behind": behind}
    return {name + form: values[at] for form, values in forms.items() for at, name in enumerate(scores)}


def _of_history(history: Pairs, popularity: np.ndarray, of_candidates: np.ndarray) -> Inputs:
    sizes = history.sizes
    usual = np.bincount(history.users, popularity, len(sizes)) / sizes.clip(min=1)
    return {"history": sizes[:, None], "usual_popularity": usual[:, None], "unusual": of_candidates - usual[:, None]}


def _of_ages(history: Pairs) -> Inputs:
    ages = np.append(history.edge_values(AGES), 0)
    starts = history.matrix.indptr
    has_some = history.sizes > 0
    # With the last start, the last user's run ends before the entry that was appended.
    return {
        "idle": (np.minimum.reduceat(ages, starts)[:-1] * has_some)[:, None],
        "history_age": (np.maximum.reduceat(ages, starts)[:-1] * has_some)[:, None],
    }


def _of_latest_events(
    scorers: Mapping[str, Scorer], degree: np.ndarray, history: Pairs, candidates: np.ndarray
) -> Inputs:
    last, exists = latest(history.in_order, 1)
    inputs = {"last_popularity": np.log1p(degree[last]) * exists}
    for name, scorer in scorers.items():
        inputs |= {f"{name}_{kind}_last": values for kind, values in scorer.between(last[:, 0], candidates).items()}
    return inputs


@dataclass(frozen=True)
class RankerInputs:
    items: Items
    blend: Blend
    scorers: Mapping[str, Scorer]  # those of the blend's that are read
    is_timed: bool

    def __call__(self, users: Users, candidates: np.ndarray, sums: np.ndarray) -> Inputs:
        """`candidates` are best first, with -1 past a row's end."""
        items = self.items
        real = candidates >= 0
        if not real.all():
            sums = np.where(real, sums, np.nan_to_num(sums[:, :1], neginf=0))
            candidates = np.where(real, candidates, candidates[:, :1].clip(min=0))
        scores = {name: scorer.at(users, candidates) for name, scorer in self.scorers.items()}
        inputs = _of_scores({"sum": sums} | scores, real)
        inputs["place"] = np.arange(candidates.shape[1])[None]
        history = users.history
        inputs |= _of_history(
            history, np.log1p(items.degree[history.matrix.indices]), np.log1p(items.degree[candidates])
        )
        if self.is_timed:
            inputs |= _of_ages(history) | _of_latest_events(self.scorers, items.degree, history, candidates)
            for term in self.blend.terms:
                inputs |= term.ranker_inputs(items, users, candidates)
        for term in self.blend.terms if items.has_types else ():
            inputs |= term.inputs_by_type(items, users, candidates)
        return inputs


def as_table(inputs: Inputs, names: Sequence[str]) -> np.ndarray:
    """Returns [users, candidates, names]."""
    table = np.empty((*inputs["sum"].shape, len(names)), np.float32)
    for column, name in enumerate(names):
        table[..., column] = inputs[name]
    table /= _GRAIN
    return np.rint(table, out=table) * _GRAIN


def head_start(table: np.ndarray, names: list[str]) -> np.ndarray:
    """Returns what the trees add to, so that they need only learn where the sum is wrong."""
    return 0.75 * table[..., names.index("sum_standard")]


def in_the_trees_order(trees: Any, table: np.ndarray, names: list[str], real: np.ndarray) -> np.ndarray:
    """Returns each user's columns of the table from best to worst, and then those that are not `real`."""
    threads = 1 if len(table) == 1 else torch.get_num_threads()
    gains = trees.predict(table.reshape(-1, len(names)), raw_score=True, num_threads=threads)
    merits = np.where(real, head_start(table, names) + gains.reshape(real.shape), -np.inf)
    return np.argsort(-merits, 1, kind="stable")


@dataclass(frozen=True)
class Reranked:
    """[users, candidates], in the order of the sum."""

    items: np.ndarray  # -1 past a row's end, and for a cold user
    sums: np.ndarray
    scores: np.ndarray

    def shifts(self, items: int) -> csr_array:
        """Returns users x that many items: what the ranker adds to each candidate's sum."""
        real = self.items >= 0
        pairs = np.nonzero(real)[0], self.items[real]
        return csr_array((self.scores[real] - self.sums[real], pairs), (len(real), items))

    def applied(self, row: int, sums: np.ndarray) -> np.ndarray:
        """Changes that user's sums of all items into its scores."""
        items = self.items[row]
        listed = (items >= 0) & (sums[items] > -np.inf)
        sums[items[listed]] = self.scores[row, listed]
        return sums

    def merged(self, by_sum: Lists, users: Users, eligible: np.ndarray | None) -> Lists:
        """Returns lists as long as the sum's under the same rules: the candidates, and then its other items in turn."""
        rows = np.arange(len(users))[:, None]
        allowed = self.items >= 0
        if eligible is not None:
            allowed &= are_in(self.items, eligible)
        if users.always_hidden is not None:
            allowed &= ~picked(users.hidden, rows, self.items.clip(min=0))
        others = by_sum.items.cpu().numpy()
        candidates = np.sort((rows << 32 | self.items)[self.items >= 0])
        follows = (others >= 0) & ~are_in(rows << 32 | others, candidates)
        merits = np.hstack([np.where(allowed, self.scores, -np.inf), np.where(follows, _LOWEST, -np.inf)])
        order = np.argsort(-merits, 1, kind="stable")[:, : others.shape[1]]
        is_listed = merits[rows, order] > -np.inf
        items = np.where(is_listed, np.hstack([self.items, others])[rows, order], -1)
        scores = np.where(is_listed, np.hstack([self.scores, by_sum.scores.cpu().numpy()])[rows, order], -np.inf)
        return Lists(tensor(items, users.vectors), tensor(scores, users.vectors))


@dataclass(frozen=True)
class Ranker:
    trees: Any  # LightGBM's Booster
    names: list[str]  # of their inputs
    candidates: int
    inputs: RankerInputs

    @staticmethod
    def of(config: Config, items: Items, scorers: Mapping[str, Scorer]) -> "Ranker | None":
        """Returns none if it is off, or reads a term that the model doesn't have."""
        if not (names := config.ranker.inputs):
            return None
        vectors = torch.zeros(1, config.model.dim, device=items.device)
        nobody = Users.of(vectors, Pairs.none((1, len(items.degree))))
        read = {name: scorer for name, scorer in scorers.items() if name in names}
        inputs = RankerInputs(items, config.blend, read, config.ranker.is_timed)
        offered = inputs(nobody, np.zeros((1, 1), int), np.zeros((1, 1)))
        if lacking := [name for name in names if name not in offered]:
            log.warning(
                f"Warning: the lists are those of the sum alone, since the ranker reads {a_few(lacking)}, which this "
                "model lacks. `fit` learns trees that suit it, and ranker.candidates=0 does without."
            )
            return None
        from lightgbm import Booster

        return Ranker(Booster(model_str=config.ranker.trees), names, config.ranker.candidates, inputs)

    def __call__(self, users: Users, items: np.ndarray, sums: np.ndarray) -> Reranked:
        """`items` are each user's best by their `sums`."""
        items = np.where(users.cold[:, None], -1, items).astype(np.int32)
        scores = sums.copy()
        for start in range(0, len(users) if items.size else 0, RERANKED_AT_A_TIME):
            rows = slice(start, start + RERANKED_AT_A_TIME)
            real = items[rows] >= 0
            table = as_table(self.inputs(users[rows], items[rows], sums[rows]), self.names)
            largest = np.abs(np.where(real, sums[rows], 0)).max(1, keepdims=True).clip(min=1e-20)
            raised = sums[rows] + _APART * largest * np.arange(real.shape[1], 0, -1, dtype=np.float32)
            np.put_along_axis(scores[rows], in_the_trees_order(self.trees, table, self.names, real), raised, 1)
        return Reranked(items, sums, scores)
