"""What the ranker's trees read of a user and a candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dgl_dgcnhn.data.order import latest
from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.recommender.terms.term import Items
from dgl_dgcnhn.trainer.validation.scorers import Scorer, Users

Inputs = dict[str, np.ndarray]  # by name, [users, candidates] or [users, 1]

_GRAIN = 2.0**-12  # inputs are rounded to it, so that the order of a float sum hardly ever decides a split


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
        return inputs


def as_table(inputs: Inputs, names: Sequence[str]) -> np.ndarray:
    """Returns [users, candidates, names]."""
    table = np.empty((*inputs["sum"].shape, len(names)), np.float32)
    for column, name in enumerate(names):
        table[..., column] = inputs[name]
    table /= _GRAIN
    return np.rint(table, out=table) * _GRAIN
