"""A resumable search over ranges that the user gives, scored on validation data only."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgl_dgcnhn.common.search import Axis, Choices, Point, Range
from dgl_dgcnhn.config import Config, Settings, as_stored, check_key, make_config
from dgl_dgcnhn.data.dataset import describe
from dgl_dgcnhn.distributed.world import World, join
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.search import next_points, run_trials, score_of
from dgl_dgcnhn.jobs.settings import deciding, without_runtime
from dgl_dgcnhn.jobs.source import Source, open_source
from dgl_dgcnhn.jobs.train import train
from dgl_dgcnhn.ranking.blend import check_blend
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.checkpoints import Progress
from dgl_dgcnhn.store.dataset import same_data
from dgl_dgcnhn.store.locks import is_unused, locked_folder
from dgl_dgcnhn.store.pairs import AGES
from dgl_dgcnhn.store.parts import holds_parts
from dgl_dgcnhn.store.published import FinishedRun, settle
from dgl_dgcnhn.store.runs import Metrics
from dgl_dgcnhn.store.search import Identity, Trial, TuneFolder
from dgl_dgcnhn.training import layouts
from dgl_dgcnhn.training.local_model import Diverged, LocalModel
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.trainer import Trainer

log = logging.getLogger(__name__)


def _typed(point: Settings, stated: Settings) -> Point:
    settings = make_config(stated | point).settings()
    return {key: settings[key] for key in point}


def _axis(key: str, text: str | None, stated: Settings) -> Axis:
    check_key(key)
    if not key.startswith(("model.", "train.", "blend.")) or key == "blend.repeats":
        raise UserError(
            f"{key} can't be searched, since trials must share data and metric. Search model.*, train.* or blend.*"
        )
    text = text or "null"
    if ":" not in text:
        choices = text.split(";" if ";" in text else ",")  # `;` separates choices that are lists themselves
        return Choices([_typed({key: choice}, stated)[key] for choice in choices])
    first, last, *scale = text.split(":")
    low, high = (_typed({key: bound}, stated)[key] for bound in (first, last))
    if type(low) not in (int, float) or scale not in ([], ["log"]) or low > high or (scale and low <= 0):
        raise UserError(f"{key}={text} is no range. Write LOW:HIGH, or LOW:HIGH:log with LOW above 0, or A,B,C.")
    return Range(low, high, bool(scale))


def _open(out: Path, identity: Identity) -> TuneFolder:
    folder = TuneFolder(out)
    if folder.identity_file.exists():
        stored = files.read_record(folder.identity_file, Identity)
        # A setting that an earlier release lacked was off.
        before = deciding(make_config(as_stored(stored.settings)).settings())
        same_search = (before, stored.search) == (deciding(identity.settings), identity.search)
        if not (same_search and same_data(stored, identity)):
            raise UserError(
                f"{out} holds a search with other data, settings or ranges. Repeat those, or choose another --out."
            )
    elif not is_unused(out):
        raise UserError(f"{out} already exists and holds no search. Choose another --out.")
    else:
        files.write_record(folder.identity_file, identity)
    return folder


def _trained(source: Source, config: Config, world: World) -> Progress:
    check_blend(config.blend, source.part.shape, AGES in source.part.marks)
    layouts.check(source.share(config), world)
    loop = Loop(Trainer(LocalModel(source.part, config, world), source.summary["splits"]["train"]), None)
    loop.fit()
    return loop.progress


def _refit(data: Any, folder: TuneFolder, best: Trial, stated: Settings) -> Metrics:
    run, searched = folder.refit(best), make_config(stated | best.point).train
    if run.exists():
        settings = stated | without_runtime(run.info().settings)
    else:  # It ends at the best epoch, on the rates that led there.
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


def tune(data: Any, out: Path, stated: Settings, search: Settings, most: int) -> Metrics:
    """Writes best.yaml, trains it on train plus validation into refit-N, and returns that run's metrics."""
    if holds_parts(data) or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`tune` runs in one process on raw data. Start it without torchrun, on the original DATA.")
    with locked_folder(out):
        if (begun := TuneFolder(out).identity_file).exists():
            before = files.read_record(begun, Identity).settings
            stated = {key: value for key, value in as_stored(before).items() if key not in before} | stated
        return _tune(data, out, stated, search, most)


def _tune(data: Any, out: Path, stated: Settings, search: Settings, most: int) -> Metrics:
    config = make_config(stated)
    if config.data.validation == 0:
        raise UserError("`tune` needs validation data. Add --set data.validation=0.1")
    l2, lr = config.l2 or 1e-4, config.train.lr or 1e-3
    search = search or {"train.l2": f"{l2 / 10}:{l2 * 30}:log", "train.lr": f"{lr / 5}:{lr * 3}:log"}
    axes = {key: _axis(key, text, stated) for key, text in search.items()}
    known = config.resolved().settings() | {
        "train.schedule_epochs": config.train.schedule_epochs or config.train.epochs
    }
    given = {key: known[key] for key in axes}

    world = join(config.runtime)
    source = open_source(data, config, world, out, layouts.announce)
    describe(source.summary)
    if not source.summary["splits"]["valid"]:
        raise UserError("No interaction could be held out for validation. Raise data.validation, or add data.")
    folder = _open(out, Identity(source.fingerprint, without_runtime(config.settings()), search, source.event_digest))
    trials = [replace(trial, point=_typed(trial.point, stated)) for trial in folder.trials()]

    def attempt(number: int, point: Point) -> Trial:
        start = time.perf_counter()
        try:
            progress = _trained(source, make_config(stated | point), world)
        except Diverged:
            progress = Progress()
        kept = {"train.epochs": progress.best_epoch} if progress.best_epoch else {}
        return Trial(number, point, point | kept, progress.best_score, time.perf_counter() - start)

    def propose() -> Point | None:
        return next(next_points(axes, given, trials, exhaustive=True), None)

    run_trials(trials, most, propose, attempt, lambda: folder.write_trials(trials))
    if len(trials) < most:
        log.info("There is nothing left to try after %d trials.", len(trials))
    best = max(trials, key=score_of)
    if best.score is None:
        raise UserError("Every trial diverged. Search lower values of train.lr, with another --out.")
    return _refit(data, folder, best, stated)
