"""One training, from a graph to its embeddings."""

import importlib
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dgl_dgcnhn.common.memory import collect_if_alive, release_free_pages
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.common.versions import trainer_versions
from dgl_dgcnhn.data.dataset import Dataset, describe
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.summary import NODE_TYPES, same_data, write_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.trainer.distributed.folder import claimed, seen_by_all, shared_folder
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.embeddings import EarlierRun, StoredEmbeddings
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import Part, parts_in
from dgl_dgcnhn.trainer.recipe import ConfigT, LogSize, resolved, with_automatic_depth
from dgl_dgcnhn.trainer.run_folder import Origin, RunInfo, TrainingFolder
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training import checkpoints, layouts
from dgl_dgcnhn.trainer.training.debug import debug_fit
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.loop import Loop
from dgl_dgcnhn.trainer.training.memory import Estimate, estimate
from dgl_dgcnhn.trainer.training.sampler import check_drawable
from dgl_dgcnhn.trainer.training.source import Admit, Source, agree_on_parts, agree_on_settings, open_source
from dgl_dgcnhn.trainer.training.trained import TrainedEmbeddings
from dgl_dgcnhn.trainer.training.trainer import FULL, Length, Trainer
from dgl_dgcnhn.trainer.training.warm_start import WarmStart, copy_weights, without_leaks
from dgl_dgcnhn.trainer.training.watching import UNWATCHED, Watchers
from dgl_dgcnhn.trainer.training.work import note_a_wasteful_batch
from dgl_dgcnhn.trainer.validation.holdout import Holdout, Ranking
from dgl_dgcnhn.trainer.validation.scorers import Bias, Users
from dgl_dgcnhn.trainer.validation.topk import Lists, top_k_warm_and_cold

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What a training starts from, in place of random weights, and how long it then is."""

    length: Length = FULL
    run: EarlierRun | None = None  # whose weights are matched by raw id
    embeddings: Location | None = None  # or a folder of some under the same global ids


FROM_SCRATCH = Start()


class ByDotProduct(NamedTuple):
    """The paper's ranking. A user without training pairs gets the most popular items."""

    embeddings: TrainedEmbeddings

    def vectors_of(self, users: np.ndarray, history: Pairs | None) -> torch.Tensor:
        return self.embeddings.user_vectors(users)

    def lists(self, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
        popular = Bias(self.embeddings.item_degree.astype(np.float32))
        return top_k_warm_and_cold([(1.0, self.embeddings.dot_product())], [(1.0, popular)], users, k, items)


class Training:
    """Making one is a collective, and so is each method."""

    def __init__(
        self, source: Source, config: TrainerConfig, world: World, start: Start, run: TrainingFolder | None = None,
        watchers: Watchers = UNWATCHED,
    ) -> None:  # fmt: skip
        self._debug_steps = watchers.steps if watchers.debug else None
        self.local = LocalModel(source.part, config, world, source.layout)
        self.loop = Loop(Trainer(self.local, LogSize.of(source.summary), start.length), run, watchers)
        self.progress = self.loop.progress
        if start.embeddings:
            seen_by_all(start.embeddings, world)
            with world.together():
                stored = StoredEmbeddings.load(start.embeddings)
            copy_weights(stored, self.local)
        self.validation = Holdout.of_part(
            self.local.piece, "valid", [config.eval.monitor_k], world, config.data.repeats
        )
        if 0 < (most := config.eval.validation_users) < (users := self.validation.size):
            log.info(f"Validation ranks a fixed sample of {most:,} of {users:,} users; see eval.validation_users.")
            self.validation = self.validation.sampled(most)

    def restore(self, run: TrainingFolder) -> bool:
        """Returns whether there was a checkpoint to resume from."""
        loop = self.loop
        if not (restored := checkpoints.restore(run.checkpoints, loop.trainer)):
            return False
        self.progress, loop.best = restored
        loop.progress = self.progress
        if loop.progress.step > loop.trainer.total_steps:
            raise UserError(f"The run in {run.path} is already past epoch {loop.recipe.epochs}. Raise train.epochs.")
        log.info("Resuming after step %d.", loop.progress.step)
        return True

    def fit(self, ranking: Callable[[TrainedEmbeddings], Ranking] = ByDotProduct) -> TrainedEmbeddings:
        """Returns the embeddings of the epoch whose `ranking` did best on validation data, or else of the last."""
        holdout = self.validation
        local = self.local
        if holdout.size:
            self.loop.validation_scores = lambda: holdout.score(holdout.rank(ranking(TrainedEmbeddings(local))))
        if self._debug_steps:
            debug_fit(self.loop, self._debug_steps)
        else:
            self.loop.fit()
        dropped = weakref.ref(self.loop.trainer)
        del self.loop  # and with it Adam's state and the CUDA graph, to make room for ranking
        collect_if_alive(dropped)
        release_free_pages()
        return TrainedEmbeddings(local)


def check_tensorboard(config: TrainerConfig, world: World) -> None:
    with world.together():
        if config.runtime.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise UserError("runtime.tensorboard needs TensorBoard. Install the tensorboard extra, or turn it off.")


def read_source(
    data: Any, run: TrainingFolder, config: ConfigT, world: World, estimate: Estimate, choose_depth: bool = False,
    admit: Admit = layouts.announce,
) -> tuple[Source, ConfigT]:  # fmt: skip
    """A collective: returns this rank's part and the config with its depth, unless that needs too much memory."""
    source = open_source(data, config, world, run.scratch_parts, estimate, admit, choose_depth)
    release_free_pages()  # of reading and partitioning
    if world.from_leader(
        lambda: not (isinstance(data, Dataset) or parts_in(data))
    ):  # whoever made those has described them
        describe(source.summary)
    size = LogSize.of(source.summary)
    note_a_wasteful_batch(config, size)
    chosen = with_automatic_depth(config, size) if choose_depth else config
    if chosen.model.layers != config.model.layers:
        log.info(
            f"Taking model.layers={chosen.model.layers}, not {config.model.layers}: the degrees of users and items "
            "differ so much that a deeper model would learn little but popularity."
        )
    return source, chosen


def _describe_run(
    run: TrainingFolder,
    source: Source,
    config: TrainerConfig,
    resumed: bool,
    earlier: EarlierRun | None,
    job: Job | None,
) -> RunInfo:
    """Stores what the run is of. A resumed run's new settings wait until its checkpoint has been accepted."""
    before = run.info() if resumed else None
    if before and not same_data(before, source):
        raise UserError(
            f"{run.path} was trained on other data. Give the same data, or use --init-from with a new --out."
        )
    write_ids(run.path, source.ids)
    source.ids.clear()
    origin = Origin(str(earlier.path.resolve()), earlier.fingerprint) if earlier else None
    origin = origin or (before.init_from if before else None)
    info = RunInfo(
        source.fingerprint, source.summary, config.settings(), origin, job, source.event_digest, trainer_versions()
    )
    if not resumed:
        run.describe(info)
    return info


def _warm_start(
    source: Source, run: TrainingFolder, world: World, across: World, earlier: EarlierRun | None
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


def training_in(
    run: TrainingFolder, source: Source, config: TrainerConfig, world: World, resumed: bool, start: Start,
    watchers: Watchers = UNWATCHED,
) -> Training:  # fmt: skip
    """A collective: returns a training that keeps its history and its checkpoints in that folder."""
    world.doing = "building the model"
    check_drawable(source.part)
    config = resolved(config, LogSize.of(source.summary))
    info = world.from_leader(lambda: _describe_run(run, source, config, resumed, start.run, world.job))
    part, warm = _warm_start(source, run, world, Grid(world, source.layout, config.model.dim).across, start.run)
    training = Training(replace(source, part=part), config, world, start, run, watchers)
    if not (resumed and training.restore(run)) and warm and start.run:
        copy_weights(start.run.embeddings, training.local, warm.old_ids)
    world.from_leader(lambda: run.describe(info) if resumed else None)
    runtime = config.runtime
    kernel = "stock" if runtime.kernel == "stock" else "fused"
    held = "" if config.train.attention_gradient else ", attention held constant in backward"
    layout = f", as {source.layout}" if world.size > 1 else ""
    log.info(f"Training on {world.size} x {world.device.type}{layout}: {kernel} kernel, {runtime.precision}{held}.")
    if start.length == FULL:
        log.info(f"It takes {training.loop.recipe}.")
    return training


def train(data: Any, out: Location, settings: Settings) -> StoredEmbeddings:
    """Trains on a log or its parts, and returns the embeddings that it stores in `out`. Every rank calls it."""
    config = TrainerConfig.of(settings)
    run = TrainingFolder(out)
    with joined(config.runtime) as world, claimed(out, world):
        world.from_leader(run.check_unused)
        agree_on_parts(data, world)
        agree_on_settings(config, world)
        check_tensorboard(config, world)
        source, config = read_source(data, run, config, world, estimate, "model.layers" not in settings)
        embeddings = training_in(run, source, config, world, False, FROM_SCRATCH).fit()
        with shared_folder(run.model_folder, world) as folder:
            embeddings.save_inner_layers(folder)
            embeddings.save(folder)
            folder.write(lambda path: write_ids(path, {ntype: run.ids(ntype) for ntype in NODE_TYPES}))
    return StoredEmbeddings.load(run.model_folder)
