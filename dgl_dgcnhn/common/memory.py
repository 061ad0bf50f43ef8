"""How much memory a process can still take, and giving back what it no longer needs."""

import ctypes
import gc
import math
import resource
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pyarrow as pa

# By cgroup version: its folder, its files of limit and use, and the prefix of its statistics.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# Address space that the compiler, and each thread's stack and heap, reserve without using it.
_RESERVED = 2**28
_RESERVED_BY_A_THREAD = 2**27


T = TypeVar("T")


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """In this process's and each above it, since Slurm limits the job and runs it in a group below."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in set(controllers.split(",")) & set(_VERSIONS):
            mount, limit, use, prefix = _VERSIONS[controller]
            for level in (Path(group), *Path(group).parents):  # a container sees its own group at the top
                folder = root / "sys/fs/cgroup" / mount / str(level).lstrip("/")
                with suppress(OSError, ValueError):  # no such group, or no limit
                    room = int((folder / limit).read_text())
                    with suppress(OSError):
                        room -= int((folder / use).read_text())
                        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        room += sum(int(stats.get(f"{prefix}{cache}_file", 0)) for cache in ("active", "inactive"))
                    yield room


def of_the_machine(root: Path = Path("/")) -> int:
    """For all of this job's processes here. Cached files count as free, since they give way."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups(root)]))


def of_this_process(threads: int) -> float:
    """Under `ulimit -v` and `ulimit -d`."""
    used = psutil.Process().memory_info()
    room = math.inf
    reserved = _RESERVED + _RESERVED_BY_A_THREAD * threads
    for kind, taken in (
        (resource.RLIMIT_AS, used.vms + reserved),
        (resource.RLIMIT_DATA, getattr(used, "data", 0) + _RESERVED),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = min(room, max(0, limit - taken))
    return room


def resident() -> tuple[int, int]:
    """Returns the bytes that this process holds, and the most that it has held."""
    return psutil.Process().memory_info().rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def collect_if_alive(dropped: weakref.ref[Any] | None) -> None:
    """Runs the garbage collector if an object has outlived our last reference to it.

    Importing torch's compiler, as DDP does, or compiling a kernel leaves reference cycles that hold the frames of all
    callers, and so their tables. That happens once in a process, and a collection takes a tenth of a second.
    """
    if dropped is not None and dropped() is not None:
        gc.collect()


def release_free_pages() -> None:
    """Hands freed memory to the system. The allocators keep it, and large arrays that follow can't use it."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


def remembered(method: Callable[..., T], most: int | None) -> Callable[..., T]:
    """Returns a method with a cache of its latest results, which its object can hold and still be freed at once."""
    weak: Any = weakref.WeakMethod(method)
    return lru_cache(most)(lambda *arguments: weak()(*arguments))
