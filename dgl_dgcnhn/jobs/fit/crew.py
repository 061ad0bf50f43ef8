"""Rank 0 runs the search as if alone, and calls on all ranks for each training."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from dgl_dgcnhn.common.garbage import collect_if_alive
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.distributed.leader import Leader, Order
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.source import Source, open_source
from dgl_dgcnhn.ranking.owned import rows_from_owners
from dgl_dgcnhn.training import layouts
from dgl_dgcnhn.training.local_model import LocalModel
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.trainer import Trainer

T = TypeVar("T")

_SEARCHING = "rank 0's search"
_TIMED_STEPS = {"cpu": (1, 2), "cuda": (5, 10)}  # before the clock starts, and on the clock


class Crew:
    def __init__(self, world: World, scratch: Path) -> None:
        self._world, self._leader, self._scratch = world, Leader(world), scratch
        self._dataset: Dataset | None = None  # on rank 0
        self._source: Source | None = None
        self._last_model: weakref.ref[LocalModel] | None = None

    def lead(self, work: Callable[[], T]) -> T:
        """Every rank calls it and gets the result. Only `work`, on rank 0, may call the other methods."""

        def obey(order: Order) -> None:
            with suppress(UserError):  # all ranks meet it, and rank 0 decides what follows
                getattr(self, order[0])(*order[1:])
            self._world.doing = _SEARCHING

        self._world.doing = _SEARCHING
        result = self._leader.lead(work, obey)
        self._dataset = self._source = None
        collect_if_alive(self._last_model)
        return result

    def _call(self, task: Callable[..., T], *arguments: Any) -> T:
        with self._leader.ordering((task.__name__, *arguments)):
            return task(*arguments)

    def load(self, dataset: Dataset, config: Config) -> None:
        self._dataset = dataset
        self._call(self._load, config)

    def check_memory(self, config: Config) -> None:
        self._call(self._check_memory, config)

    def step_seconds(self, config: Config) -> float:
        return self._call(self._step_seconds, config)

    def embeddings(self, config: Config, users: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Trains on the loaded data, and gives the vectors of `users` and of all items."""
        return self._call(self._embeddings, config, users)

    def _load(self, config: Config) -> None:
        self._source = None  # freed before its successor is made
        self._source = open_source(self._dataset, config, self._world, self._scratch)

    def _check_memory(self, config: Config) -> Source:
        assert self._source is not None
        collect_if_alive(self._last_model)
        layouts.check(self._source.share(config), self._world)
        return self._source

    def _trainer(self, config: Config) -> Trainer:
        source = self._check_memory(config)
        model = LocalModel(source.part, config, self._world, source.layout)
        self._last_model = weakref.ref(model)
        return Trainer(model, source.summary["splits"]["train"])

    def _step_seconds(self, config: Config) -> float:
        trainer, clock = self._trainer(config), []
        for steps in _TIMED_STEPS[self._world.device.type]:
            for _ in range(steps):
                trainer.step(0)
            trainer.take_loss()
            clock.append(time.perf_counter())
        return (clock[1] - clock[0]) / steps

    def _embeddings(self, config: Config, users: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        loop = Loop(self._trainer(config), None)
        loop.fit()
        nodes, final = loop.model.piece.nodes, loop.model.embeddings()
        del loop
        return (
            rows_from_owners(nodes["user"], final["user"], self._world, users),
            rows_from_owners(nodes["item"], final["item"], self._world, np.arange(nodes["item"].total)),
        )
