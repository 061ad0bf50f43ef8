"""How much more memory a process can take before it is refused or killed."""

import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By cgroup version: its folder, its files of limit and use, and the prefix of its statistics.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# Address space that the compiler, and each thread's stack and heap, reserve without using it.
_RESERVED = 2**28
_RESERVED_BY_A_THREAD = 2**27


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
