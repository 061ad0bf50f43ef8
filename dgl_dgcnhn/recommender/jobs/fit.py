"""One `fit` command: search and test, then refit on everything."""

import gc
import logging
import math
import sys
from dataclasses import replace
from typing import Any

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset, describe
from dgl_dgcnhn.data.fit_split import is_of_sessions, read_for_fit
from dgl_dgcnhn.data.settings import TABLES
from dgl_dgcnhn.data.summary import SPLITS, same_data
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.settings import on_these_ranks, runtime_of, with_tables_found
from dgl_dgcnhn.recommender.jobs.train import restarted, train_and_store
from dgl_dgcnhn.recommender.model.model import check_blend
from dgl_dgcnhn.recommender.records.published import FinishedRun, check_own_model, settle
from dgl_dgcnhn.recommender.records.runs import Metrics, RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import REFIT_SHARE
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.memory import check_memory
from dgl_dgcnhn.recommender.search.presets.fit import changed_items, refit_start, search_and_test
from dgl_dgcnhn.recommender.search.runner import TrialRunner, best_layout
from dgl_dgcnhn.recommender.search.sizing import size_the_search
from dgl_dgcnhn.recommender.search.stages import Budget, default_minutes
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.log import Context
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.folder import claimed, seen_by_all
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.job import Start, check_tensorboard
from dgl_dgcnhn.trainer.layout import ALONE
from dgl_dgcnhn.trainer.parts import parts_in
from dgl_dgcnhn.trainer.settings import deciding
from dgl_dgcnhn.trainer.training.source import agree_on_settings
from dgl_dgcnhn.trainer.training.trainer import FULL, fine_tuning

log = logging.getLogger(__name__)

_NOTHING_HELD_OUT = {"data.validation": 0, "data.test": 0}
_FEWEST_STORED_EPOCHS = 12  # so that a hurried fit doesn't hand its haste on to every later training


def _continued(run: RunFolder, resume: bool, stated: Settings, world: World) -> Plan | None:
    """Returns the stored plan, if it is to be resumed."""
    plan = FitFolder(run).plan()
    if plan is None and run.exists():
        raise UserError(f"{run.path} already holds a run that `train` began. Choose another --out.")
    if plan is None or not (resume or restarted(world.job, lambda: plan.job)):
        run.check_unused()
        return None
    settle(run)
    check_own_model(run)
    settings = plan.settings()
    before = deciding(make_config(settings).settings())
    now = deciding(make_config(settings | stated).settings())
    if key := next((key for key in before if before[key] != now[key]), None):
        raise UserError(
            f"The fit to resume has {key}={before[key]}, not {now[key]}. Keep that, or choose another --out."
        )
    may_change = {key: stated[key] for key in stated if key not in before or key in TABLES}
    return replace(plan, stated=on_these_ranks(with_tables_found(plan.stated, run.path), None, world.size) | may_change)


def _read(data: Any, stated: Settings, stored: Plan | None, run: RunFolder) -> tuple[Dataset, Plan]:
    """Returns the data, split three ways, and the stored plan or a new one."""
    if parts_in(data):
        raise UserError("`fit` splits the data three ways, which parts can't be. Give it the original DATA.")
    config = make_config(stated | ({"data.split": stored.split} if stored else {}))
    found = read_for_fit(data, config.data, config.settings() if stored else stated)
    dataset, reading, split, _ = found
    stated = stated | ({"data.target_event": dataset.target} if dataset.target else {})
    reading.announce()
    describe(dataset.summary())
    check_blend(make_config(stated), dataset.train.shape, dataset.has_times, has_order=True)
    plan = stored or Plan(dataset.fingerprint, stated, split, None, None, dataset.event_digest)
    if not same_data(plan, dataset):
        raise UserError(f"The fit in {run.path} is of other data. Give the same data, or choose another --out.")
    log.info(f"Resuming after {len(plan.trials)} trials and {plan.spent:.0f} s." if stored else found.why)
    return dataset, plan


def _terms_start(dataset: Dataset | None, folder: FitFolder, world: World) -> Context:
    """A collective: returns what the terms keep from the model that was tested."""
    seen_by_all(folder.path, world)
    with world.together():
        links, before = folder.links()
        learned = {**links, **(folder.tables("known") or folder.tables("train"))}
    world.agree({"the tables in RUN/search": sorted(learned)}, "Run the command again with --resume")
    if before is None or not links:
        return Context(learned=learned)
    after = world.broadcast(dataset and dataset.degrees("train")["item"])
    return Context(learned=learned, stale=changed_items(before, after))


def _refit(dataset: Dataset | None, plan: Plan, run: RunFolder, world: World) -> Metrics:
    """Stores the model of all the data, with the metrics that its settings had while some was held out."""
    log.info("Refitting on all the data.")
    results = plan.results
    config = make_config(plan.settings() | _NOTHING_HELD_OUT)
    winner = plan.winner if "winner" in results else None
    folder = FitFolder(run)
    share = results.get("last_refit", 1)
    earlier = world.from_leader(lambda: refit_start(folder, plan, share, "known"))
    length = FULL
    if earlier:
        # The stored settings have as many epochs as the weights will have had, so that they give as good a model anew.
        epochs = config.train.epochs or 1
        trained = ((winner and winner.epochs) or epochs) + 2 * max(share, REFIT_SHARE) * epochs
        stored = plan.stated.get("train.epochs", max(round(trained), _FEWEST_STORED_EPOCHS))
        config = config.changed({"train.epochs": stored})
        length = fine_tuning(share * epochs / stored)
    validation = None if winner is None or results.get("served_baseline") else winner.validation
    resumed = world.from_leader(run.exists)
    start = Start(length, embeddings=earlier)
    context = _terms_start(dataset, folder, world)
    found: Any = {"tested": results["tested"], "validation": validation}
    metrics = train_and_store(dataset, run, config, world, resumed, start, context, **found)
    world.from_leader(folder.remove_scratch)
    return metrics


def _is_quicker_alone(dataset: Dataset | None, plan: Plan, world: World) -> bool:
    assert dataset is not None
    return world.size > 1 and best_layout(dataset, make_config(plan.settings()), world).layout == ALONE


def fit(
    data: Any, out: Location, stated: Settings, minutes: float | None, trials: int | None, resume: bool, started: float
) -> Metrics:
    """Every rank calls it, and every rank gets the metrics. `started` is when the time began to count."""
    if sys.platform == "darwin":
        raise UserError(
            "macOS is not supported: torch and LightGBM each load their own OpenMP there, which crashes `fit`. "
            "Run it on Linux, or in a Linux container."
        )
    if not all(limit is None or 0 < limit < math.inf for limit in (minutes, trials)):
        raise UserError("The minutes and the trials of a fit must be above 0. Leave them out for the default.")
    run = RunFolder(out)
    folder = FitFolder(run)
    stated = {key: value for key, value in make_config(stated).settings().items() if key in stated}
    stored = folder.plan() if resume else None
    with joined(runtime_of(stated, stored.stated if stored else None)) as world, claimed(out, world):
        agree_on_settings(make_config(stated), world)
        stored = world.from_leader(lambda: _continued(run, resume, stated, world))
        stated = stored.stated if stored else stated
        check_tensorboard(make_config(stated), world)
        runner = TrialRunner(world, run.scratch_parts)
        dataset = None  # on rank 0 only

        def search() -> Plan:
            nonlocal dataset
            dataset, plan = _read(data, stated, stored, run)
            space = Space.of(dataset, plan.stated)
            of_sessions = plan.split == "time" and is_of_sessions(dataset)
            if not (stored or trials):
                plan.minutes = default_minutes(dataset.summary()["interactions"], world.device)
            plan.minutes = minutes or plan.minutes
            plan.most_trials = trials or plan.most_trials
            plan.job = world.job
            runner.measure_rates(make_config(plan.stated), space.size)
            if "baselines" not in plan.results:
                check_memory(dataset, space, plan, world)
            if plan.validation_users is None and not plan.results:
                size_the_search(dataset, plan, space, run, runner, of_sessions, started, may_take_longer=not minutes)
            if plan.minutes:
                log.info(f"The time budget is {plan.minutes:g} minutes; --minutes changes it.")
            search_and_test(FitSearch(dataset, plan, folder, runner, Budget(plan, started), space, of_sessions))
            dataset = dataset.training_on(*SPLITS)
            return plan

        plan = runner.lead(search)
        if world.from_leader(run.finished):
            return world.from_leader(lambda: FinishedRun(out).metrics())
        gc.collect()  # the search's logs and tables, before the last training
        if world.from_leader(lambda: _is_quicker_alone(dataset, plan, world)):
            metrics = Leader(world).lead(lambda: _refit(dataset, plan, run, replace(world.alone(), local_size=1)))
        else:
            metrics = _refit(dataset, plan, run, world)
    log.info(f"To repeat this on newer data without the search: dgcnhn train DATA --config {run.config_file} --out NEW")
    return metrics
