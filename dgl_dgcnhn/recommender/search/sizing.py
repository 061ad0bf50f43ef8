"""Before a `fit` begins: what its stages will cost, how much of the log it searches on, and whether it can be done."""

import math
import time
from dataclasses import replace

from dgl_dgcnhn.common.progress import quietly
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.sample import sample_of_users
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.limits import LARGEST_WHOLE_LOG
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import Costs, FitFolder, Plan
from dgl_dgcnhn.recommender.search.fit_search import VALIDATION_USERS, FitSearch, may_learn_a_ranker
from dgl_dgcnhn.recommender.search.forecast import SAMPLE_SHARE, Extent, Forecast, grown
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.search.runner import TrialRunner
from dgl_dgcnhn.recommender.search.stages import Budget
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.job import Start
from dgl_dgcnhn.trainer.training.trainer import Length
from dgl_dgcnhn.trainer.validation.topk import kernel_equals_a_sort

# Training pairs.
SAMPLE_PAIRS = 100_000, 3_000_000
_PROBE_PAIRS = 50_000, 300_000
_PROBED_SHARE = 0.02

_FEWEST_SAMPLED_USERS = 1000
_LARGEST_SAMPLE = 1 / 3  # of the log
_PROBED_USERS = 1000
_USERS_TO_LOAD_KERNELS = 50
_MOST_VALIDATION_USERS = 32_768
_FEWEST_VALIDATION_USERS = 1000
_USERS_FOR_A_VALIDATION_USER = 16
_SCORING_SHARE = 0.04  # of the time, at most, to score one trial
_SOLVES = 6  # of the terms and the baselines, in a short search
_TRIALS = 4
_OF_A_WHOLE_SEARCH = 0.5  # of the time. A short search that takes more is made on a sample
_MARGIN = 1.25


def _timed(search: FitSearch) -> None:
    """Fills in its costs, by doing once what a `fit` does often."""
    costs = search.plan.costs
    point = next(search.space.guesses())
    config = search.config_at(point)
    search.load_training_data()
    search.fit_terms(config)
    step = search.time_steps(point)
    start = time.perf_counter()
    embeddings = search.train(config, Start(Length(0.5 / search.space.steps(point))), "probe")
    costs.unit_of_storing = max(time.perf_counter() - start - step, 0) / search.space.values(point)
    if not search.validator.holdout.size:
        return
    start = time.perf_counter()
    search.scored(search.with_best_weights(config, embeddings, search.validator), embeddings)
    costs.around_a_trial = time.perf_counter() - start
    names = [name for name in baselines.available(search.log, search.dataset.repeats) if name != baselines.EASE]
    tuned = baselines.tune_all(names, search.log, search.on_a_sample, lambda: lambda done: done < 1)
    costs.baselines = sum(each.seconds for each in tuned.values())


def _probe(
    dataset: Dataset, plan: Plan, space: Space, run: RunFolder, runner: TrialRunner, of_sessions: bool
) -> tuple[Costs, Extent]:
    """Returns the costs on a few users, and how many those are. A first round on fewer only loads the kernels."""
    least, most = _PROBE_PAIRS
    probed = min(max(_PROBED_SHARE * space.size.pairs, least), most)
    if runner.world.device.type == "cpu":
        kernel_equals_a_sort(runner.world.device, 1, 1)  # to load it, since the first round ranks too few for it
    folder = FitFolder(run, run.scratch_probe)
    try:
        for pairs in (_USERS_TO_LOAD_KERNELS * space.size.degree, probed):
            sample = sample_of_users(dataset, int(pairs))
            small = replace(space.on_a_sample(sample), start=space.cheapest)
            own = replace(plan, minutes=None, costs=Costs(), validation_users=_PROBED_USERS)
            search = FitSearch(sample, own, folder, runner, Budget(own, 0), small, of_sessions)
            with quietly():
                _timed(search)
    finally:
        files.remove(run.scratch_probe)
    return own.costs, search.extent


def _short_search(forecast: Forecast, pairs: float) -> float:
    """Returns the seconds of a few solves and a few small trials, on that many of the pairs."""
    costs = forecast.plan.costs
    small = next(forecast.space.on_a_sample(forecast.dataset).guesses())
    on_all = _SOLVES * (costs.terms + costs.baselines) + _TRIALS * forecast.trial(small)
    return on_all * pairs / forecast.dataset.train.nnz


def _sample_range(space: Space) -> tuple[float, float]:
    """Returns the fewest pairs and the most. For a small log, the first is the larger."""
    fewest, most = SAMPLE_PAIRS
    return max(fewest, _FEWEST_SAMPLED_USERS * space.size.degree), min(most, _LARGEST_SAMPLE * space.size.pairs)


def _least_minutes(forecast: Forecast, spent: float) -> float:
    """Returns those of one trial of everything on the smallest sample, and of one cheapest model of the whole log."""
    costs = forecast.plan.costs
    fewest, most = _sample_range(forecast.space)
    search = _short_search(forecast, fewest) if fewest <= most else costs.baselines + costs.terms
    minutes = 0.0
    for _ in range(8):  # more time is also more users to test on, and more for the ranker
        assumed = replace(forecast, plan=replace(forecast.plan, minutes=max(minutes, 1e-3)))
        minutes = (spent + search + 2 * costs.partition + costs.terms + assumed.cheapest_model()) / 60
    return minutes


def _rounded_up(minutes: float) -> float:
    return math.ceil(minutes) if minutes > 2 else math.ceil(10 * minutes) / 10


def size_the_search(
    dataset: Dataset, plan: Plan, space: Space, run: RunFolder, runner: TrialRunner, of_sessions: bool, started: float,
    may_take_longer: bool,
) -> None:  # fmt: skip
    """Fills in the plan's costs, its validation users and its sample. Too few minutes are raised, or refused."""
    users, items, pairs, _ = space.size
    plan.validation_users = min(max(users // _USERS_FOR_A_VALIDATION_USER, VALIDATION_USERS), _MOST_VALIDATION_USERS)
    fewest_pairs, most_pairs = _sample_range(space)
    can_sample = fewest_pairs <= most_pairs and dataset.valid.nnz > 0
    if plan.minutes is None:
        plan.sample_pairs = int(most_pairs) if can_sample and pairs > LARGEST_WHOLE_LOG else 0
        return

    costs, probed = _probe(dataset, plan, space, run, runner, of_sessions)
    scoring_a_user = grown(costs, probed, Extent(pairs, items, 1)).around_a_trial
    in_time = int(_SCORING_SHARE * 60 * plan.minutes / max(scoring_a_user, 1e-9))
    plan.validation_users = min(plan.validation_users, max(in_time, _FEWEST_VALIDATION_USERS))
    plan.costs = grown(costs, probed, Extent(pairs, items, min(plan.validation_users, users)))
    forecast = Forecast(dataset, make_config(plan.settings()), space, plan, may_learn_a_ranker(plan))

    least = _least_minutes(forecast, time.perf_counter() - started)
    if least > plan.minutes and not may_take_longer:
        raise UserError(
            f"{plan.minutes:g} minutes are too few for a short search and the cheapest model of {pairs:,} pairs on "
            f"this machine. Use --minutes {_rounded_up(_MARGIN * least):g} or more."
        )
    if least > plan.minutes:
        plan.minutes = _rounded_up(_MARGIN * least)
    seconds = 60 * plan.minutes
    if can_sample and (pairs > LARGEST_WHOLE_LOG or _short_search(forecast, pairs) > _OF_A_WHOLE_SEARCH * seconds):
        affordable = SAMPLE_SHARE * (seconds - 60 * least) / _short_search(forecast, 1)
        plan.sample_pairs = int(min(max(affordable, fewest_pairs), most_pairs))
