"""How a process becomes a rank: it meets the others, takes a device and a network interface, and connects."""

import atexit
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dgl_dgcnhn.common.versions import trainer_versions
from dgl_dgcnhn.errors import LostRank, Stopped, UserError, explaining_memory
from dgl_dgcnhn.storage.contents import digest_of
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.trainer.distributed import groups
from dgl_dgcnhn.trainer.distributed.devices import CPU, choose_device, usable_cores
from dgl_dgcnhn.trainer.distributed.hosts import check_agreement, interface_of, route_to
from dgl_dgcnhn.trainer.distributed.rendezvous import Rendezvous, launched_as
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.settings import RuntimeConfig

_BACKENDS = {"gloo": "gloo", "nccl": "cpu:gloo,cuda:nccl"}  # votes and small values always travel as CPU tensors
_TIMED_OUT = ("Timed out", "timed out", "timeout")
_CLOSED = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Socket closed")
_SECONDS_TO_TELL = 30
_ATTEMPT = secrets.token_hex(8)

_has_met = False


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


def has_timed_out(error: BaseException) -> bool:
    return any(sign in str(error) for sign in _TIMED_OUT)


@contextmanager
def _naming_the_step(world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if world.size == 1 or isinstance(error, UserError):
            raise
        if has_timed_out(error):
            raise LostRank(
                f"Rank {world.rank} waited {world.timeout / 60:g} minutes for another rank, in {world.doing}. "
                "See which one is gone or stuck, then use --resume. If it is only slow, raise runtime.timeout_minutes."
            ) from None
        if isinstance(error, dist.DistNetworkError) or any(sign in str(error) for sign in _CLOSED):
            raise LostRank(
                f"Rank {world.rank} lost another rank, in {world.doing}. See why that one ended, then use --resume."
            ) from None
        raise


def _agent() -> str | None:
    """Returns a token of this rank's torchrun, which draws a random name for the folder of all its attempts' logs."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return digest_of(str(Path(error_file).parent.parent.parent)) if error_file else None


def _job_of(agents: list[str | None]) -> Job | None:
    return Job(_ATTEMPT, sorted({agent for agent in agents if agent})) if any(agents) else None


def _introduction() -> dict[str, Any]:
    route = route_to(master) if (master := os.environ.get("MASTER_ADDR")) else None
    return {
        "versions": trainer_versions(),
        "agent": _agent(),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "address": route.source if route and not route.is_loopback else None,
    }


def _choose_interface(addresses: list[str | None], rank: int) -> None:
    """Gloo would listen where the host's name leads, which on Debian and Ubuntu is the loopback interface.

    `addresses` are those from which the ranks reach rank 0. Its own machine may have none, and takes the way back.
    """
    toward = addresses[rank] or next(filter(None, addresses), os.environ.get("MASTER_ADDR"))
    if toward and (route := route_to(toward)) and (interface := interface_of(route.source)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _take_a_device(runtime: RuntimeConfig, local_rank: int | None) -> torch.device:
    device = choose_device(runtime.device, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    return device


def _share_the_cores(world: World, runtime: RuntimeConfig) -> None:
    is_chosen = runtime.threads or os.environ.get("OMP_NUM_THREADS", "1") != "1"  # 1 is torchrun's default
    if world.local_size > 1 and not is_chosen:
        world.threads_alone = usable_cores()
        torch.set_num_threads(max(1, world.threads_alone // world.local_size))


def _meet(world: World, runtime: RuntimeConfig) -> None:
    """Fills in the world. Until the ranks are known to have the same code, only JSON travels between them."""
    global _has_met
    _has_met = True
    world.rendezvous = rendezvous = Rendezvous(world.timeout)
    members = rendezvous.gather(_introduction)
    world.hosts = rendezvous.hosts
    check_agreement([each["versions"] for each in members], world.hosts, "Install the same versions on every machine")
    world.job = _job_of([each["agent"] for each in members])
    _choose_interface([each["address"] for each in members], world.rank)

    # Without torchrun, nothing else may say which ranks share a machine's devices.
    places = [(host, each["gpus"]) for host, each in zip(world.hosts, members, strict=True)]
    neighbours = [rank for rank, place in enumerate(places) if place == places[world.rank]]
    world.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", len(neighbours)))
    local_rank = int(os.environ.get("LOCAL_RANK", neighbours.index(world.rank)))

    def equip() -> dict[str, str]:
        world.device = _take_a_device(runtime, local_rank)
        _share_the_cores(world, runtime)
        backend, _ = choose_backend(runtime.backend, world.device, world.local_size)
        return {"the device": world.device.type, "the backend": backend}

    equipment = rendezvous.gather(equip)
    check_agreement(equipment, world.hosts, "Give every machine the same runtime.device and runtime.backend")
    world.backends = _BACKENDS[equipment[0]["the backend"]]
    world.group = groups.group_of_all(rendezvous, world.timeout, world.backends)


def join(runtime: RuntimeConfig) -> World:
    """This process's place in its job, or a world of one."""
    rank, size = launched_as()
    if size == 1:
        return World(_take_a_device(runtime, None), job=_job_of([_agent()]))
    world = World(CPU, rank, size, timeout=60 * runtime.timeout_minutes)
    with _naming_the_step(world):
        _meet(world, runtime)
    return world


def excuse(error: UserError) -> None:
    """For a rank that fails before it joins. The others get its error, where they would wait for it in vain."""

    def fail() -> None:
        raise UserError(*error.args)

    with suppress(UserError, RuntimeError):
        if not _has_met and launched_as()[1] > 1:
            Rendezvous(_SECONDS_TO_TELL).gather(fail)


def _leave(has_failed: bool) -> None:
    """A thread of Gloo that frees a tensor while Python shuts down would abort the process."""
    if hasattr(sys, "last_value"):  # an uncaught exception sets that
        return
    if has_failed:
        groups.abort_all()  # NCCL's farewell would wait for the other ranks
    groups.drop_all()


@contextmanager
def joined(runtime: RuntimeConfig) -> Iterator[World]:
    """For a whole job. The process closes its groups at its exit, unless its last job failed on some ranks only.

    A collective may then be under way, and closing would wait for it.
    """
    atexit.unregister(_leave)
    try:
        with _naming_the_step(world := join(runtime)), explaining_memory():
            yield world
    except BaseException as error:
        atexit.unregister(_leave)  # a job within this one may have registered it
        if isinstance(error, Stopped) or (isinstance(error, UserError) and error.is_located):
            atexit.register(_leave, has_failed=True)
        raise
    atexit.unregister(_leave)
    atexit.register(_leave, has_failed=False)
