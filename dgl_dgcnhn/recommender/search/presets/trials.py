"""The stages of a `fit` that train: where the trials start, the trials, and which of them wins."""

import logging
import math
import time
from dataclasses import replace
from functools import partial

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import OutOfMemory, UserError, explaining_memory
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.evaluation.compare import clearly_better
from dgl_dgcnhn.recommender.records.search import StageResult, Trial
from dgl_dgcnhn.recommender.search.fit_search import FEWEST_USERS, FitSearch
from dgl_dgcnhn.recommender.search.presets.term_settings import keeps
from dgl_dgcnhn.recommender.search.stages import score_of, whole
from dgl_dgcnhn.recommender.search.weights import choose_weights
from dgl_dgcnhn.recommender.settings import Config, in_blend, make_config
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start
from dgl_dgcnhn.trainer.training.trainer import Length, fine_tuning

log = logging.getLogger(__name__)

_CLEAR_WIN = 2  # standard errors, for a baseline to be served
_NEARLY = 0.97
_TRIALS_FOR_NO_USE = 2
# A trial that differs from the best only in these fine-tunes its weights, for this share of its steps.
_CHANGED_ON_THE_WAY = {
    f"train.{name}" for name in ("l2", "user_power", "strength", "negatives", "epochs", "attention_gradient")
}
_FINE_TUNING_SHARE = 0.3
_FEW_TRIALS = 3
# Any other is dropped after this share of its steps, if it then has under that share of the best score.
_EARLY_SHARE = 0.35
_HOPELESS = 0.96
_CHEAPER_START = "Time or memory ran short, so the search began with a cheaper model than it would have."


def first_guess(search: FitSearch) -> StageResult:
    """Finds the best guess that fits the memory and the time, or else the cheapest."""
    if search.can_validate:
        search.time_ranking()
    space = search.space
    costs = search.plan.costs
    guesses = list(space.guesses())
    warm = search.can_validate
    for point in guesses:
        config = search.changed(search.config, space.settings(point))
        try:
            search.runner.check_memory(config)
            # Each guess that seems to fit is timed anew, since what a saving is worth depends on the machine.
            if search.budget.seconds < math.inf and (not costs.unit_of_work or search.affordable(point, warm)):
                costs.unit_of_work = search.runner.step_seconds(config) * space.steps(point) / space.work(point)
        except UserError:
            if point is guesses[-1]:
                raise
            continue
        # Refits from scratch are a little better, and are worth their time once some further trials fit too.
        warm = search.can_validate and not search.affordable(point, False, 1 + _FEW_TRIALS * _FINE_TUNING_SHARE)
        if search.affordable(point, warm):
            if point is not guesses[0]:
                search.note(_CHEAPER_START)
            return StageResult(start=point, warm_refits=warm)
    search.note(
        "Time ran short: even the cheapest model may take longer than it allows. Raise --minutes.", logging.WARNING
    )
    return StageResult(start=guesses[-1], warm_refits=warm)


def _weights_for_new_items(search: FitSearch, config: Config, embeddings: Embeddings) -> Settings | None:
    """Returns the weights that best find what is new to a user, where lists may also hold what it has."""
    holdout = search.validator.holdout
    if not holdout.repeats:
        return None
    truth = holdout.truth > holdout.history.matrix
    has_some = np.diff(truth.indptr) > 0
    if has_some.sum() < FEWEST_USERS:
        return None
    validator = replace(search.validator, holdout=replace(holdout, truth=truth, repeats=False).only(has_some))
    model = search.model(config.changed({"blend.own": 0}), embeddings)
    return choose_weights(model, search.fixed, validator)


def _parent(search: FitSearch, point: Point) -> Trial | None:
    """Returns the best trial, if the point can be a fine-tuning of its weights."""
    best = max(search.plan.trials, key=score_of, default=None)
    if best is None or not search.folder.embeddings(best.number).exists() or "train.epochs" in search.plan.stated:
        return None
    changed = {key for key in point if point[key] != best.point[key]}
    is_shorter = point["train.epochs"] < best.point["train.epochs"]
    return best if changed <= _CHANGED_ON_THE_WAY and not is_shorter else None


def _steps_after(parent: Trial | None, point: Point) -> float:
    """Returns the share of the point's steps that its trial takes."""
    return max(_FINE_TUNING_SHARE, 1 - parent.point["train.epochs"] / point["train.epochs"]) if parent else 1


def _stretches(search: FitSearch, number: int, point: Point, parent: Trial | None) -> list[tuple[Start, int | str]]:
    """Returns each training's start, and the name of its embeddings. A later one from scratch is scored on the way."""
    kept = search.folder.embeddings
    if parent:
        return [(Start(fine_tuning(_steps_after(parent, point)), embeddings=kept(parent.number)), number)]
    if not search.plan.trials or "train.epochs" in search.plan.stated:
        return [(FROM_SCRATCH, number)]
    early = f"{number}-early"
    return [(Start(Length(_EARLY_SHARE)), early), (Start(Length(1 - _EARLY_SHARE), embeddings=kept(early)), number)]


def _trial(search: FitSearch, number: int, point: Point) -> Trial:
    """Trains at that point, and chooses the blend's weights for its embeddings."""
    plan = search.plan
    validator = search.validator
    all_terms = search.with_all_terms(search.changed(search.config, search.space.settings(point)))
    parent = _parent(search, point)
    epochs = parent.epochs or 0 if parent else 0
    started = time.perf_counter()
    for start, name in _stretches(search, number, point, parent):
        begun = time.perf_counter()
        embeddings = search.train(all_terms, start, name)
        trained = time.perf_counter()
        epochs += start.length.steps * search.space.recipe(point).epochs
        config = search.with_best_weights(all_terms, embeddings, validator)
        outcome = validator.holdout.rank(search.model(config, embeddings), items=validator.items)
        results = outcome.values(search.metrics).mean(1)
        if results.mean() < _HOPELESS * max(map(score_of, plan.trials), default=0):
            break
    search.folder.write_results(number, results)
    if "new_only" not in search.fixed and (of_new_items := _weights_for_new_items(search, all_terms, embeddings)):
        config = config.changed({"blend.new_only": of_new_items})
    if not plan.trials:  # the others' stretches are too short to tell
        plan.costs.unit_of_work = (trained - begun) / search.space.work(point)
    plan.costs.around_a_trial = time.perf_counter() - trained
    seconds = time.perf_counter() - started
    return Trial(number, point, whole(config), float(results.mean()), seconds, validator.holdout.score(outcome), epochs)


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
        config = search.changed(search.config, search.space.settings(point))
        return Trial(number, point, whole(config), None, time.perf_counter() - start)
    search.note(_CHEAPER_START)
    return _attempt(search, number, guesses[guesses.index(point) + 1])


def _tied(search: FitSearch) -> list[Trial]:
    """Returns the trials that ran to their end, and that validation can't tell from the best."""
    trials = [trial for trial in search.plan.trials if trial.score is not None]
    best = search.folder.results(max(trials, key=score_of).number)
    ended = [trial for trial in trials if search.folder.embeddings(trial.number).exists()] or trials
    return [trial for trial in ended if not clearly_better(best, search.folder.results(trial.number))] or trials


def run_trials(search: FitSearch) -> StageResult:
    """Finds the simplest trial that validation can't tell from the best."""
    plan = search.plan

    def points() -> "filter[Point]":
        if plan.trials:
            search.folder.keep_embeddings_of(*(trial.number for trial in _tied(search)))
        offered = search.next_points(search.space.axes, exhaustive=False)
        unused = sum(trial.settings.get("blend.embeddings") == 0 for trial in plan.trials)
        if unused == len(plan.trials) >= _TRIALS_FOR_NO_USE and plan.most_trials is None:
            log.info("The graph's vectors add nothing to the other terms, so there are no more trials.")
            offered = iter(())
        return filter(
            lambda point: (
                not plan.trials
                or search.affordable(point, plan.results["warm_refits"], _steps_after(_parent(search, point), point))
            ),
            offered,
        )

    def cost(trial: Trial) -> tuple[float, float, float]:
        return search.space.work(trial.point), trial.point["train.strength"], -score_of(trial)

    search.run_trials(points, partial(_attempt, search))
    return StageResult(winner=min(_tied(search), key=cost).number)


def take_the_best(search: FitSearch) -> StageResult:
    """Takes the winning trial, or its network under the blend of a baseline that beats it beyond doubt."""
    results = search.plan.results
    winner = search.plan.trials[results["winner"]]
    name, score = max(results["baseline_scores"].items(), key=lambda entry: entry[1])
    # Its score is of a sample of the users.
    if score > _NEARLY * score_of(winner) and keeps(results["baselines"][name], search.fixed):
        blend = in_blend(Blend.of(results["baselines"][name]).settings())
        config = search.changed(make_config(winner.settings), blend)
        if clearly_better(
            search.validator(search.model(config, None)), search.folder.results(winner.number), _CLEAR_WIN
        ):
            log.info(
                f"Serving {name}, which clearly beats every trial. "
                f"Trial {winner.number + 1}'s embeddings are stored too."
            )
            return StageResult(best=whole(config), served_baseline=name)
    log.info("Taking trial %d, the simplest that validation can't tell from the best.", winner.number + 1)
    return StageResult(best=winner.settings, served_baseline=None)
