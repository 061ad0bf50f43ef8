"""The stages of a `fit` that search on a sample of a large log's users, and carry the settings over to all of it."""

import logging
import math
import time
from dataclasses import replace

from dgl_dgcnhn.data.sample import sample_of_users
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.records.search import StageResult
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import SAMPLE_SHARE, grown
from dgl_dgcnhn.recommender.search.presets.term_settings import tune_baselines, tune_terms
from dgl_dgcnhn.recommender.search.presets.trials import first_guess, run_trials
from dgl_dgcnhn.recommender.search.stages import Budget, Stage, whole
from dgl_dgcnhn.recommender.settings import make_config

log = logging.getLogger(__name__)

_FEWEST_TRIALS = 6  # for which the first should leave time
_MOST_FOR_THE_TERMS = 0.5  # of the time that is left, to fit them to the whole log


class SampleSearch(FitSearch):
    """It ends with its trials, and so keeps no time for anything else."""

    tuning_time = 2.5

    def __init__(self, parent: FitSearch) -> None:
        self._parent = parent
        pairs = parent.plan.sample_pairs
        judged = parent.validator.holdout
        # Under a split by time, few users have validation items, and a share of those could tell no trials apart.
        has_enough = parent.validation.trained().size * pairs / parent.dataset.train.nnz >= judged.size
        sample = sample_of_users(parent.dataset, pairs, None if has_enough else judged.ids)
        folder = parent.folder.of_the_sample
        plan = folder.plan() or replace(parent.plan, spent=0.0, trials=[], results={}, notes=[], sample_pairs=0)
        plan.stated = parent.plan.stated
        plan.most_trials = parent.plan.most_trials
        if parent.plan.minutes:
            costs = parent.plan.costs
            free = parent.budget.left + plan.spent - costs.partition - costs.terms - parent.forecast.cheapest_model()
            plan.minutes = max(SAMPLE_SHARE * free, 1e-3) / 60
        budget = Budget(plan, time.perf_counter())
        space = parent.space.on_a_sample(sample)
        super().__init__(sample, plan, folder, parent.runner, budget, space, parent.of_sessions)
        if not plan.results:
            plan.costs = grown(parent.plan.costs, parent.extent, self.extent)

    @property
    def whole(self) -> FitSearch:
        return self._parent

    def save(self) -> None:
        self._parent.save()
        super().save()

    def note(self, text: str) -> None:
        self._parent.note(text)

    def affordable(self, point: Point, warm_refits: bool, steps: float = 1) -> bool:
        if self.plan.trials:
            return self.forecast.trial(point, steps) <= self.budget.left
        # Where scoring takes most of a trial, a smaller model would teach less and save little.
        is_small = self.forecast.steps(point) <= self.plan.costs.around_a_trial
        return is_small or _FEWEST_TRIALS * self.forecast.trial(point) <= self.budget.left


def search_a_sample(search: FitSearch, sample: SampleSearch) -> StageResult:
    users = sample.dataset.train.shape[0]
    limit = "" if sample.budget.seconds == math.inf else f", for up to {sample.budget.seconds / 60:.1f} minutes"
    log.info(f"Searching on a sample of {users:,} users with {sample.dataset.train.nnz:,} training pairs{limit}.")
    stages = [
        Stage("baselines", tune_baselines),
        Stage("terms", tune_terms),
        Stage("start", first_guess),
        Stage("winner", run_trials),
    ]
    results = sample.run(stages).results
    sample.folder.remove_scratch()
    search.plan.costs = grown(sample.plan.costs, sample.extent, search.extent)  # which is surer than the probe's
    return StageResult(baselines=results["baselines"], baseline_scores=results["baseline_scores"])


def carry_the_terms(search: FitSearch) -> StageResult:
    """Fits the terms to the whole log, with the sample's settings. Links that would take too long are left out."""
    found = search.folder.of_the_sample.plan()
    assert found is not None
    config = search.changed(make_config(found.results["terms"]), {})
    log.info("Carrying the settings over to the whole log.")
    free = search.budget.left - search.forecast.cheapest_model()
    if search.plan.costs.links > _MOST_FOR_THE_TERMS * free and "neighbours" not in search.fixed:
        search.note("The item neighbours are left out: they would take too much of the time. Raise --minutes for them.")
        search.plan.left_out.append("neighbours")
    search.fit_terms(config)
    return StageResult(terms=whole(config))
