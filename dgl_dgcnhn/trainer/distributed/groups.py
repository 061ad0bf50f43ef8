"""The process groups that this package has made. They last until the process ends, since each job can use them."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dgl_dgcnhn.errors import LostRank, first_line
from dgl_dgcnhn.trainer.distributed.rendezvous import Rendezvous

_GLOO_TRIES = 5  # to connect, each for as long as its timeout
_SHORTEST_TRY = 5  # seconds

_default: dict[dist.ProcessGroup | None, str] = {}  # the default group and its backends, unless the caller made it
_subgroups: dict[tuple[Any, ...], dist.ProcessGroup] = {}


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


@_new_threads_wait_their_turn()
def group_of(teams: tuple[range, ...], timeout: float, backends: str) -> dist.ProcessGroup:
    """A collective: returns the process group of this rank's team."""
    key = dist.group.WORLD, teams, timeout, backends
    if key not in _subgroups:
        ranks = list(map(list, teams))
        _subgroups[key] = dist.new_subgroups_by_enumeration(ranks, timedelta(seconds=timeout), backends)[0]
    return _subgroups[key]


@_new_threads_wait_their_turn()
def _form_default(rendezvous: Rendezvous, timeout: float, backends: str) -> None:
    # Imported later, as DDP does, its default arguments would keep the group alive past `drop_all`.
    import torch.distributed.nn.functional  # noqa: F401

    rank = rendezvous.rank
    size = rendezvous.size
    try:
        # The real group would wait several timeouts for a rank that it can't reach.
        one_try = timedelta(seconds=max(timeout / _GLOO_TRIES, _SHORTEST_TRY))
        probe = dist.ProcessGroupGloo(rendezvous.new_prefix(), rank, size, one_try)
        store = rendezvous.new_prefix()
        dist.init_process_group(backends, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
        del probe  # any sooner, another rank might still be connecting to it
    except RuntimeError as error:
        raise LostRank(
            f"Rank {rank} can't connect to the others: {first_line(error)}. If none of them has ended, "
            "set GLOO_SOCKET_IFNAME to the network interface that they share; `dgcnhn doctor` lists them."
        ) from None
    _default[dist.group.WORLD] = backends


def group_of_all(rendezvous: Rendezvous, timeout: float, backends: str) -> dist.ProcessGroup | None:
    """A collective: returns the group of all ranks, or None if that is the default group."""
    if not dist.is_initialized():
        _form_default(rendezvous, timeout, backends)
    if _default.get(dist.group.WORLD) == backends:
        return None
    # A caller's group may have no backend for CPU tensors, as after init_process_group("nccl"), or for the GPU's.
    return group_of((range(rendezvous.size),), timeout, backends)


def abort_all() -> None:
    """Ends the operations that NCCL has under way. Any thread may call it."""
    for group in (*_subgroups.values(), *_default):
        if group is not None:
            group.abort()


def drop_all() -> None:
    """Once nothing else refers to a group, its threads end and its connections close."""
    if dist.group.WORLD in _default:
        dist.destroy_process_group()
    else:  # the caller's own group is the caller's to end
        for key in _subgroups:
            if key[0] is dist.group.WORLD:
                dist.destroy_process_group(_subgroups[key])
    had_some = bool(_default or _subgroups)
    _default.clear()
    _subgroups.clear()
    if had_some:
        gc.collect()
