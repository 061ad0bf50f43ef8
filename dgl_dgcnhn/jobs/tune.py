"""One `tune` command: a resumable search on validation data, and a refit of its winner."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgl_dgcnhn.config import Settings, as_stored, make_config
from dgl_dgcnhn.data.dataset import describe
from dgl_dgcnhn.distributed.joining import join
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.settings import deciding, without_runtime
from dgl_dgcnhn.jobs.train import train
from dgl_dgcnhn.search.runner import TrialRunner
from dgl_dgcnhn.search.stages import Search
from dgl_dgcnhn.search.tune import parse_axis, search_ranges, typed
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.dataset import same_data
from dgl_dgcnhn.store.locks import is_unused, locked_folder
from dgl_dgcnhn.store.parts import holds_parts
from dgl_dgcnhn.store.published import FinishedRun, settle
from dgl_dgcnhn.store.runs import Metrics
from dgl_dgcnhn.store.search import Identity, Plan, Trial, TuneFolder

log = logging.getLogger(__name__)


def _claim(folder: TuneFolder, identity: Identity) -> None:
    """Refuses a folder that holds anything but this very search."""
    stored = folder.identity()
    if stored is None:
        if not is_unused(folder.path):
            raise UserError(f"{folder.path} already exists and holds no search. Choose another --out.")
        files.write_record(folder.identity_file, identity)
        return
    before = deciding(make_config(as_stored(stored.settings)).settings())
    if (before, stored.search) != (deciding(identity.settings), identity.search) or not same_data(stored, identity):
        raise UserError(
            f"{folder.path} holds a search with other data, settings or ranges. Repeat those, or choose another --out."
        )


def _best_trial(data: Any, folder: TuneFolder, stated: Settings, ranges: Settings, most: int) -> Trial:
    config = make_config(stated)
    if config.data.validation == 0:
        raise UserError("`tune` needs validation data. Add --set data.validation=0.1")
    l2 = config.l2 or 1e-4
    lr = config.train.lr or 1e-3
    ranges = ranges or {"train.l2": f"{l2 / 10}:{l2 * 30}:log", "train.lr": f"{lr / 5}:{lr * 3}:log"}
    axes = {key: parse_axis(key, text, stated) for key, text in ranges.items()}

    runner = TrialRunner(join(config.runtime), folder.path)
    source = runner.load(data, config)
    describe(source.summary)
    runner.check_memory(config)
    if not source.summary["splits"]["valid"]:
        raise UserError("No interaction could be held out for validation. Raise data.validation, or add data.")
    _claim(folder, Identity(source.fingerprint, without_runtime(config.settings()), ranges, source.event_digest))
    trials = [replace(trial, point=typed(trial.point, stated)) for trial in folder.trials()]
    plan = Plan(source.fingerprint, stated, config.data.split, minutes=None, most_trials=most, trials=trials)
    return search_ranges(Search(plan, runner, lambda plan: folder.write_trials(plan.trials)), axes)


def _refit(data: Any, folder: TuneFolder, best: Trial, stated: Settings) -> Metrics:
    run = folder.refit(best)
    if run.exists():
        settings = stated | without_runtime(run.info().settings)
    else:  # It ends at the best epoch, on the rates that led there.
        searched = make_config(stated | best.point).train
        schedule = {"train.schedule_epochs": max(searched.epochs, searched.schedule_epochs or 0)}
        settings = stated | best.settings | schedule | {"data.validation": 0}
    winner = make_config(settings).resolved()
    files.write_text(folder.best_file, winner.to_yaml())
    log.info("The best settings are in %s, and their run is %s.", folder.best_file, run.path)
    if run.finished():  # the test split is scored once
        with locked_folder(run.path):
            settle(run)
        return FinishedRun(run.path).metrics()
    return train(data, run.path, winner.settings(), resume=run.exists())


def tune(data: Any, out: Path, stated: Settings, ranges: Settings, most: int) -> Metrics:
    """Writes best.yaml, trains it on train plus validation into refit-N, and returns that run's metrics."""
    if holds_parts(data) or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`tune` runs in one process on raw data. Start it without torchrun, on the original DATA.")
    folder = TuneFolder(out)
    with locked_folder(out):
        if begun := folder.identity():
            stated = {key: off for key, off in as_stored({}).items() if key not in begun.settings} | stated
        return _refit(data, folder, _best_trial(data, folder, stated, ranges, most), stated)
