"""Rank 0 runs a search as if alone, and calls on all ranks for each training."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from dgl_dgcnhn.common.garbage import collect_if_alive
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.leader import Leader, Order
from dgl_dgcnhn.distributed.recovery import surviving_memory
from dgl_dgcnhn.distributed.rows import rows_from_owners
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.parallel.grid import Grid
from dgl_dgcnhn.recommend.share import ModelShare
from dgl_dgcnhn.search.training import assemble, check_trainable
from dgl_dgcnhn.store.checkpoints import Progress
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.encoder_training import EncoderTraining
from dgl_dgcnhn.terms.log import Context, TrainingLog
from dgl_dgcnhn.terms.sequence import SequenceSettings
from dgl_dgcnhn.training import layouts
from dgl_dgcnhn.training.local_model import LocalModel
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.source import Source, open_source
from dgl_dgcnhn.training.trainer import FULL, Length
from dgl_dgcnhn.training.warm_start import load_rows, save_rows

T = TypeVar("T")
Tables = dict[str, np.ndarray]

_SEARCHING = "rank 0's search"
_TIMED_STEPS = {"cpu": (1, 2), "cuda": (5, 10)}  # before the clock starts, and on the clock


class Stretch(NamedTuple):
    """One training: how long, from the weights in which file, and into which."""

    length: Length = FULL
    start: Path | None = None
    end: Path | None = None


FROM_SCRATCH = Stretch()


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

    def check_memory(self, config: Config) -> None:
        self._on_all_ranks(TrialRunner._check_memory, config)

    def step_seconds(self, config: Config) -> float:
        return self._on_all_ranks(TrialRunner._step_seconds, config)

    def progress(self, config: Config) -> Progress:
        """Trains, and returns how the validation went."""
        return self._on_all_ranks(TrialRunner._progress, config)

    def vectors(
        self, config: Config, users: np.ndarray | Pairs, stretch: Stretch = FROM_SCRATCH
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Trains, and returns the vectors of `users`, which are global ids or new users' items, and of all items."""
        return self._on_all_ranks(TrialRunner._vectors, config, users, stretch)

    def train_terms(self, config: Config, learned: Tables) -> Tables:
        """Returns the tables of the terms that train, which go on from those that they have `learned`."""
        return self._on_all_ranks(TrialRunner._train_terms, config, learned)

    def encoder_epoch_seconds(self, config: Config) -> float:
        return self._on_all_ranks(TrialRunner._encoder_epoch_seconds, config)

    def _load(self, config: Config) -> Source:
        self._source = None  # freed before its successor is made
        self._source = open_source(self._data, config, self.world, self._scratch)
        return self._source

    def _check_memory(self, config: Config) -> Source:
        assert self._source is not None
        collect_if_alive(self._last_model)
        layouts.check(self._source.share(config), self.world)
        return self._source

    def _assemble(self, config: Config, length: Length = FULL) -> tuple[Loop, ModelShare]:
        loop, share = assemble(self._check_memory(config), config, self.world, length=length)
        self._last_model = weakref.ref(share.local)
        return loop, share

    def _step_seconds(self, config: Config) -> float:
        trainer = self._assemble(config)[0].trainer
        clock = []
        for steps in _TIMED_STEPS[self.world.device.type]:
            for _ in range(steps):
                trainer.step(0)
            trainer.take_loss()
            clock.append(time.perf_counter())
        return (clock[1] - clock[0]) / steps

    def _progress(self, config: Config) -> Progress:
        assert self._source is not None
        check_trainable(self._source, config)
        loop, _ = self._assemble(config)
        loop.fit()
        return loop.progress

    def _log(self, config: Config, learned: Tables) -> TrainingLog:
        assert self._source is not None
        piece = Grid(self.world, self._source.layout, config.model.dim).piece_of(self._source.part)
        return TrainingLog.of_part(piece, self.world, Context(config.train.seed, learned=learned))

    def _train_terms(self, config: Config, learned: Tables) -> Tables:
        log = self._log(config, learned)
        return {
            name: table
            for term in TERMS
            if term.trains
            for name, table in term.learn(log, config.blend.widest()).items()
        }

    def _encoder_epoch_seconds(self, config: Config) -> float:
        return EncoderTraining(self._log(config, {}), cast(SequenceSettings, config.blend)).epoch_seconds()

    def _vectors(
        self, config: Config, users: np.ndarray | Pairs, stretch: Stretch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        loop, share = self._assemble(config, stretch.length)
        if stretch.start:
            load_rows(stretch.start, share.local)
        loop.fit()
        del loop
        if stretch.end:
            save_rows(stretch.end, share.local)
        vectors = share.vectors()
        nodes = share.piece.nodes
        items = rows_from_owners(nodes["item"], vectors["item"], self.world, np.arange(nodes["item"].total))
        if isinstance(users, Pairs):
            return share.of_new_users(users, vectors), items
        return rows_from_owners(nodes["user"], vectors["user"], self.world, users), items
