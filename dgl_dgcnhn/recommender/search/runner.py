"""Rank 0 runs a search as if alone, and calls on all ranks for each training and each solve.

Where one device trains faster than all of them together, each rank gets the whole graph and trains by itself.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.memory import collect_if_alive, release_free_pages
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import AGES
from dgl_dgcnhn.errors import UserError, explaining_memory
from dgl_dgcnhn.recommender.model.memory import estimate_with_model
from dgl_dgcnhn.recommender.model.model import check_blend
from dgl_dgcnhn.recommender.search.epochs import fit_with_terms
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.log import Context, TrainingLog
from dgl_dgcnhn.recommender.terms.solutions import Solve
from dgl_dgcnhn.recommender.terms.term import Tables
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.folder import shared_folder
from dgl_dgcnhn.trainer.distributed.leader import Leader, Order, each_by_itself
from dgl_dgcnhn.trainer.distributed.recovery import surviving_memory
from dgl_dgcnhn.trainer.distributed.rows import all_rows
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start, Training
from dgl_dgcnhn.trainer.layout import ALONE, Workload
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import Sizes, side_tables_of
from dgl_dgcnhn.trainer.recipe import LogSize, resolved
from dgl_dgcnhn.trainer.run_folder import Progress
from dgl_dgcnhn.trainer.training import layouts
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.memory import available
from dgl_dgcnhn.trainer.training.probe import measure_rates, seconds_of_a_step
from dgl_dgcnhn.trainer.training.sampler import check_drawable
from dgl_dgcnhn.trainer.training.source import Source, open_layouts, open_source

T = TypeVar("T")
_SEARCHING = "rank 0's search"


class Job(NamedTuple):
    """A training whose embeddings are stored. Only new users need their `inner_layers`."""

    config: Config
    start: Start
    out: Location
    inner_layers: bool


def best_layout(dataset: Dataset, config: Config, world: World) -> Workload:
    """Returns a rank's share in the layout that should be fastest among those that fit, which may be one rank alone."""
    summary = dataset.summary()
    side_tables = side_tables_of(dataset)
    is_stated = (config.runtime.parallel, config.runtime.column_ranks) != ("auto", "auto")
    possible = [*([] if is_stated else [ALONE]), *open_layouts(config, world.size)]

    def sizes(parts: int) -> list[Sizes]:
        return [layouts.projected_sizes(summary, parts)]

    limit = available(config, world)
    costs = sizes, world.device, limit, side_tables, estimate_with_model, world.rates
    best = layouts.options(config, summary, possible, *costs)[0]
    return Workload(config, sizes(best.layout.parts)[0], summary, best.layout, side_tables)


class TrialRunner:
    """Every rank calls `lead`. Only its `work`, on rank 0, calls the other methods."""

    def __init__(self, world: World, scratch: Location) -> None:
        self.world = world
        self.data: Any = None  # that was loaded last, on rank 0
        self._leader = Leader(world)
        self._scratch = scratch
        self._team = world  # the ranks that share a training
        self._source: Source | None = None
        self._last_model: weakref.ref[LocalModel] | None = None

    @property
    def side_by_side(self) -> int:
        """The number of trainings that can run at a time."""
        return self.world.size // self._team.size

    def lead(self, work: Callable[[], T]) -> T:
        """Returns the result of `work` on every rank."""

        def obey(order: Order) -> None:
            task, *arguments = order
            with suppress(UserError):  # all ranks meet it, and rank 0 decides what follows
                self._do(task, *arguments)
            self.world.doing = _SEARCHING

        self.world.doing = _SEARCHING
        result = self._leader.lead(work, obey)
        self.data = self._source = None
        collect_if_alive(self._last_model)
        return result

    def _on_all_ranks(self, task: Callable[..., T], *arguments: Any) -> T:
        with self._leader.ordering((task, *arguments)):
            return self._do(task, *arguments)

    def _do(self, task: Callable[..., T], *arguments: Any) -> T:
        return surviving_memory(self.world, lambda: task(self, *arguments))

    def _on_the_team(self, task: Callable[..., T], *arguments: Any) -> T:
        if self._team is self.world:
            return self._on_all_ranks(task, *arguments)
        return surviving_memory(self._team, lambda: task(self, *arguments))

    def measure_rates(self, config: Config, size: LogSize) -> None:
        """Measures what `best_layout` goes by."""
        if self.world.size > 1:
            self._on_all_ranks(TrialRunner._measure_rates, config, size)

    def load(self, data: Any, config: Config) -> Source:
        """Readies the data for the trainings that follow."""
        self.data = data
        self._source = None  # freed before its successor is made
        if self.world.size == 1 or best_layout(data, config, self.world).layout != ALONE:
            return self._on_all_ranks(TrialRunner._load, config)
        self._source = open_source(data, config, self.world.alone(), self._scratch, estimate_with_model)
        self._on_all_ranks(TrialRunner._copy_the_source)
        return self._source

    def unload(self) -> None:
        """Frees the graph, for work that needs none."""
        self.data = None
        self._on_all_ranks(TrialRunner._unload)

    def resolved(self, config: Config) -> Config:
        """Returns the config with the automatic values for the data that was loaded last."""
        assert self._source is not None
        return resolved(config, LogSize.of(self._source.summary))

    def check_memory(self, config: Config) -> int:
        """Returns the bytes that a job with that config needs on this rank, unless any rank lacks them."""
        return self._on_the_team(TrialRunner._check_memory, config)

    def step_seconds(self, config: Config) -> float:
        return self._on_the_team(TrialRunner._step_seconds, config)

    def progress(self, config: Config) -> Progress:
        """Trains, and returns how the validation went."""
        return self._on_the_team(TrialRunner._progress, config)

    def train(self, job: Job) -> None:
        files.remove(job.out)
        self._on_the_team(TrialRunner._train, job)

    def train_side_by_side(self, jobs: Sequence[Sequence[Job]]) -> None:
        """Each rank runs one list of jobs, until one fails. That one stores nothing."""
        for job in chain(*jobs):
            files.remove(job.out)
        self._on_all_ranks(TrialRunner._train_side_by_side, jobs)

    def solve(self, solve: Solve, by_user: csr_array, items: np.ndarray) -> csr_array:
        """Returns what `solve` does, with the items shared out over all ranks."""
        if self.world.size == 1:
            return solve(by_user, items)
        with self._leader.ordering((TrialRunner._solve, None)):
            return self._do(TrialRunner._solve, (solve, by_user, items))

    def train_terms(self, config: Config, learned: Tables) -> Tables:
        """Returns the tables of the terms that train, warm-started from those that they have `learned`."""
        return self._on_the_team(TrialRunner._train_terms, config, learned)

    def term_epoch_seconds(self, config: Config) -> float:
        """Returns how long the terms that train take for a pass over the log."""
        return self._on_the_team(TrialRunner._term_epoch_seconds, config)

    def _measure_rates(self, config: Config, size: LogSize) -> None:
        measure_rates(config, size, self.world)

    def _unload(self) -> None:
        self._source = None
        collect_if_alive(self._last_model)
        release_free_pages()

    def _load(self, config: Config) -> Source:
        self._source = None
        self._team = self.world
        self._source = open_source(self.data, config, self.world, self._scratch, estimate_with_model)
        return self._source

    def _copy_the_source(self) -> None:
        self._team = self.world.alone()
        self._source = self.world.broadcast(self._source if self.world.leads else None)

    def _solve(self, of_rank_zero: tuple[Solve, csr_array, np.ndarray] | None) -> csr_array:
        solve, by_user, items = self.world.broadcast(of_rank_zero)
        own = items[self.world.rank :: self.world.size]
        with self.world.together(), each_by_itself(self.world):
            rows = solve(by_user, own)
        return all_rows(own, rows, self.world)

    def _check_memory(self, config: Config) -> int:
        assert self._source is not None
        collect_if_alive(self._last_model)
        release_free_pages()
        return layouts.check(self._source.workload(config), self._team, estimate_with_model)

    def _training(self, config: Config, start: Start = FROM_SCRATCH) -> Training:
        assert self._source is not None
        self._check_memory(config)
        training = Training(self._source, config, self._team, start)
        self._last_model = weakref.ref(training.local)
        return training

    def _step_seconds(self, config: Config) -> float:
        return seconds_of_a_step(self._training(config).loop.trainer)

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
        piece = Grid(self._team, self._source.layout, config.model.dim).piece_of(self._source.part)
        return TrainingLog.of_part(piece, self._team, Context(config.train.seed, learned=learned))

    def _train_terms(self, config: Config, learned: Tables) -> Tables:
        log = self._log(config, learned)
        terms = (term for term in config.blend.widest().terms if term.trains)
        return {name: table for term in terms for name, table in term.fit(log, None).items()}

    def _term_epoch_seconds(self, config: Config) -> float:
        log = self._log(config, {})
        return sum(term.epoch_seconds(log) for term in config.blend.terms)

    def _train(self, job: Job) -> None:
        embeddings = self._training(job.config, job.start).fit()
        with shared_folder(job.out, self._team) as folder:
            embeddings.save(folder)
            if job.inner_layers:
                embeddings.save_inner_layers(folder)

    def _train_side_by_side(self, jobs: Sequence[Sequence[Job]]) -> None:
        with each_by_itself(self.world), suppress(UserError), explaining_memory():
            for job in jobs[self.world.rank] if self.world.rank < len(jobs) else ():
                self._train(job)
