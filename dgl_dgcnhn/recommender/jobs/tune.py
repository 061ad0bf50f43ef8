"""One `tune` command: a resumable search on validation data, and a refit of its winner."""

import logging
import os
from typing import Any

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import describe
from dgl_dgcnhn.data.settings import TABLES
from dgl_dgcnhn.data.summary import same_data
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.train import train
from dgl_dgcnhn.recommender.records.published import FinishedRun, settle
from dgl_dgcnhn.recommender.records.runs import Metrics
from dgl_dgcnhn.recommender.records.search import Identity, Plan, Trial, TuneFolder
from dgl_dgcnhn.recommender.search.presets.tune import parse_axis, search_ranges
from dgl_dgcnhn.recommender.search.runner import TrialRunner
from dgl_dgcnhn.recommender.search.stages import Search
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import is_unused, locked_folder
from dgl_dgcnhn.storage.settings_files import write_config
from dgl_dgcnhn.trainer.distributed.joining import join
from dgl_dgcnhn.trainer.parts import parts_in
from dgl_dgcnhn.trainer.settings import deciding, without_runtime

log = logging.getLogger(__name__)


def _claim(folder: TuneFolder, identity: Identity) -> None:
    """Refuses a folder that holds anything but this very search."""
    stored = folder.identity()
    if stored is None:
        if not is_unused(folder.path):
            raise UserError(f"{folder.path} already exists and holds no search. Choose another --out.")
        files.write_record(folder.identity_file, identity)
        return
    before = deciding(make_config(stored.settings).settings())
    if (before, stored.search) != (deciding(identity.settings), identity.search) or not same_data(stored, identity):
        raise UserError(
            f"{folder.path} holds a search with other data, settings or ranges. Repeat those, or choose another --out."
        )


def _best_trial(data: Any, folder: TuneFolder, stated: Settings, ranges: Settings, most: int) -> Trial:
    config = make_config(stated)
    if config.data.validation == 0:
        raise UserError("`tune` needs validation data. Add --set data.validation=0.1")
    axes = {key: parse_axis(key, text, stated) for key, text in ranges.items()}

    runner = TrialRunner(join(config.runtime), folder.path)
    source = runner.load(data, config)
    describe(source.summary)
    runner.check_memory(config)
    if not ranges:
        usual = runner.resolved(config).train
        l2 = usual.l2 or 1e-4
        lr = usual.lr or 1e-3
        ranges = {"train.l2": f"{l2 / 10}:{l2 * 30}:log", "train.lr": f"{lr / 5}:{lr * 3}:log"}
        axes = {key: parse_axis(key, text, stated) for key, text in ranges.items()}
    if not source.summary["splits"]["valid"]:
        raise UserError("No interaction could be held out for validation. Raise data.validation, or add data.")
    _claim(folder, Identity(source.fingerprint, without_runtime(config.settings()), ranges, source.event_digest))
    plan = Plan(source.fingerprint, stated, config.data.split, minutes=None, most_trials=most, trials=folder.trials())
    return search_ranges(Search(plan, runner, lambda plan: folder.write_trials(plan.trials)), axes)


def _refit(data: Any, folder: TuneFolder, best: Trial, stated: Settings) -> Metrics:
    run = folder.refit(best)
    if run.exists():
        settings = stated | without_runtime(run.info().settings)
    else:  # It ends at the best epoch, on the rates that led there.
        tables = {key: stated[key] for key in TABLES if key in stated}
        settings = stated | upgrade.trial_of_tune(best.settings, stated | best.point) | tables | {"data.validation": 0}
    winner = make_config(settings)
    write_config(folder.best_file, winner.settings())
    log.info("The best settings are in %s, and their run is %s.", folder.best_file, run.path)
    if run.finished():  # the test split is scored once
        with locked_folder(run.path):
            settle(run)
        return FinishedRun(run.path).metrics()
    return train(data, run.path, winner.settings(), resume=run.exists())


def tune(data: Any, out: Location, stated: Settings, ranges: Settings, most: int) -> Metrics:
    """Writes best.yaml, trains it on train plus validation into refit-N, and returns that run's metrics."""
    if parts_in(data) or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`tune` runs in one process on raw data. Start it without torchrun, on the original DATA.")
    folder = TuneFolder(out)
    with locked_folder(out):
        if begun := folder.identity():  # the defaults of its own release hold
            stated = {key: x for key, x in begun.settings.items() if key.startswith(("data.", "train."))} | stated
        return _refit(data, folder, _best_trial(data, folder, stated, ranges, most), stated)
