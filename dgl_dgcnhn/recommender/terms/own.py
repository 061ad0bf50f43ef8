"""A user's own items, by how often and how lately it had them, and for the ranker by whether they are due."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array, identity

from dgl_dgcnhn.common.settings import HalfLife, Weight
from dgl_dgcnhn.data.order import in_time_order
from dgl_dgcnhn.data.pairs import AGES_OF, CART, COUNTS_OF, OTHER, SAVE, TARGET, TYPES, VIEW, Pairs, picked
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import ExportColumns, Items, SharedSettings, Tables, Term, fading, sizes
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, Scorer, Users

_REPEAT_RATES = "repeat_rates"  # the share of an item's users that had it again
_EVENTS = "log_events"  # up to the last one in training. An event's age is the share of them that came later
_PAUSE = 5e-4  # of the log: a user's events that are closer than this are one visit
_HALF_LIVES = (0.03, 0.12, 0.5)
_TYPES_OF = {"own": (TARGET,), "viewed": (VIEW, OTHER), "carted": (CART, SAVE)}  # by weight
_PRIOR = 3  # users who did not have it again, whom each item's rate is given


class OwnSettings(SharedSettings):
    own: Weight = 6.0
    """with repeats, the weight of log(1 + the user's events with the item, faded since the last one)"""
    viewed: Weight = 0.0
    """the weight of the user's [views that no purchase followed](target.md); 1 by default with a target"""
    carted: Weight = 0.0
    """the weight of the user's open carts and saves; 2 by default with a target"""
    own_half_life: HalfLife = 0.5
    """the half-life of the user's own events in those three scores, if the log has times"""


def _faded_events(settings: OwnSettings, weight: str, history: Pairs) -> csr_array:
    """Returns the score of that weight for each pair."""
    total = np.zeros(history.matrix.nnz)
    for each in _TYPES_OF[weight]:
        faded = history.edge_values(COUNTS_OF[each]) * fading(history, settings.own_half_life, AGES_OF[each])
        total += faded if each == TARGET else faded * history.is_open(each)
    return history.valued(np.log1p(total).astype(np.float32))


def _habits(order: csr_array, events: int, candidates: np.ndarray) -> dict[str, np.ndarray]:
    """Returns how each user has had each of its candidates over its visits. What it never had has no gap or age."""
    users, items, _ = in_time_order(order)
    ages = (1 - order.indices / events).clip(min=0)
    begins = (np.diff(users, prepend=-1) > 0) | (np.diff(ages, prepend=0) < -_PAUSE)
    visit = begins.cumsum()
    last_visit = np.append(0, visit)[order.indptr[1:], None]
    visits = np.bincount(users[begins], minlength=len(candidates))[:, None]

    keys = (np.arange(len(candidates))[:, None] << 32 | candidates).ravel()
    by_key = np.argsort(keys, kind="stable")
    wanted = users.astype(np.int64) << 32 | items
    slots = by_key.take(np.searchsorted(keys, wanted, sorter=by_key), mode="clip")
    of_candidates = np.flatnonzero(keys[slots] == wanted)
    _, once_a_visit = np.unique(slots[of_candidates] << 32 | visit[of_candidates], return_index=True)
    kept = of_candidates[once_a_visit]  # by slot, and then in turn
    slots = slots[kept]
    ages = ages[kept]
    visit = visit[kept]

    def total(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(slots, values, candidates.size).reshape(candidates.shape)

    is_first = np.diff(slots, prepend=-1) > 0
    is_last = np.diff(slots, append=candidates.size) > 0
    times = total(None)
    if_seen = np.where(times > 0, 1, np.nan)
    age = total(ages * is_last) * if_seen
    first_age = total(ages * is_first) * if_seen
    gap = (first_age - age) / np.where(times > 1, times - 1, np.nan)
    return {
        "visits": visits,
        "own_visits": times,
        "own_share": times / visits.clip(min=1),
        "own_share_since_first": times / (last_visit - total(visit * is_first) + 1) * if_seen,
        "visits_since": (last_visit - total(visit * is_last)) * if_seen,
        "own_age": age,
        "own_first_age": first_age,
        "gap": gap,
        "overdue": age / (gap + _PAUSE),
        **{f"own_{at}": total(0.5 ** (ages / half_life)) for at, half_life in enumerate(_HALF_LIVES)},
    }


class Own(Term[OwnSettings]):
    Settings = OwnSettings
    weights = tuple(_TYPES_OF)
    with_a_target = {"viewed": 1.0, "carted": 2.0}
    needs = "repeats"
    stores = (_REPEAT_RATES,)
    stores_whole = (_EVENTS,)
    spreads = sizes(-6, 10)

    @property
    def is_on(self) -> bool:
        return self.settings.repeats and self.settings.own > 0

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        if not self.settings.repeats or log.pairs.order is None:
            return {}
        again = log.pairs.matrix.indices[log.pairs.edge_values(COUNTS_OF[TARGET]) > 1]
        rates = log.total(np.bincount(again, minlength=len(log.degree))) / (log.degree + _PRIOR)
        last = max(log.world.gather(int(log.pairs.order.indices.max(initial=0))))
        return {_REPEAT_RATES: rates.astype(np.float32), _EVENTS: np.array([last + 1])}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        names = ["own"] * self.settings.repeats + [*self.with_a_target] * items.has_types
        to_itself = csr_array(identity(len(items.degree) if names else 0, np.float32))
        return {name: ItemItem(to_itself, partial(_faded_events, self.settings, name)) for name in names}

    def ranker_inputs(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        if _EVENTS not in items.learned:
            return {}
        habits = _habits(users.history.in_order, int(items.learned[_EVENTS][0]), candidates)
        return habits | {"repeat_rate": items.learned[_REPEAT_RATES][candidates]}

    def inputs_by_type(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        history = users.history
        rows = np.arange(len(users))[:, None]
        entries = picked(history.valued(np.arange(1, history.matrix.nnz + 1)), rows, candidates)  # 0 if it has none

        def own(values: np.ndarray, otherwise: float) -> np.ndarray:
            return np.append(otherwise, values)[entries]

        def of_each_user(mask: np.ndarray) -> np.ndarray:
            return np.bincount(history.users[mask], minlength=len(users))[:, None]

        inputs = {}
        for each, name in enumerate(TYPES):
            has = history.has(each)
            inputs[f"own_{name}"] = own(history.edge_values(COUNTS_OF[each]), 0)
            inputs[f"own_{name}_age"] = own(np.where(has, history.edge_values(AGES_OF[each]), np.nan), np.nan)
            inputs[f"user_{name}"] = of_each_user(has)
            if each != TARGET:  # whether this user's purchases go through that step at all
                with_both = of_each_user(has & history.has(TARGET))
                inputs[f"user_{name}_open"] = of_each_user(history.is_open(each))
                inputs[f"user_{name}_first"] = (with_both + 0.5) / (inputs["user_target"] + 1)
        return inputs

    def export_users(self, users: Users, items: Items) -> ExportColumns:
        scores = np.zeros(users.history.matrix.nnz, np.float32)
        for name in self.scorers(items):
            scores += np.float32(getattr(self.settings, name)) * _faded_events(self.settings, name, users.history).data
        return {"seen_score": users.history.valued(scores)}
