"""One `fit` command: choose on validation data, test once, then refit on everything."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dgl_dgcnhn.common.search import Point
from dgl_dgcnhn.config import Config, Settings, as_stored, make_config
from dgl_dgcnhn.data.dataset import Dataset, describe
from dgl_dgcnhn.data.fit_split import read_for_fit
from dgl_dgcnhn.distributed.folder import claimed
from dgl_dgcnhn.distributed.rendezvous import own_job
from dgl_dgcnhn.distributed.world import World, joined
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.fit.budget import Budget, default_minutes
from dgl_dgcnhn.jobs.fit.choosing import Chooser, first_guess, in_blend
from dgl_dgcnhn.jobs.fit.crew import Crew
from dgl_dgcnhn.jobs.fit.guesses import NEIGHBOURS, UNVALIDATED_WEIGHTS, Space
from dgl_dgcnhn.jobs.fit.new_items import NewItemsTrial
from dgl_dgcnhn.jobs.search import shown
from dgl_dgcnhn.jobs.settings import deciding, on_these_ranks, runtime_of
from dgl_dgcnhn.jobs.testing import against_baselines, tested_by, untested
from dgl_dgcnhn.jobs.train import check_tensorboard, restarted, train_and_store
from dgl_dgcnhn.ranking import baselines
from dgl_dgcnhn.ranking.blend import check_blend
from dgl_dgcnhn.ranking.holdout import Holdout, Judge
from dgl_dgcnhn.ranking.scorers import DotProduct
from dgl_dgcnhn.ranking.verdict import Result, compared_metrics
from dgl_dgcnhn.store.dataset import SPLITS, same_data
from dgl_dgcnhn.store.pairs import WEIGHTS
from dgl_dgcnhn.store.parts import holds_parts
from dgl_dgcnhn.store.published import FinishedRun, check_own_model, settle
from dgl_dgcnhn.store.runs import Metrics, RunFolder, Tested
from dgl_dgcnhn.store.search import FitFolder, Plan

log = logging.getLogger(__name__)

FEWEST_USERS = 30  # below this, a difference between two models is nearly all noise
MOST_TEST_USERS = 50_000
_MOST_VALIDATION_USERS = 8192
_SCORES_IN_A_TEST, _SCORES_IN_A_VALIDATION = 2**31, 2**28  # users x items


def _user_count(holdout: Holdout) -> int:
    return int((holdout.truth.indptr[1:] > holdout.truth.indptr[:-1]).sum())


class _Fit:
    """On rank 0."""

    def __init__(
        self, dataset: Dataset, plan: Plan, run: RunFolder, crew: Crew, budget: Budget, device: torch.device
    ) -> None:
        self.dataset, self.plan, self.crew, self.budget, self.device = dataset, plan, crew, budget, device
        self.folder, (users, items) = FitFolder(run), dataset.train.shape
        self.space = Space(
            users, items, dataset.train.nnz, plan.stated, np.ptp(dataset.events["train"].mark(WEIGHTS)) > 0
        )
        self.known = dataset.training_on("train", "valid")
        whole_test = Holdout.of(self.known, dataset.test)
        self.test = whole_test.sampled(min(MOST_TEST_USERS, max(5000, _SCORES_IN_A_TEST // items)), cold=True)
        self.testable = _user_count(self.test) >= FEWEST_USERS

    def _save(self) -> None:
        self.plan.spent = self.budget.spent
        self.folder.write_plan(self.plan)

    def _ending(self, point: Point) -> float:
        """The seconds that the test and the refit would take, and a margin."""
        costs, dataset, work = self.plan.costs, self.dataset, self.space.work(point)

        def refit(pairs: int) -> float:
            growth = pairs / dataset.train.nnz  # of the steps, and in part of each step
            return (costs.unit_of_work * work + costs.neighbours + costs.partition) * growth**1.4

        test = refit(self.known.train.nnz) + 1.3 * costs.baselines + 3 * costs.ranking_a_user * _user_count(self.test)
        storing = 1 + 6 * costs.unit_of_work * work / self.space.steps(point)
        new_items = (refit(dataset.train.nnz) + 3 * costs.around_a_trial) * bool(dataset.features)
        return new_items + test * self.testable + refit(self.known.train.nnz + dataset.test.nnz) + storing

    def _choose(self, config: Config) -> Settings:
        dataset, plan, start = self.dataset, self.plan, time.perf_counter()
        typical = make_config(self.space.settings(next(self.space.guesses())) | plan.stated)  # to choose a layout for
        self.crew.load(dataset.training_on("train"), typical)
        plan.costs.partition = time.perf_counter() - start
        most = min(_MOST_VALIDATION_USERS, max(1000, _SCORES_IN_A_VALIDATION // self.space.items))
        validation = Holdout.of(dataset, dataset.valid).sampled(most)
        if (users := _user_count(validation)) >= FEWEST_USERS:
            names = [config.eval.monitor] if "eval.monitor" in plan.stated else compared_metrics(config.eval.monitor_k)
            judge = Judge(validation, names, self.device)
            chosen = Chooser(plan, self.folder, self.space, judge, self.crew, self.budget, self._ending).choose()
            return chosen | (self._for_new_items(chosen, names, most) if dataset.features else {})
        if config.data.validation:
            log.warning(
                f"This log is too small to validate on: {users} users can have items held out, and {FEWEST_USERS} are "
                "needed. The model comes from the starting guesses."
            )
        else:
            log.info(
                "With data.validation=0 nothing is searched: the stated settings and the starting guesses are used."
            )
        point = first_guess(
            self.space, self.crew, plan.costs, self.budget, lambda p: self._ending(p) <= self.budget.left
        )
        return self.space.settings(point) | in_blend(NEIGHBOURS.start | UNVALIDATED_WEIGHTS)

    def _for_new_items(self, chosen: Settings, names: list[str], most_users: int) -> Settings:
        trial = NewItemsTrial(self.dataset, names, most_users, self.device)
        if trial.fewest_users < FEWEST_USERS:
            log.warning(
                "Warning: the log is too small to hold out items, so new ones are scored by the default settings."
            )
            return {}
        settings, self.plan.new_items = trial.run(self.crew, make_config(chosen | self.plan.stated), self.plan.stated)
        log.info("New items get %s", shown(in_blend(settings)))
        return in_blend(settings)

    def _test(self, config: Config) -> Tested:
        if not self.testable:
            log.info(f"There is no verdict, since fewer than {FEWEST_USERS} users have test items.")
            return untested()
        log.info("Refitting on train and validation data, to score the winner and the baselines once on test data.")
        test, tester = self.test, self.test.evaluator(config.eval.all_k, self.device)
        if test.truth.nnz < self.dataset.test.nnz:
            log.info(f"The test ranks all items for a fixed sample of {len(tester.users):,} users.")
        self.crew.load(self.known, config)
        users, items = self.crew.embeddings(config, tester.users)
        outcome = tester.rank(test.facts(config.blend).ranker(config.blend, DotProduct.of(items)), users)
        tested = tested_by(tester, outcome, test.degree, World(self.device))
        usual = {
            n: baselines.FAMILIES[n].start for n in baselines.available(test.truth.shape, test.has_times, test.repeats)
        }
        ours = Result(tested["test"], outcome.values(compared_metrics(config.eval.monitor_k)))
        tested["comparison"] = against_baselines(ours, test, self.plan.baselines or usual, config.eval, self.device)
        return tested

    def choose_and_test(self) -> Plan:
        plan = self.plan
        self._save()
        if plan.chosen is None:
            plan.chosen = self._choose(make_config(plan.stated))
            self._save()
        if plan.tested is None:
            plan.tested = self._test(make_config(plan.chosen | plan.stated))
            if plan.new_items:
                plan.tested["new_items"] = plan.new_items
            self._save()
        return plan


def _continued(run: RunFolder, resume: bool, stated: Settings, ranks: int) -> Plan | None:
    """The stored plan, if it is to go on."""
    plan = FitFolder(run).plan()
    if plan is None and run.exists():
        raise UserError(f"{run.path} already holds a run that `train` began. Choose another --out.")
    if plan is None or not (resume or restarted(lambda: plan.job)):
        run.check_unused()
        return None
    settle(run)
    check_own_model(run)
    if plan.event_digest is None:  # it is from before version 3
        plan.stated = as_stored(plan.stated)
    fixed = {"data.split": plan.split} | (plan.chosen or {})
    before, now = (deciding(make_config(fixed | plan.stated | more).settings()) for more in ({}, stated))
    if key := next((key for key in before if before[key] != now[key]), None):
        raise UserError(
            f"The fit to resume has {key}={before[key]}, not {now[key]}. Keep that, or choose another --out."
        )
    kept = on_these_ranks(plan.stated, None, ranks)
    return replace(
        plan, stated=kept | {key: stated[key] for key in stated if key not in before or key == "data.item_features"}
    )


def fit(
    data: Any, out: Path, stated: Settings, minutes: float | None, trials: int | None, resume: bool, started: float
) -> Metrics:
    """Every rank calls it, and every rank gets the metrics. `started` is when the time began to count."""
    if not all(limit is None or 0 < limit < math.inf for limit in (minutes, trials)):
        raise UserError("The minutes and the trials of a fit must be above 0. Leave them out for the default.")
    run, typed = RunFolder(out), make_config(stated).settings()
    stated, stored = {key: typed[key] for key in stated}, FitFolder(run).plan() if resume else None
    with joined(runtime_of(stated, stored.stated if stored else None)) as world, claimed(out, world):
        stored = world.from_leader(lambda: _continued(run, resume, stated, world.size))
        stated, crew, datasets = stored.stated if stored else stated, Crew(world, run.scratch_parts), []
        config = make_config(stated | ({"data.split": stored.split} if stored else {}))
        check_tensorboard(config, world)

        def read_choose_and_test() -> Plan:
            if holds_parts(data):
                raise UserError("`fit` splits the data three ways, which parts can't be. Give it the original DATA.")
            dataset, reading, split, why = read_for_fit(data, config.data, stored is not None or "data.split" in stated)
            reading.announce()
            datasets.append(dataset)
            describe(summary := dataset.summary())
            check_blend(config.blend, dataset.train.shape, dataset.has_times)
            usual = None if trials else default_minutes(summary["interactions"], world.device)
            plan = stored or Plan(dataset.fingerprint, stated, split, usual, None, dataset.event_digest)
            if not same_data(plan, dataset):
                raise UserError(f"The fit in {run.path} is of other data. Give the same data, or choose another --out.")
            plan.minutes, plan.most_trials, plan.job = minutes or plan.minutes, trials or plan.most_trials, own_job()
            log.info(f"Resuming after {len(plan.trials)} trials and {plan.spent:.0f} s." if stored else why)
            if plan.minutes:
                log.info(f"The time budget is {plan.minutes:g} minutes; --minutes changes it.")
            return _Fit(dataset, plan, run, crew, Budget(plan, started), world.device).choose_and_test()

        plan = crew.lead(read_choose_and_test)
        if world.from_leader(run.finished):
            return world.from_leader(lambda: FinishedRun(out).metrics())
        log.info("Refitting on all the data.")
        everything = {"data.split": plan.split, "data.validation": 0, "data.test": 0}
        final = make_config((plan.chosen or {}) | plan.stated | everything).resolved()
        validation = None if plan.winner is None or plan.served_baseline else plan.trials[plan.winner].validation
        whole = datasets.pop().training_on(*SPLITS) if datasets else None
        resumed = world.from_leader(run.exists)
        metrics = train_and_store(whole, run, final, world, resumed, tested=plan.tested, validation=validation)
    log.info(
        "To repeat this on newer data without the search: dgcnhn train DATA --config %s --out NEW", run.config_file
    )
    return metrics
