"""Whether an update's candidate is worse than the served model. Both answer the same questions about the same users."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dgl_dgcnhn.data.events import Events
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.evaluation.compare import Result, against, clearly_better, tested, what_is_judged
from dgl_dgcnhn.recommender.evaluation.later_log import LaterLog, last_of_each_user
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.nightly.newer_data import NewerData
from dgl_dgcnhn.recommender.records.runs import Tested
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.run_folder import Scores
from dgl_dgcnhn.trainer.validation.holdout import Holdout

_FEWEST_USERS = 10
_MOST_SESSIONS = 4096
_OLD_USERS = 512
_CLEAR = 2  # standard errors
# A candidate has had few steps, and with very many users any small loss is clear. So a loss counts only past a margin.
_MARGIN = 0.1
_MARGIN_ON_OLD_EVENTS = 0.5  # of which each model has learned some by heart

Asked = tuple[Holdout, torch.Tensor]  # of one model: the users under its numbers, and their vectors


class _Question(NamedTuple):
    whom: str  # as in "on 30 ..."
    of_models: list[Asked]  # the served one, and the candidate
    is_unseen: bool = True  # whether neither has seen the answers


@dataclass(frozen=True)
class Judgement:
    why: str
    is_sound: bool
    users: int = 0
    served: Scores | None = None
    candidate: Scores | None = None
    tested: Tested | None = None  # if that was on events that the candidate has not seen


def _of_later_events(newer: NewerData, models: list[StoredModel], pairs: Events, told: Events | None) -> list[Asked]:
    later = LaterLog(newer.ids, pairs, told, 0, models, [0, 0], [False, False])
    asked = [later.holdout(place, models[1].config.eval.all_k) for place in (0, 1)]
    known = asked[0][0].degree > 0
    return [(holdout.only(known), vectors[torch.from_numpy(known)]) for holdout, vectors in asked]


def _of_old_events(models: list[StoredModel]) -> list[Asked]:
    """Returns some served users, each with one of its items taken from its history, to be found again."""
    served, candidate = models
    everyone = np.arange(len(served.ids["user"]))
    targets = Pairs(served.history(everyone).targets)
    users = np.flatnonzero((served.degree(everyone) > 1) & (targets.sizes > 0))
    users = np.sort(np.random.default_rng(0).permutation(users)[:_OLD_USERS])
    places = targets.matrix.indptr[users] + np.random.default_rng(0).integers(targets.sizes[users])
    items = targets.matrix.indices[places]
    renumbered = [candidate.lookup[t].numbers(served.ids[t].take(x)) for t, x in (("user", users), ("item", items))]
    in_both = np.minimum(*renumbered) >= 0
    asked = []
    for model, (own_users, own_items) in zip(models, ((users, items), renumbered), strict=True):
        history = model.history(own_users[in_both], with_order=True)
        truth = Pairs.of_rows(np.arange(in_both.sum() + 1), own_items[in_both], len(model.all_items)).matrix
        rest = history.where(~history.among(truth))
        holdout = Holdout.of(World(model.device), candidate.config.eval.all_k, rest, truth)
        asked.append((holdout, model.vectors_of(own_users[in_both])))
    return asked


def _of_new_events(newer: NewerData, models: list[StoredModel]) -> Iterator[_Question]:
    """Known users are a question of their own, so that a flood of new accounts can't vouch for itself."""
    latest = newer.latest
    is_known = models[0].degree(models[0].lookup["user"].numbers(newer.ids["user"])) > 0
    of_known = latest[is_known[latest.users] & latest.is_first_target]
    if len(of_known.users):
        yield _Question("users' latest events", _of_later_events(newer, models, of_known, None))
    # A user that the candidate knows would have its first events twice there, and never in the served model.
    is_new = models[1].degree(models[1].lookup["user"].numbers(newer.ids["user"])) == 0
    sessions = np.flatnonzero(is_new & ~is_known & (np.bincount(latest.users, minlength=len(is_new)) > 1))
    sample = np.random.default_rng(0).permutation(sessions)[:_MOST_SESSIONS]
    if len(sample):
        events = latest[np.isin(latest.users, sample)]
        last, before = last_of_each_user(events, is_known, models[1].config.blend.repeats)
        if len(last.users):
            yield _Question("new sessions' next items", _of_later_events(newer, models, last, before))


def _judged(question: _Question, models: list[StoredModel]) -> Judgement | None:
    """Returns none if the users are too few, or neither model finds anything."""
    if question.of_models[0][0].size < _FEWEST_USERS:
        return None
    k = models[1].config.eval.monitor_k
    holdouts = [holdout for holdout, _ in question.of_models]
    outcomes = [x.rank(model.exact, vectors) for model, (x, vectors) in zip(models, question.of_models, strict=True)]
    theirs, ours = (Result.of(holdout, outcome, k) for holdout, outcome in zip(holdouts, outcomes, strict=True))
    if not (theirs.per_user.any() or ours.per_user.any()):
        return None
    comparison = against(ours, theirs, "the model before", k)
    margin = _MARGIN if question.is_unseen else _MARGIN_ON_OLD_EVENTS
    is_worse = clearly_better((1 - margin) * theirs.per_user.mean(1), ours.per_user.mean(1), _CLEAR)
    found = tested(holdouts[1], outcomes[1], models[1].items.successes) if question.is_unseen else None
    if found:
        found["comparison"] = comparison.copy()
        found["comparison"]["verdict"] += f" {what_is_judged(holdouts[1])}"
    why = f"on {holdouts[0].size:,} {question.whom}, {comparison['verdict']}"
    return Judgement(why, not is_worse, holdouts[0].size, theirs.scores, ours.scores, found)


def judge(served: StoredModel, candidate: StoredModel, newer: NewerData) -> Judgement:
    """Returns the first comparison that the candidate loses, or else the one on the most users."""
    models = [served, candidate]
    judgements = [found for question in _of_new_events(newer, models) if (found := _judged(question, models))]
    if not judgements:
        old = _Question("users' earlier items, since the new events tell too little", _of_old_events(models), False)
        return _judged(old, models) or Judgement(
            "the models can't be compared, since too few users have events.", False
        )
    return next((each for each in judgements if not each.is_sound), max(judgements, key=lambda each: each.users))
