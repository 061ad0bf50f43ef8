"""One `train` command, from settings to a finished run."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

from dgl_dgcnhn import storage
from dgl_dgcnhn.config import Config, Settings, make_config
from dgl_dgcnhn.data.dataset import describe
from dgl_dgcnhn.distributed.world import World, join, restart_count
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.parts import holds_parts, read_manifest
from dgl_dgcnhn.runs import FinishedRun, RunFolder
from dgl_dgcnhn.training import checkpoints
from dgl_dgcnhn.training.debug import Debug, debug_fit
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.results import finish
from dgl_dgcnhn.training.source import Source, open_source
from dgl_dgcnhn.training.trainer import Trainer
from dgl_dgcnhn.training.warm_start import check_compatible, warm_start

log = logging.getLogger(__name__)

_FREE_ON_RESUME = ("runtime.", "eval.k", "train.epochs", "train.patience", "train.eval_every", "train.checkpoint_")


def _first_difference(config: Config, stored: Settings) -> tuple[str, Any, Any] | None:
    now, before = config.settings(), make_config(stored).settings()
    return next(((key, before[key], now[key]) for key in stored if now[key] != before[key]), None)


def resolve_config(data: Any, stated: Settings, resumed: RunFolder | None = None) -> Config:
    """What the user stated, over what the parts and a resumed run fix, over the defaults."""
    of_parts = {f"data.{k}": v for k, v in read_manifest(Path(data)).data.items()} if holds_parts(data) else {}
    of_run = make_config(resumed.info()["settings"]).settings() if resumed else {}
    config = make_config(of_run | of_parts | stated)
    if difference := _first_difference(config, of_parts):
        key, before, now = difference
        raise UserError(
            f"{data} was partitioned with {key}={before}, not {now}. Drop the setting, or partition again with it."
        )
    config = config.resolved()
    if difference := _first_difference(config, {k: v for k, v in of_run.items() if not k.startswith(_FREE_ON_RESUME)}):
        key, before, now = difference
        raise UserError(f"The run to resume has {key}={before}, not {now}. Keep that value, or choose another --out.")
    return config


def _record_start(run: RunFolder, source: Source, config: Config, resumed: bool) -> None:
    if resumed and run.info()["fingerprint"] != source.fingerprint:
        raise UserError(
            f"{run.path} was trained on other data. Give the same data, or use --init-from with a new --out."
        )
    for ntype, ids in source.ids.items():
        with storage.staged(storage.ids_path(run.path, ntype)) as staging:
            storage.write_ids(staging, ids)
    source.ids.clear()
    if not resumed:
        run.describe(config, source.fingerprint, source.summary)


def prepare(
    data: Any, run: RunFolder, config: Config, world: World, resumed: bool, earlier: FinishedRun | None
) -> Loop:
    source = open_source(data, config, world, run.path / ".parts")
    describe(source.summary)
    loop = Loop(Trainer(source.part, config, world, source.summary["splits"]["train"]), run)
    with world.together():
        if world.leads:
            _record_start(run, source, config, resumed)
    if resumed and (restored := checkpoints.restore(run.checkpoints, loop.trainer)):
        loop.progress, loop.best = restored
        if loop.progress.step > loop.trainer.total_steps:
            raise UserError(f"The run in {run.path} is already past epoch {config.train.epochs}. Raise train.epochs.")
        log.info("Resuming after step %d.", loop.progress.step)
    elif earlier is not None:
        with world.together():
            warm_start(loop.trainer, run, earlier)
    with world.together():
        if world.leads and resumed:
            run.describe(config, source.fingerprint, source.summary)
            # The run is unfinished again. Its last model still serves, until the new one replaces it.
            run.metrics_file.unlink(missing_ok=True)
    return loop


def train(
    data: Any,
    out: Path,
    stated: Settings,
    resume: bool = False,
    init_from: Path | None = None,
    debug: Debug | None = None,
) -> dict[str, Any]:
    """Every rank calls it, and every rank gets the metrics."""
    run = RunFolder(out)
    # A restart continues an unfinished run. A finished one in the folder is the very error that caused the restart.
    resumed = run.exists() and (resume or (restart_count() > 0 and not run.metrics_file.exists()))
    if debug:
        stated = stated | {"runtime.cuda_graph": False}
    config = resolve_config(data, stated, run if resumed else None)
    world = join(config.runtime)
    with world.together():
        if debug and world.size > 1:
            raise UserError("--debug runs in one process. Start it without torchrun.")
        if config.runtime.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise UserError("runtime.tensorboard needs TensorBoard. Install the tensorboard extra, or turn it off.")
        if not resumed:
            run.check_unused()
        earlier = FinishedRun(init_from) if init_from else None
        if earlier:
            check_compatible(earlier, config)
    if len(set(world.gather(resumed))) > 1:
        raise UserError(f"Only some ranks see the run in {run.path}. Put it on storage that all nodes share.")
    if resume and not resumed:
        log.warning("%s holds no run to resume, so one starts now.", run.path)

    loop = prepare(data, run, config, world, resumed, earlier)
    runtime = config.runtime
    kernel = "stock" if runtime.kernel == "stock" else "fused"
    log.info(
        f"Training on {world.size} x {world.device.type}: {kernel} kernel, {runtime.precision}, {runtime.parallel}."
    )
    if debug:
        debug_fit(loop, debug)
    else:
        loop.fit()
    return finish(loop.trainer, loop.progress, run)
