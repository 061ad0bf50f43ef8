"""What a later log holds that no run has seen, so that it can judge them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.events import Events, read_sorted
from dgl_dgcnhn.data.joins import MOST, SOME, Join, check_join
from dgl_dgcnhn.data.later import later_config
from dgl_dgcnhn.data.pairs import COUNTS, COUNTS_OF, PLACE, SECONDS, TARGET, TYPE, Pairs
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.seen import is_covered
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.evaluation.next_event import as_fresh, last_apart
from dgl_dgcnhn.recommender.lists.query_users import with_fresh_events
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.validation.holdout import Holdout
from dgl_dgcnhn.trainer.validation.scorers import Users

# Without times, a log goes back over a run's own if it has this share of the run's events.
_MOST = 0.9


@dataclass(frozen=True)
class LaterLog:
    ids: dict[str, pa.Array]
    pairs: Events  # to be found: no model has seen them. They are under the numbers of `ids`
    told: Events | None  # if each user's next event is scored: those before it, in turn
    seen_events: int
    models: Sequence[StoredModel]
    seen_pairs: list[int]  # for each model
    is_test_split: list[bool]  # for each model: whether the pairs are those that its training held out

    def sizes(self) -> dict[str, int]:
        users = len(np.unique(self.pairs.users))
        items = len(np.unique(self.pairs.items))
        return {"users": users, "items": items, "pairs": len(self.pairs.users), "seen_events": self.seen_events}

    def _numbers(self, place: int, ntype: str) -> np.ndarray:
        return self.models[place].lookup[ntype].numbers(self.ids[ntype])

    def counts(self, place: int) -> dict[str, int]:
        """Returns how the log meets one of the models."""
        return {
            "unknown_users": int(np.sum(self._numbers(place, "user")[np.unique(self.pairs.users)] < 0)),
            "unknown_items": int(np.sum(self._numbers(place, "item")[np.unique(self.pairs.items)] < 0)),
            "seen_pairs": self.seen_pairs[place],
        }

    def holdout(self, place: int, ks: Iterable[int]) -> tuple[Holdout, torch.Tensor]:
        """Returns the log under one model's numbers, and its users' vectors. All models get the same users."""
        model = self.models[place]
        users = self._numbers(place, "user")
        items = self._numbers(place, "item")
        # An item that the model doesn't know gets a column past all of its own: it counts, and can't be listed.
        known = len(model.all_items)
        columns = np.where(items >= 0, items, known + np.arange(len(items)))[self.pairs.items]
        truth = csr_array((np.ones(len(columns), bool), (self.pairs.users, columns)), (len(users), known + len(items)))
        repeats = model.config.blend.repeats
        barred = model.barred(users, with_held_out=not (repeats or self.is_test_split[place]))
        history = model.history(users, with_order=True)
        degree = model.degree(users)
        vectors = model.vectors_of(users)
        if self.told:
            told = self.told[items[self.told.items] >= 0]
            fresh = as_fresh(told.users, items[told.items], history.matrix.shape, told.edge_data.get(TYPE))
            now = with_fresh_events(model, Users.of(vectors, history, cold=degree == 0), users, fresh)
            history = now.history
            degree = np.where(now.cold, 0, history.sizes)
            vectors = now.vectors
        holdout = Holdout.of(
            World(model.device),
            ks,
            history,
            truth,
            repeats=repeats,
            degree=degree,
            barred=barred,
            ids=users,
            attributes=model.attributes(users),
        )
        return replace(holdout, is_next_event=self.told is not None), vectors[torch.from_numpy(holdout.rows)]


def _check_joins(model: StoredModel, ids: dict[str, pa.Array], events: Events, next_event: bool) -> None:
    items = Join("the log", str(model.run.path), "item", MOST)
    users = items._replace(ntype="user", least=SOME, way_out=f"{items.way_out}, or for later sessions --next")
    for join, of_events in ((users._replace(least=None) if next_event else users, events.users), (items, events.items)):
        numbers = model.lookup[join.ntype].numbers(ids[join.ntype])
        check_join(join, ids[join.ntype].take(of_events), numbers[of_events], model.ids[join.ntype])


def _earlier_events(counts: np.ndarray, model: StoredModel, events: Events) -> np.ndarray:
    """Returns a mask of the events that a run was built on. `counts` has the run's own count of each one's pair."""
    if SECONDS in events.edge_data and "last_second" in model.run.summary:
        return (counts > 0) & is_covered(events.edge_data[SECONDS], model.run.summary)
    # Without a clock, a repeat shows itself as old only in a log that holds nothing new, or all of the run's.
    first = events.first
    place_in_pair = np.arange(len(first)) - np.flatnonzero(first)[np.cumsum(first) - 1]
    may_be_old = place_in_pair < counts
    stored = model.history(np.arange(len(model.ids["user"]))).edge_values(COUNTS).sum(dtype=np.float64)
    return may_be_old if may_be_old.all() or may_be_old.sum() >= _MOST * stored else np.zeros(len(first), bool)


def seen_by(model: StoredModel, ids: dict[str, pa.Array], events: Events, repeats: bool) -> tuple[np.ndarray, bool]:
    """Returns a mask of the events that the run has seen, and whether the others are its own test split."""
    users = model.lookup["user"].numbers(ids["user"])
    items = model.lookup["item"].numbers(ids["item"])[events.items]

    def values_in(pairs: Pairs, name: str = COUNTS) -> np.ndarray:
        return pairs.valued(pairs.edge_values(name))[events.users, items.clip(min=0)] * (items >= 0)

    history = model.history(users)
    counts = values_in(history)
    held_out = values_in(model.held_out(users)) > 0
    if held_out.all() and np.count_nonzero(events.is_first_target) == model.run.summary["splits"]["test"]:
        return np.zeros(len(items), bool), True
    seen = _earlier_events(counts, model, events) if repeats or history.has_types else counts > 0
    if history.has_types:
        was_bought = values_in(history, COUNTS_OF[TARGET]) > 0
        seen = np.where(events.is_target, was_bought & (seen | (not repeats)), seen)
    if held_out[~seen].all():
        return seen, True
    return seen if repeats else seen | held_out, False


def last_of_each_user(events: Events, is_known: np.ndarray, repeats: bool) -> tuple[Events, Events]:
    """Returns the last event of each user that is known or has earlier ones, and those earlier ones in turn."""
    events = events[np.lexsort((events.edge_data[PLACE], events.users))]
    last, before = last_apart(events.users, events.items, events.edge_data.get(TYPE), repeats)
    last &= (is_known | (np.bincount(events.users[before], minlength=len(is_known)) > 0))[events.users]
    return events[last], events[before]


def read_later_log(data: Any, models: Sequence[StoredModel], stated: Settings, next_event: bool = False) -> LaterLog:
    repeats = any(model.run.config.blend.repeats for model in models)
    has_clock = any("last_second" in model.run.summary for model in models)

    config = later_config(models[0].run.config.settings(), models[0].run.summary, stated)
    wanted = {"repeats": True, "wants_times": has_clock or next_event, "wants_order": next_event}
    events, _, ids = read_sorted(data, config.model_copy(update=wanted), reading := Reading())
    reading.announce()
    for model in () if make_config(stated).data.allow_unknown else models:
        _check_joins(model, ids, events, next_event)
    masks, is_test_split = zip(*(seen_by(model, ids, events, repeats) for model in models), strict=True)
    seen = np.any(masks, 0)
    if not events.is_target.any():
        raise UserError(
            f"No event of the log is of data.target_event={config.target_event}, so it can't judge the lists. "
            "Give a longer period."
        )
    if seen[events.is_target].all():
        path = models[int(np.argmax([mask.sum() for mask in masks]))].run.path
        raise UserError(
            f"The log holds only events that {path} has seen, so it can't judge the lists. "
            "Give what the users did after the run's data ends."
        )
    seen_pairs = [int(np.count_nonzero(events[mask].first)) for mask in masks]
    unseen = events[~seen]
    is_known = np.any([model.lookup["user"].numbers(ids["user"]) >= 0 for model in models], 0)
    pairs, told = last_of_each_user(unseen, is_known, repeats) if next_event else (unseen[unseen.is_first_target], None)
    if not len(pairs.users):
        raise UserError("No user of the log has an event before its last. Give a log with several events of each user.")
    return LaterLog(ids, pairs, told, int(seen.sum()), models, seen_pairs, list(is_test_split))
