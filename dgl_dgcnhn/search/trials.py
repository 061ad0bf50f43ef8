"""The stages of a `fit` that train: where the trials start, the trials, and which of them wins."""

import logging
import math
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from dgl_dgcnhn.common.climbing import Point
from dgl_dgcnhn.config import Settings, make_blend
from dgl_dgcnhn.errors import OutOfMemory, UserError, explaining_memory
from dgl_dgcnhn.evaluation.holdout import Outcome
from dgl_dgcnhn.evaluation.validator import clearly_better
from dgl_dgcnhn.recommend.blend import Blend, learn_items
from dgl_dgcnhn.search.fit_search import FEWEST_USERS, WEIGHT_NAMES, FitSearch, in_blend
from dgl_dgcnhn.search.runner import Stretch
from dgl_dgcnhn.search.stages import score_of
from dgl_dgcnhn.search.term_settings import keeps
from dgl_dgcnhn.search.weights import choose_weights
from dgl_dgcnhn.store.search import Trial
from dgl_dgcnhn.terms.scorers import DotProduct, Scorer
from dgl_dgcnhn.terms.term import Items
from dgl_dgcnhn.training.trainer import Length, going_on

log = logging.getLogger(__name__)

_CLEAR_WIN = 2  # standard errors, for a baseline to be served
_NEARLY = 0.97
_TRIALS_FOR_NO_USE = 2
# A trial that differs from the best only in these goes on from its weights, for this share of its steps.
_CHANGED_ON_THE_WAY = {
    f"train.{name}" for name in ("l2", "user_power", "strength", "negatives", "epochs", "attention_gradient")
}
_FURTHER_SHARE = 0.3
_FEW_TRIALS = 3
# Any other is dropped after this share of its steps, if it then has under that share of the best score.
_EARLY_SHARE = 0.35
_HOPELESS = 0.96
_CHEAPER_START = "Time or memory ran short, so the search began with a cheaper model than it would have."


def first_guess(search: FitSearch) -> Point:
    """Returns the best guess that fits the memory and the time, or else the cheapest."""
    if search.can_validate:
        search.time_ranking()
    space = search.space
    costs = search.plan.costs
    guesses = list(space.guesses())
    search.plan.warm_refits = search.can_validate
    for point in guesses:
        config = search.config(space.settings(point))
        try:
            search.runner.check_memory(config)
            # Each guess that seems to fit is timed anew, since what a saving is worth depends on the machine.
            if search.budget.seconds < math.inf and (not costs.unit_of_work or search.affordable(point)):
                costs.unit_of_work = search.runner.step_seconds(config) * space.steps(point) / space.work(point)
        except UserError:
            if point is guesses[-1]:
                raise
            continue
        # Refits from scratch are a little better, and are worth their time once some further trials fit too.
        search.plan.warm_refits = False
        search.plan.warm_refits = search.can_validate and not search.affordable(point, 1 + _FEW_TRIALS * _FURTHER_SHARE)
        if search.affordable(point):
            if point is not guesses[0]:
                search.note(_CHEAPER_START)
            return point
    search.note(
        "Time ran short: even the cheapest model may take longer than it allows. Raise --minutes.", logging.WARNING
    )
    return guesses[-1]


def _weights_for_new_items(search: FitSearch, scorers: dict[str, Scorer], vectors: torch.Tensor) -> Settings | None:
    """Returns the weights that best find what is new to a user, where lists may also hold what it has."""
    holdout = search.validator.holdout
    if not holdout.repeats:
        return None
    truth = holdout.truth > holdout.history.matrix
    has_some = np.diff(truth.indptr) > 0
    if has_some.sum() < FEWEST_USERS:
        return None
    validator = replace(search.validator, holdout=replace(holdout, truth=truth, repeats=False).only(has_some))
    others = {name: scorer for name, scorer in scorers.items() if name != "own"}
    fixed = {name: value for name, value in search.fixed.items() if name != "own"}
    return choose_weights(others, fixed, validator, vectors[has_some], search.log.has_times)


def _parent(search: FitSearch, point: Point) -> Trial | None:
    """Returns the best trial, if the point can go on from its weights."""
    best = max(search.plan.trials, key=score_of, default=None)
    if best is None or best.epochs is None or "train.epochs" in search.plan.stated:
        return None
    changed = {key for key in point if point[key] != best.point[key]}
    is_shorter = point["train.epochs"] < best.point["train.epochs"]
    return best if changed <= _CHANGED_ON_THE_WAY and not is_shorter else None


def _steps_after(parent: Trial | None, point: Point) -> float:
    """Returns the share of the point's steps that its trial takes."""
    return max(_FURTHER_SHARE, 1 - parent.point["train.epochs"] / point["train.epochs"]) if parent else 1


def _weighed(
    search: FitSearch, users: torch.Tensor, items: torch.Tensor
) -> tuple[dict[str, Scorer], Settings, Outcome]:
    """Returns the scorers with those vectors, their best weights, and how those do."""
    terms = search.terms
    items[torch.from_numpy(terms.items.new)] = 0  # how new items are scored is chosen afterwards
    blend = Blend(terms.settings, terms.items, {"embeddings": DotProduct.of(items)})
    scorers = search.weighed(blend) | {"embeddings": blend.scorers["embeddings"]}
    weights = choose_weights(scorers, search.fixed, search.validator, users, search.log.has_times)
    return (
        scorers,
        weights,
        search.validator.holdout.rank(blend.changed(**dict.fromkeys(WEIGHT_NAMES, 0) | weights), users),
    )


def _stretches(search: FitSearch, number: int, point: Point, parent: Trial | None) -> list[Stretch]:
    """A later trial that starts from scratch is scored once on the way."""
    rows = search.folder.rows_file(number)
    if parent:
        return [Stretch(going_on(_steps_after(parent, point)), search.folder.rows_file(parent.number), rows)]
    if not search.plan.trials or "train.epochs" in search.plan.stated:
        return [Stretch(end=rows)]
    early = search.folder.rows_file(f"{number}-early")
    return [Stretch(Length(_EARLY_SHARE), end=early), Stretch(Length(1 - _EARLY_SHARE), early, rows)]


def _trial(search: FitSearch, number: int, point: Point) -> Trial:
    """Trains at that point, and chooses the blend's weights for its vectors."""
    plan = search.plan
    holdout = search.validator.holdout
    settings = search.space.settings(point)
    config = search.config(settings)
    parent = _parent(search, point)
    epochs = parent.epochs or 0 if parent else 0
    start = time.perf_counter()
    for stretch in _stretches(search, number, point, parent):
        begun = time.perf_counter()
        users, items = search.vectors(config, holdout, stretch)
        trained = time.perf_counter()
        epochs += stretch.length.steps * config.train.epochs
        scorers, weights, outcome = _weighed(search, users, items)
        results = outcome.values(search.metrics).mean(1)
        if results.mean() < _HOPELESS * max(map(score_of, plan.trials), default=0):
            break
    search.folder.write_results(number, results)
    if "new_only" not in search.fixed and (of_new_items := _weights_for_new_items(search, scorers, users)):
        settings["blend.new_only"] = of_new_items

    if not plan.trials:  # the others' stretches are too short to tell
        plan.costs.unit_of_work = (trained - begun) / search.space.work(point)
    plan.costs.around_a_trial = time.perf_counter() - trained
    settings |= in_blend(weights)
    seconds = time.perf_counter() - start
    return Trial(number, point, settings, float(results.mean()), seconds, holdout.score(outcome), epochs)


def _attempt(search: FitSearch, number: int, point: Point) -> Trial:
    """Returns the trial, without a score if it fails. The first must succeed, and so falls back on cheaper guesses."""
    start = time.perf_counter()
    try:
        with explaining_memory():
            return _trial(search, number, point)
    except UserError as error:  # it diverged, or needs too much memory
        guesses = list(search.space.guesses())
        can_fall_back = isinstance(error, OutOfMemory) and point in guesses[:-1]
        if not (search.plan.trials or can_fall_back):
            raise
        log.info("%s", error)
    if search.plan.trials:
        return Trial(number, point, search.space.settings(point), None, time.perf_counter() - start)
    search.note(_CHEAPER_START)
    search.plan.start = guesses[guesses.index(point) + 1]
    return _attempt(search, number, search.plan.start)


def _tied(search: FitSearch) -> list[Trial]:
    """Returns the trials that ran to their end, and that validation can't tell from the best."""
    trials = [trial for trial in search.plan.trials if trial.score is not None]
    best = search.folder.results(max(trials, key=score_of).number)
    whole = [x for x in trials if x.epochs is None or search.folder.rows_file(x.number).exists()] or trials
    return [trial for trial in whole if not clearly_better(best, search.folder.results(trial.number))] or trials


def run_trials(search: FitSearch) -> int:
    """Returns the number of the simplest trial that validation can't tell from the best."""
    plan = search.plan

    def points() -> "filter[Point]":
        if plan.trials:
            search.folder.keep_rows_of(*(trial.number for trial in _tied(search)))
        offered = search.next_points(search.space.axes, exhaustive=False)
        unused = sum(trial.settings.get("blend.embeddings") == 0 for trial in plan.trials)
        if unused == len(plan.trials) >= _TRIALS_FOR_NO_USE and plan.most_trials is None:
            log.info("The graph's vectors add nothing to the other terms, so there are no more trials.")
            offered = iter(())
        return filter(
            lambda point: not plan.trials or search.affordable(point, _steps_after(_parent(search, point), point)),
            offered,
        )

    def cost(trial: Trial) -> tuple[float, float, float]:
        return search.space.work(trial.point), trial.point["train.strength"], -score_of(trial)

    search.run_trials(points, partial(_attempt, search))
    return min(_tied(search), key=cost).number


def _clear_baseline(search: FitSearch, winner: Trial) -> str | None:
    """Returns a baseline that beats the winner beyond doubt, in the form in which it would be served."""
    plan = search.plan
    assert plan.baselines is not None
    name = max(plan.baselines, key=plan.baseline_scores.__getitem__)
    # Its score is of a sample of the users.
    if plan.baseline_scores[name] <= _NEARLY * score_of(winner) or not keeps(plan.baselines[name], search.fixed):
        return None
    settings = make_blend(plan.baselines[name])
    theirs = search.validator(
        Blend(settings, Items(search.log.degree, None, learn_items(search.log, settings).learned))
    )
    return name if clearly_better(theirs, search.folder.results(winner.number), _CLEAR_WIN) else None


def take_the_best(search: FitSearch) -> Settings:
    """Returns the settings of the winning trial, or its network under the blend of a clearly better baseline."""
    plan = search.plan
    assert plan.winner is not None and plan.baselines is not None
    winner = plan.trials[plan.winner]
    plan.served_baseline = _clear_baseline(search, winner)
    if plan.served_baseline:
        log.info(
            f"Serving {plan.served_baseline}, which clearly beats every trial. "
            f"Trial {winner.number + 1}'s embeddings are stored too."
        )
        return winner.settings | in_blend(dict(make_blend(plan.baselines[plan.served_baseline])))
    log.info("Taking trial %d, the simplest that validation can't tell from the best.", winner.number + 1)
    return in_blend((plan.neighbours or {}) | (plan.encoder or {})) | winner.settings
