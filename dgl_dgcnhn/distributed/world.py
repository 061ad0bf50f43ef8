"""The ranks of one job. With a single rank, every collective is a no-op."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dgl_dgcnhn.config import RuntimeConfig
from dgl_dgcnhn.distributed.devices import choose_device, usable_cores
from dgl_dgcnhn.distributed.rendezvous import fresh_store
from dgl_dgcnhn.errors import LostRank, UserError, first_line

T = TypeVar("T")

_BACKENDS = {"gloo": "gloo", "nccl": "cpu:gloo,cuda:nccl"}  # votes and small values always travel as CPU tensors
_TIMED_OUT = ("Timed out", "timed out", "timeout")
_CLOSED = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Socket closed")


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    timeout: float = 300  # seconds that a collective waits
    backends: str = "gloo"  # as torch.distributed names them
    doing: str = "the start of the job"  # for the message when a rank is lost
    group: dist.ProcessGroup | None = None  # where that isn't the default one

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in the order of the ranks, on every rank."""
        if self.size == 1:
            return rows
        counts = self.gather(len(rows))
        whole = np.empty((sum(counts), *rows.shape[1:]), rows.dtype)
        for source, piece in enumerate(np.split(whole, np.cumsum(counts)[:-1])):
            if source == self.rank:
                piece[:] = rows
            dist.broadcast(torch.from_numpy(piece), group=self.group, group_src=source)
        return whole

    def all_to_all(self, out: torch.Tensor, rows: torch.Tensor, out_counts: list[int], counts: list[int]) -> None:
        dist.all_to_all_single(out, rows, out_counts, counts, self.group)

    def split(self, teams: tuple[range, ...]) -> "World":
        """A collective: this rank's team as a world. The teams are of one size."""
        own = next(team for team in teams if self.rank in team)
        if len(teams) == 1:
            return self
        group = _group_of(teams, self) if len(own) > 1 else None
        return replace(self, rank=own.index(self.rank), size=len(own), group=group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A `UserError` on any rank is raised on all of them, so none is left waiting. No collectives inside."""
        try:
            yield
        except UserError as error:
            self._raise_first(error)
        else:
            self._raise_first(None)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only rank 0 does `work`. Every rank gets its small result, or its `UserError`."""
        with self.together():
            result = work() if self.leads else None
        return self.gather(result)[0]

    def _raise_first(self, own: UserError | None) -> None:
        errors = [error for error in self.gather(own) if error is not None]
        del own  # a frame that holds the error it raises is a reference cycle, and would keep the tables alive
        del errors[1:]
        if errors:
            raise errors.pop()


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Gloo's socket thread spins for a lock, so on a busy core it must not preempt the lock's holder.

    Threads inherit the policy of the one that starts them. With a rank on every core, a small all-reduce then takes a
    quarter of the time; it takes about twice as long where other programs compete for those cores.
    """
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):  # only Linux has the policy, and a sandbox may refuse it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


# Kept, since a search builds many models, and each group holds threads and sockets.
_subgroups: dict[tuple[Any, ...], dist.ProcessGroup] = {}


@_new_threads_wait_their_turn()
def _group_of(teams: tuple[range, ...], world: World) -> dist.ProcessGroup:
    """A collective: returns the process group of this rank's team."""
    key = dist.group.WORLD, teams, world.timeout, world.backends
    if key not in _subgroups:
        timeout = timedelta(seconds=world.timeout)
        _subgroups[key] = dist.new_subgroups_by_enumeration(list(map(list, teams)), timeout, world.backends)[0]
    return _subgroups[key]


def choose_backend(request: str, device: torch.device, local_size: int) -> tuple[str, str]:
    """The backend, and why."""
    if device.type == "cpu":
        obstacle = "the ranks run on CPUs"
    elif local_size > torch.cuda.device_count():
        obstacle = "ranks share a GPU"
    elif not dist.is_nccl_available():
        obstacle = "this torch has no NCCL"
    else:
        return ("gloo", "runtime.backend asks for it") if request == "gloo" else ("nccl", "each rank has its own GPU")
    if request == "nccl":
        raise UserError(f"runtime.backend=nccl can't be used, because {obstacle}. Use runtime.backend=auto")
    return "gloo", obstacle


_formed: dict[dist.ProcessGroup | None, str] = {}  # the default group and its backends, unless the caller made it


def _leave() -> None:
    """Gloo's threads end with their group. One that frees a tensor while Python shuts down aborts the process."""
    if hasattr(sys, "last_value") or not (_formed or _subgroups):  # an uncaught exception sets that
        return
    if dist.group.WORLD in _formed:
        dist.destroy_process_group()
    else:  # the caller's own group is the caller's to end
        for key in _subgroups:
            if key[0] is dist.group.WORLD:
                dist.destroy_process_group(_subgroups[key])
    _formed.clear()
    _subgroups.clear()
    gc.collect()


@contextmanager
def _naming_the_step(world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if world.size > 1 and any(sign in text for sign in _TIMED_OUT):
            raise LostRank(
                f"Rank {world.rank} waited {world.timeout / 60:g} minutes for another rank, in {world.doing}. "
                "See which one is gone or stuck, then use --resume. If it is only slow, raise runtime.timeout_minutes."
            ) from None
        if world.size > 1 and (isinstance(error, dist.DistNetworkError) or any(sign in text for sign in _CLOSED)):
            raise LostRank(
                f"Rank {world.rank} lost another rank, in {world.doing}. See why that one ended, then use --resume."
            ) from None
        raise


@contextmanager
def joined(runtime: RuntimeConfig) -> Iterator[World]:
    """For a whole job. After a failure, other ranks may be stuck in a collective, and NCCL's farewell would wait for
    them forever. So only a process whose last job succeeded says it."""
    atexit.unregister(_leave)
    with _naming_the_step(world := join(runtime)):
        yield world
    atexit.unregister(_leave)
    atexit.register(_leave)


@_new_threads_wait_their_turn()
def _form_group(world: World) -> None:
    # Imported later, as DDP does, its default arguments would keep the group alive past `_leave`.
    import torch.distributed.nn.functional  # noqa: F401

    timeout = timedelta(seconds=world.timeout)
    with _naming_the_step(world):
        store = fresh_store(world.rank, world.size, timeout)
    try:
        dist.init_process_group(world.backends, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    except RuntimeError as error:
        raise LostRank(
            f"Rank {world.rank} can't connect to the others: {first_line(error)}. If none of them has ended, "
            "set GLOO_SOCKET_IFNAME to the network interface that they share; `dgcnhn doctor` lists them."
        ) from None
    _formed[dist.group.WORLD] = world.backends


def join(runtime: RuntimeConfig) -> World:
    """This process's place under torchrun, or a world of one. The process group lasts until the process ends."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = choose_device(runtime.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    elif local_size > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":  # torchrun's default, not a choice
        torch.set_num_threads(max(1, usable_cores() // local_size))
    if size == 1:
        return World(device)
    backends = _BACKENDS[choose_backend(runtime.backend, device, local_size)[0]]
    world = World(device, int(os.environ.get("RANK", 0)), size, local_size, 60 * runtime.timeout_minutes, backends)
    if not dist.is_initialized():
        _form_group(world)
    world = replace(world, rank=dist.get_rank(), size=dist.get_world_size())
    if _formed.get(dist.group.WORLD) != backends:
        # A caller's group may have no backend for CPU tensors, as after init_process_group("nccl"), or for the GPU's.
        world.group = _group_of((range(world.size),), world)
    return world
