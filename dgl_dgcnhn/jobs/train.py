"""One `train` command, from settings to a finished run."""

import importlib.util
import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dgl_dgcnhn.common.garbage import collect_if_alive, release_free_pages
from dgl_dgcnhn.common.versions import trainer_versions
from dgl_dgcnhn.config import Config, Settings
from dgl_dgcnhn.data.dataset import Dataset, describe, read_dataset
from dgl_dgcnhn.distributed.folder import claimed, seen_by_all
from dgl_dgcnhn.distributed.joining import joined
from dgl_dgcnhn.distributed.leader import Leader
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.agreement import agree_on_parts, agree_on_settings
from dgl_dgcnhn.jobs.finish import finish
from dgl_dgcnhn.jobs.indexing import add_index
from dgl_dgcnhn.jobs.settings import deciding, on_these_ranks, resolve_config, runtime_of
from dgl_dgcnhn.parallel.grid import Grid
from dgl_dgcnhn.recommend.share import ModelShare
from dgl_dgcnhn.search.training import assemble, check_trainable
from dgl_dgcnhn.store.checkpoints import newest_first
from dgl_dgcnhn.store.dataset import OfData, same_data, write_ids
from dgl_dgcnhn.store.locks import Job
from dgl_dgcnhn.store.parts import Part, holds_parts, read_manifest
from dgl_dgcnhn.store.published import FinishedRun, check_own_model, settle
from dgl_dgcnhn.store.runs import Metrics, Origin, RunFolder, RunInfo, Scores, Tested
from dgl_dgcnhn.terms.log import Context
from dgl_dgcnhn.training import checkpoints, layouts
from dgl_dgcnhn.training.debug import Debug, debug_fit
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.source import Source, open_source
from dgl_dgcnhn.training.trainer import FULL, Length
from dgl_dgcnhn.training.warm_start import WarmStart, check_compatible, load_rows, without_leaks
from dgl_dgcnhn.training.work import note_a_wasteful_batch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What a training goes on from."""

    run: FinishedRun | None = None  # whose rows it starts with
    length: Length = FULL
    terms: Context | None = None
    rows: Path | None = None  # in place of a run: a file of rows under the same global ids


def check_tensorboard(config: Config, world: World) -> None:
    with world.together():
        if config.runtime.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise UserError("runtime.tensorboard needs TensorBoard. Install the tensorboard extra, or turn it off.")


def _start(
    run: RunFolder, source: Source, config: Config, resumed: bool, earlier: FinishedRun | None, job: Job | None
) -> RunInfo:
    """Stores what the run is of. A resumed run's new settings wait until its checkpoint has been accepted."""
    before = run.info() if resumed else None
    if before and not same_data(before, source):
        raise UserError(
            f"{run.path} was trained on other data. Give the same data, or use --init-from with a new --out."
        )
    write_ids(run.path, source.ids)
    source.ids.clear()
    origin = Origin(str(earlier.path.resolve()), earlier.info().fingerprint) if earlier else None
    origin = origin or (before.init_from if before else None)
    info = RunInfo(
        source.fingerprint, source.summary, config.settings(), origin, job, source.event_digest, trainer_versions()
    )
    if not resumed:
        run.describe(info)
    return info


def _warm_start(
    source: Source, run: RunFolder, world: World, across: World, earlier: FinishedRun | None
) -> tuple[Part, WarmStart | None]:
    """The part without the pairs that this run, now or when it began, inherited from another."""
    inherited = world.from_leader(run.inherited)
    seen_by_all(run.info_file, world)
    with world.together():
        warm = WarmStart(run, earlier) if earlier else None
        own = warm.inherited(source.part, source.fingerprint) if warm and inherited is None else None
    if own is not None:
        inherited = pairs = across.concatenate(own)
        world.from_leader(lambda: run.write_inherited(pairs))
    return source.part if inherited is None else without_leaks(source.part, inherited, across), warm


def prepare(
    data: Any,
    run: RunFolder,
    config: Config,
    world: World,
    resumed: bool,
    start: Start,
) -> tuple[Loop, ModelShare]:
    earlier = start.run
    source = open_source(data, config, world, run.scratch_parts, layouts.announce)
    release_free_pages()  # of reading and partitioning
    if not (holds_parts(data) or isinstance(data, Dataset)):  # `partition` or `fit` has described those
        describe(source.summary)
    note_a_wasteful_batch(config, sum(source.part.shape), source.summary["splits"]["train"])
    world.doing = "building the model"
    check_trainable(source, config)
    info = world.from_leader(lambda: _start(run, source, config, resumed, earlier, world.job))
    part, warm = _warm_start(source, run, world, Grid(world, source.layout, config.model.dim).across, earlier)
    loop, share = assemble(replace(source, part=part), config, world, run, start.terms, start.length)
    if resumed and (restored := checkpoints.restore(run.checkpoints, loop.trainer)):
        loop.progress, loop.best = restored
        if loop.progress.step > loop.trainer.total_steps:
            raise UserError(f"The run in {run.path} is already past epoch {config.train.epochs}. Raise train.epochs.")
        log.info("Resuming after step %d.", loop.progress.step)
    elif warm is not None:
        with world.together():
            warm.copy_weights(loop.model)
    elif start.rows:
        load_rows(start.rows, loop.model)
    with world.together():
        if world.leads and resumed:
            run.describe(info)
    return loop, share


def train_and_store(
    data: Any,
    run: RunFolder,
    config: Config,
    world: World,
    resumed: bool,
    start: Start,
    debug: Debug | None = None,
    tested: Tested | None = None,
    validation: Scores | None = None,
) -> Metrics:
    """A refit on everything is given its results while some data was still held out."""
    loop, share = prepare(data, run, config, world, resumed, start)
    runtime = config.runtime
    kernel = "stock" if runtime.kernel == "stock" else "fused"
    held = "" if config.train.attention_gradient else ", attention held constant in backward"
    how = f"{kernel} kernel, {runtime.precision}{held}"
    layout = f", as {loop.model.layout}" if world.size > 1 else ""
    log.info(f"Training on {world.size} x {world.device.type}{layout}: {how}.")
    share.train_terms()
    if debug:
        debug_fit(loop, debug)
    else:
        loop.fit()
    progress = loop.progress
    dropped_trainer = weakref.ref(loop.trainer)
    del loop  # and with it Adam's state and the CUDA graph, to make room for ranking
    collect_if_alive(dropped_trainer)
    release_free_pages()
    metrics, builder = finish(share, progress, run, tested, validation)
    dropped_model = weakref.ref(share.local)
    del share
    collect_if_alive(dropped_model)
    release_free_pages()
    if builder:
        add_index(builder, run.model_folder, metrics["model"])
    return metrics


def restarted(job: Job | None, stored: Callable[[], Job | None]) -> bool:
    """Whether an earlier attempt of this very job was the last to write the folder."""
    with suppress(UserError):  # then it is no run of ours
        return job is not None and job.restarts(stored())
    return False


def _continued(run: RunFolder, resume: bool, job: Job | None) -> RunInfo | None:
    """On rank 0: the stored run, if it is to go on."""
    if run.exists() and (resume or restarted(job, lambda: run.info().job)):
        settle(run)
        if newest_first(run.checkpoints):
            check_own_model(run)
        return run.info()
    run.check_unused()
    if resume:
        log.warning("%s holds no run to resume, so one starts now.", run.path)
    return None


def _already_done(data: Any, run: RunFolder, config: Config) -> Metrics:
    """For a run with a model and no checkpoint, which could only be trained again from the start."""
    done = FinishedRun(run.path)
    given: OfData = read_manifest(Path(data)) if holds_parts(data) else read_dataset(data, config.data)
    if not same_data(given, done.info()) or deciding(config.settings()) != deciding(done.config.settings()):
        raise UserError(
            f"The run in {run.path} has finished with other data or settings, and has no checkpoint to go on from. "
            f"Use --init-from {run.path} with a new --out."
        )
    log.warning("The run in %s has finished, and has no checkpoint. It stays as it is.", run.path)
    return done.metrics()


def train(
    data: Any,
    out: Path,
    stated: Settings,
    resume: bool = False,
    init_from: Path | None = None,
    debug: Debug | None = None,
) -> Metrics:
    """Every rank calls it, and every rank gets the metrics."""
    run = RunFolder(out)
    runtime = runtime_of(stated, run.info().settings if resume and run.exists() else None)
    with joined(runtime) as world, claimed(out, world):
        stored = world.from_leader(lambda: _continued(run, resume, world.job))
        agree_on_parts(data, world)
        with world.together():
            config = resolve_config(data, stated, on_these_ranks(stored.settings, data, world.size) if stored else None)
            if debug and world.size > 1:
                raise UserError("--debug runs in one process. Start it without torchrun.")
        agree_on_settings(config, world)
        check_tensorboard(config, world)
        if stored and world.from_leader(lambda: bool(newest_first(run.checkpoints))):
            init_from = None  # its start is behind it
        elif stored and world.from_leader(run.model_folder.exists):
            return Leader(world).lead(lambda: _already_done(data, run, config))
        elif stored and stored.init_from:
            init_from = init_from or Path(stored.init_from.path)
        with world.together():
            if earlier := FinishedRun(init_from) if init_from else None:
                check_compatible(earlier, config)
        model = earlier.version if earlier else "not set"
        world.agree({"the model of --init-from": model}, "Give every machine the same run, on storage that they share")
        return train_and_store(data, run, config, world, stored is not None, Start(earlier), debug)
