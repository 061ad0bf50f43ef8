"""Rank 0 runs a search as if alone, and calls on all ranks for each training."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from dgl_dgcnhn.common.memory import collect_if_alive
from dgl_dgcnhn.data.pairs import AGES
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.model.memory import estimate_with_model
from dgl_dgcnhn.recommender.model.model import check_blend
from dgl_dgcnhn.recommender.search.epochs import fit_with_terms
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.log import Context, TrainingLog
from dgl_dgcnhn.recommender.terms.term import Tables
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.distributed.folder import shared_folder
from dgl_dgcnhn.trainer.distributed.leader import Leader, Order
from dgl_dgcnhn.trainer.distributed.recovery import surviving_memory
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.embeddings import StoredEmbeddings
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start, Training
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.recipe import LogSize, resolved
from dgl_dgcnhn.trainer.run_folder import Progress
from dgl_dgcnhn.trainer.training import layouts
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.sampler import check_drawable
from dgl_dgcnhn.trainer.training.source import Source, open_source

T = TypeVar("T")
_SEARCHING = "rank 0's search"
_TIMED_STEPS = {"cpu": (1, 2), "cuda": (5, 10)}  # before the clock starts, and on the clock


class TrialRunner:
    """Every rank calls `lead`. Only its `work`, on rank 0, calls the other methods."""

    def __init__(self, world: World, scratch: Path) -> None:
        self.world = world
        self._leader = Leader(world)
        self._scratch = scratch
        self._data: Any = None  # on rank 0
        self._source: Source | None = None
        self._last_model: weakref.ref[LocalModel] | None = None

    def lead(self, work: Callable[[], T]) -> T:
        """Returns the result of `work` on every rank."""

        def obey(order: Order) -> None:
            task, *arguments = order
            with suppress(UserError):  # all ranks meet it, and rank 0 decides what follows
                self._do(task, *arguments)
            self.world.doing = _SEARCHING

        self.world.doing = _SEARCHING
        result = self._leader.lead(work, obey)
        self._data = self._source = None
        collect_if_alive(self._last_model)
        return result

    def _on_all_ranks(self, task: Callable[..., T], *arguments: Any) -> T:
        with self._leader.ordering((task, *arguments)):
            return self._do(task, *arguments)

    def _do(self, task: Callable[..., T], *arguments: Any) -> T:
        return surviving_memory(self.world, lambda: task(self, *arguments))

    def load(self, data: Any, config: Config) -> Source:
        """Readies the data for the trainings that follow."""
        self._data = data
        return self._on_all_ranks(TrialRunner._load, config)

    def resolved(self, config: Config) -> Config:
        """Returns the config with the automatic values for the data that was loaded last."""
        assert self._source is not None
        return resolved(config, LogSize.of(self._source.summary))

    def check_memory(self, config: Config) -> None:
        self._on_all_ranks(TrialRunner._check_memory, config)

    def step_seconds(self, config: Config) -> float:
        return self._on_all_ranks(TrialRunner._step_seconds, config)

    def progress(self, config: Config) -> Progress:
        """Trains, and returns how the validation went."""
        return self._on_all_ranks(TrialRunner._progress, config)

    def embeddings(self, config: Config, start: Start, out: Path, inner_layers: bool) -> StoredEmbeddings:
        """Trains, and returns the embeddings that it stores in `out`. Only new users need their `inner_layers`."""
        files.remove(out)
        self._on_all_ranks(TrialRunner._store_embeddings, config, start, out, inner_layers)
        return StoredEmbeddings.load(out).on(self.world.device)

    def train_terms(self, config: Config, learned: Tables) -> Tables:
        """Returns the tables of the terms that train, warm-started from those that they have `learned`."""
        return self._on_all_ranks(TrialRunner._train_terms, config, learned)

    def term_epoch_seconds(self, config: Config) -> float:
        """Returns how long the terms that train take for a pass over the log."""
        return self._on_all_ranks(TrialRunner._term_epoch_seconds, config)

    def _load(self, config: Config) -> Source:
        self._source = None  # freed before its successor is made
        self._source = open_source(self._data, config, self.world, self._scratch, estimate_with_model)
        return self._source

    def _check_memory(self, config: Config) -> Source:
        assert self._source is not None
        collect_if_alive(self._last_model)
        layouts.check(self._source.workload(config), self.world, estimate_with_model)
        return self._source

    def _training(self, config: Config, start: Start = FROM_SCRATCH) -> Training:
        training = Training(self._check_memory(config), config, self.world, start)
        self._last_model = weakref.ref(training.local)
        return training

    def _step_seconds(self, config: Config) -> float:
        trainer = self._training(config).loop.trainer
        clock = []
        for steps in _TIMED_STEPS[self.world.device.type]:
            for _ in range(steps):
                trainer.step(0)
            trainer.take_loss()
            clock.append(time.perf_counter())
        return (clock[1] - clock[0]) / steps

    def _progress(self, config: Config) -> Progress:
        assert self._source is not None
        part = self._source.part
        check_blend(config, part.shape, AGES in part.edge_data, part.order is not None)
        check_drawable(part)
        training = self._training(config)
        fit_with_terms(training, config, Context())
        return training.progress

    def _log(self, config: Config, learned: Tables) -> TrainingLog:
        assert self._source is not None
        piece = Grid(self.world, self._source.layout, config.model.dim).piece_of(self._source.part)
        return TrainingLog.of_part(piece, self.world, Context(config.train.seed, learned=learned))

    def _train_terms(self, config: Config, learned: Tables) -> Tables:
        log = self._log(config, learned)
        terms = (term for term in config.blend.widest().terms if term.trains)
        return {name: table for term in terms for name, table in term.fit(log, None).items()}

    def _term_epoch_seconds(self, config: Config) -> float:
        log = self._log(config, {})
        return sum(term.epoch_seconds(log) for term in config.blend.terms)

    def _store_embeddings(self, config: Config, start: Start, out: Path, inner_layers: bool) -> None:
        embeddings = self._training(config, start).fit()
        with shared_folder(out, self.world) as folder:
            embeddings.save(folder)
            if inner_layers:
                embeddings.save_inner_layers(folder)
