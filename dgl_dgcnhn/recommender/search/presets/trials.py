"""The stages of a `fit` that train: where the trials start, the trials, and which of them wins."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import OutOfMemory, StoreError, UserError, explaining_memory
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.evaluation.compare import clearly_better
from dgl_dgcnhn.recommender.records.search import StageResult, Trial
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import FEWEST_USERS
from dgl_dgcnhn.recommender.search.presets.term_settings import keeps
from dgl_dgcnhn.recommender.search.runner import Job
from dgl_dgcnhn.recommender.search.stages import score_of, whole
from dgl_dgcnhn.recommender.search.weights import choose_weights
from dgl_dgcnhn.recommender.settings import Config, in_blend, make_config
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.recommender.terms.own import Own
from dgl_dgcnhn.storage import files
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
_CHEAPER_START = "Time or memory ran short, so the first trial is of a cheaper model than it would have been."


def _largest_affordable(search: FitSearch) -> StageResult:
    """Returns the best guess that fits the memory and the time, or else the cheapest."""
    guesses = list(search.space.guesses())
    has_one_trial = bool(search.plan.sample_pairs)
    warm = search.can_validate
    for point in guesses:
        try:
            search.runner.check_memory(search.config_at(point))
            # Each guess that seems to fit is timed anew, since what a saving is worth depends on the machine.
            if search.budget.seconds < math.inf and (search.affordable(point, warm) or point is guesses[-1]):
                search.time_steps(point)
        except UserError:
            if point is guesses[-1]:
                raise
            continue
        # Refits from scratch are a little better, and are worth their time once some further trials fit too.
        if not has_one_trial:
            warm = search.can_validate and not search.affordable(point, False, 1 + _FEW_TRIALS * _FINE_TUNING_SHARE)
        if search.affordable(point, warm):
            if point is not guesses[0] and search.whole is search:
                search.note(_CHEAPER_START)
            longer = search.space.longer(point) if has_one_trial and search.budget.seconds < math.inf else []
            return StageResult(start=next((x for x in longer if search.affordable(x, warm)), point), warm_refits=warm)
    if search.whole is search:
        search.note("Even the cheapest model may not be ready in time. Raise --minutes for a better one.")
    return StageResult(start=guesses[-1], warm_refits=warm)


def first_guess(search: FitSearch) -> StageResult:
    """Finds where the trials start. A log that was searched on a sample gets one trial, as large as can be."""
    if found := search.folder.of_the_sample.plan() if search.plan.sample_pairs else None:
        search.space.start_from(found.results["start"], found.winner.point)
    search.load_training_data()
    return _largest_affordable(search)


def _weights_for_new_items(search: FitSearch, config: Config, embeddings: Embeddings) -> Settings | None:
    """Returns the weights that best find what is new to a user, where lists may also hold what it has."""
    holdout = search.validator.holdout
    if not (holdout.repeats or search.dataset.target):
        return None
    validator = search.validator.of_new_items()
    if validator.holdout.size < FEWEST_USERS:
        return None
    model = search.model(config.changed(in_blend(dict.fromkeys(Own.weights, 0))), embeddings)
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


def _trained_ahead(search: FitSearch, number: int, point: Point) -> bool:
    """Where ranks train side by side, trains that trial with those that follow if it loses, unless that is done."""

    def origin(point: Point) -> tuple[Point, int | None]:
        parent = _parent(search, point)
        return point, parent.number if parent else None

    def jobs(number: int, point: Point) -> list[Job]:
        stretches = _stretches(search, number, point, _parent(search, point))
        return [search.job(search.config_at(point), start, name) for start, name in stretches]

    if search.ahead.pop(number, None) == origin(point):
        return True
    search.ahead.clear()
    points = [point]
    most = min(search.runner.side_by_side, (search.plan.most_trials or math.inf) - len(search.plan.trials))
    while search.plan.trials and len(points) < most and (following := next(_offered(search, points), None)):
        points.append(following)
    if len(points) == 1:
        return False
    log.info(f"Training {len(points)} trials side by side.")
    search.runner.train_side_by_side([jobs(*each) for each in enumerate(points, number)])
    search.ahead.update(enumerate(map(origin, points[1:]), number + 1))
    return True


def _trial(search: FitSearch, number: int, point: Point) -> Trial:
    """Trains at that point, and chooses the blend's weights for its embeddings."""
    plan = search.plan
    validator = search.validator
    all_terms = search.config_at(point)
    parent = _parent(search, point)
    epochs = parent.epochs or 0 if parent else 0
    started = time.perf_counter()
    if search.whole is search:
        search.announce_memory(all_terms)
    is_trained = _trained_ahead(search, number, point)
    for start, name in _stretches(search, number, point, parent):
        begun = time.perf_counter()
        is_stored = is_trained and search.folder.embeddings(name).exists()
        embeddings = search.stored(name) if is_stored else search.train(all_terms, start, name)
        trained = time.perf_counter()
        epochs += start.length.steps * search.space.recipe(point).epochs
        config = search.with_best_weights(all_terms, embeddings, validator)
        outcome = search.scored(config, embeddings)
        results = outcome.values(search.metrics).mean(1)
        if name != number and results.mean() < _HOPELESS * max(map(score_of, plan.trials)):
            files.remove(search.folder.embeddings(number))  # which may have been trained ahead
            break
    search.folder.write_results(number, results)
    if "new_only" not in search.fixed and (of_new_items := _weights_for_new_items(search, all_terms, embeddings)):
        config = config.changed({"blend.new_only": of_new_items})
    if not plan.trials:  # the others' stretches are too short to tell
        steps = max(trained - begun - search.forecast.tables(point), (trained - begun) / 2)
        plan.costs.unit_of_work = steps / search.space.work(point)
    scoring = time.perf_counter() - trained  # which varies, so the mean counts
    plan.costs.around_a_trial += (scoring - plan.costs.around_a_trial) / (len(plan.trials) + 1)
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
        if isinstance(error, StoreError) or not (search.plan.trials or can_fall_back):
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


def _offered(search: FitSearch, losing: Sequence[Point] = ()) -> Iterator[Point]:
    """Yields the points for which there is time, the most promising first."""
    plan = search.plan
    if plan.sample_pairs and plan.trials:
        return
    for point in search.next_points(search.space.axes, False, losing):
        share = _steps_after(_parent(search, point), point)
        if not plan.trials or search.affordable(point, plan.results["warm_refits"], share):
            yield point


def run_trials(search: FitSearch) -> StageResult:
    """Finds the simplest trial that validation can't tell from the best."""
    plan = search.plan
    search.load_training_data()

    def points() -> Iterator[Point]:
        if plan.trials:
            search.folder.keep_embeddings_of(*(trial.number for trial in _tied(search)), ahead=search.ahead)
        unused = sum(trial.settings.get("blend.embeddings") == 0 for trial in plan.trials)
        if unused == len(plan.trials) >= _TRIALS_FOR_NO_USE and plan.most_trials is None:
            log.info("The graph's vectors add nothing to the other terms, so there are no more trials.")
            return iter(())
        return _offered(search)

    def cost(trial: Trial) -> tuple[float, float, float]:
        return search.space.work(trial.point), trial.point["train.strength"], -score_of(trial)

    search.run_trials(points, partial(_attempt, search))
    return StageResult(winner=min(_tied(search), key=cost).number)


def take_the_best(search: FitSearch) -> StageResult:
    """Takes the winning trial, or its network under the blend of a baseline that beats it beyond doubt."""
    results = search.plan.results
    winner = search.plan.winner
    name, score = max(results["baseline_scores"].items(), key=lambda entry: entry[1])
    # Its score is of fewer users, and after a search on a sample, of that sample.
    rival = (search.folder.of_the_sample.plan() if search.plan.sample_pairs else None) or search.plan
    if score > _NEARLY * score_of(rival.winner) and keeps(results["baselines"][name], search.fixed):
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
    if not search.plan.sample_pairs:
        log.info("Taking trial %d, the simplest that validation can't tell from the best.", winner.number + 1)
    return StageResult(best=winner.settings, served_baseline=None)
