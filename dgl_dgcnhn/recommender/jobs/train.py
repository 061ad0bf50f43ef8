"""One `train` command, from settings to a finished run."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.pairs import AGES
from dgl_dgcnhn.data.summary import OfData, same_data
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.finish import finish
from dgl_dgcnhn.recommender.jobs.settings import on_these_ranks, resolve_config, runtime_of, with_tables_found
from dgl_dgcnhn.recommender.model.memory import estimate_with_model
from dgl_dgcnhn.recommender.model.model import Model, check_blend
from dgl_dgcnhn.recommender.records.published import FinishedRun, check_own_model, settle
from dgl_dgcnhn.recommender.records.runs import Metrics, RunFolder, Tested
from dgl_dgcnhn.recommender.search.epochs import fit_with_terms
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.log import Context
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.trainer.distributed.folder import claimed
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.job import Start, check_tensorboard, read_source, training_in
from dgl_dgcnhn.trainer.parts import parts_in, read_manifest
from dgl_dgcnhn.trainer.recipe import LogSize, resolved
from dgl_dgcnhn.trainer.run_folder import RunInfo, Scores, newest_first
from dgl_dgcnhn.trainer.settings import deciding
from dgl_dgcnhn.trainer.training import layouts
from dgl_dgcnhn.trainer.training.source import agree_on_parts, agree_on_settings
from dgl_dgcnhn.trainer.training.watching import UNWATCHED, Watchers

log = logging.getLogger(__name__)


def train_and_store(
    data: Any,
    run: RunFolder,
    config: Config,
    world: World,
    resumed: bool,
    start: Start,
    context: Context | None = None,
    watchers: Watchers = UNWATCHED,
    tested: Tested | None = None,
    validation: Scores | None = None,
    choose_depth: bool = False,
) -> Metrics:
    """`context` has what the terms start from. A refit on everything is given the results of a model of less data."""
    admit = layouts.check if tested else layouts.announce  # a refit's memory is part of a larger job's
    source, config = read_source(data, run, config, world, estimate_with_model, choose_depth, admit)
    config = resolved(config, LogSize.of(source.summary))
    check_blend(config, source.part.shape, AGES in source.part.edge_data, source.part.order is not None)
    training = training_in(run, source, config, world, resumed, start, watchers)
    progress = training.progress
    minutes = config.train.checkpoint_minutes
    context = replace(context or Context(), checkpoints=run.checkpoints, checkpoint_minutes=minutes)
    embeddings, log = fit_with_terms(training, config, context)
    model = Model.fit(log, embeddings, config)
    del source, training, embeddings
    return finish(model, log, progress, run, tested, validation)


def restarted(job: Job | None, stored: Callable[[], Job | None]) -> bool:
    """Whether an earlier attempt of this very job was the last to write the folder."""
    with suppress(UserError):  # then it is no run of ours
        return job is not None and job.restarts(stored())
    return False


def _continued(run: RunFolder, resume: bool, job: Job | None) -> RunInfo | None:
    """On rank 0: the stored run, if it is to be resumed."""
    if run.exists() and (resume or restarted(job, lambda: run.info().job)):
        settle(run)
        if newest_first(run.checkpoints):
            check_own_model(run)
        info = run.info()
        return replace(info, settings=with_tables_found(info.settings, run.path))
    run.check_unused()
    if resume:
        log.warning("%s holds no run to resume, so one starts now.", run.path)
    return None


def _already_done(data: Any, run: RunFolder, config: Config) -> Metrics:
    """For a run with a model and no checkpoint, which could only be trained again from the start."""
    done = FinishedRun(run.path)
    given: OfData = read_manifest(parts) if (parts := parts_in(data)) else read_dataset(data, config.data)
    if not same_data(given, done.info()) or deciding(config.settings()) != deciding(done.config.settings()):
        raise UserError(
            f"The run in {run.path} has finished with other data or settings, and has no checkpoint to resume from. "
            f"Use --init-from {run.path} with a new --out."
        )
    log.warning("The run in %s has finished, and has no checkpoint. It stays as it is.", run.path)
    return done.metrics()


def train(
    data: Any,
    out: Location,
    stated: Settings,
    resume: bool = False,
    init_from: Location | None = None,
    watchers: Watchers = UNWATCHED,
) -> Metrics:
    """Every rank calls it, and every rank gets the metrics."""
    run = RunFolder(out)
    runtime = runtime_of(stated, run.info().settings if resume and run.exists() else None)
    with joined(runtime) as world, claimed(out, world):
        stored = world.from_leader(lambda: _continued(run, resume, world.job))
        agree_on_parts(data, world)
        with world.together():
            config = resolve_config(data, stated, on_these_ranks(stored.settings, data, world.size) if stored else None)
            if watchers.debug and world.size > 1:
                raise UserError("--debug runs in one process. Start it without torchrun.")
        agree_on_settings(config, world)
        world.agree({"--trace": f"{watchers.steps} steps" if watchers.trace else "not set"}, "Give it to all or none")
        check_tensorboard(config, world)
        if stored and world.from_leader(lambda: bool(newest_first(run.checkpoints))):
            init_from = None  # its start is behind it
        elif stored and world.from_leader(run.model_folder.exists):
            return Leader(world).lead(lambda: _already_done(data, run, config))
        elif stored and stored.init_from:
            init_from = init_from or Path(stored.init_from.path)
        with world.together():
            if earlier := FinishedRun(init_from) if init_from else None:
                earlier.as_a_start().check_compatible(config)
        model = earlier.version if earlier else "not set"
        world.agree({"the model of --init-from": model}, "Give every machine the same run, on storage that they share")
        start = Start(run=earlier.as_a_start() if earlier else None)
        resumed = stored is not None
        choose_depth = not resumed and "model.layers" not in stated
        return train_and_store(data, run, config, world, resumed, start, watchers=watchers, choose_depth=choose_depth)
