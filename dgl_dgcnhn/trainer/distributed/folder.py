"""Folders that all ranks write together."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgl_dgcnhn.errors import StoreError, UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import write_arrays
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import is_held_by, locked_folder
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.rows import ROWS, Arrays, rank_file

_NFS_CACHE_SECONDS = 65  # by default, a client trusts what it knows of a folder for up to 60
_NFS_LEASE_SECONDS = 120  # by default, a server keeps a dead client's locks for 90


def seen_by_all(path: Location, world: World, is_current: Callable[[], bool] | None = None) -> None:
    """A collective: waits until this machine sees what rank 0 has just written.

    NFS remembers that a name was missing, or which file had it, until the folder that holds it is opened again.
    """
    if not (isinstance(path, Path) or is_current):  # a store shows everyone the same at once
        return
    end = time.monotonic() + min(_NFS_CACHE_SECONDS, world.timeout / 2) * isinstance(path, Path)
    with world.together():
        while not world.leads:
            for folder in (*reversed(path.absolute().parents), path) if isinstance(path, Path) else ():
                with suppress(OSError):
                    os.scandir(folder).close()
            if (is_current or path.exists)():
                break
            if time.monotonic() > end:
                raise UserError(
                    f"Only some ranks see {path}, not rank {world.rank}. Put it on storage that all nodes share."
                )
            time.sleep(0.1)


@contextmanager
def claimed(folder: Location, world: World) -> Iterator[None]:
    """A collective. Rank 0 holds the folder's lock for the job."""
    with ExitStack() as held:
        # After a restart, a rank 0 that was cut off has it until its own timeout, and a dead one until its lease ends.
        patience = world.timeout + _NFS_LEASE_SECONDS
        holder = Leader(world).lead(lambda: held.enter_context(locked_folder(folder, world.job, patience)))
        seen_by_all(folder, world, lambda: is_held_by(folder, holder))
        yield


@dataclass(frozen=True)
class SharedFolder:
    """All methods are collectives."""

    path: Location
    staging: Location  # where it is written
    world: World

    def write_rows(self, arrays: Arrays, stem: str = ROWS) -> None:
        with self.world.together(), files.writing(self.path):
            write_arrays(rank_file(self.staging, self.world.rank, stem), arrays)

    def write(self, writer: Callable[[Location], object]) -> None:
        """Rank 0 alone calls `writer` with the folder."""
        with self.world.together(), files.writing(self.path):
            if self.world.leads:
                writer(self.staging)

    def write_record(self, name: str, record: Any) -> None:
        self.write(lambda folder: files.write_record(folder / name, record))


@contextmanager
def shared_folder(
    path: Location, world: World, publish: Callable[[Location], None] | None = None
) -> Iterator[SharedFolder]:
    """The folder appears only if every rank wrote all of its share. Rank 0 then publishes the staging folder."""

    def start() -> Location:
        with files.writing(path):
            return files.start_folder(path)

    def end() -> None:
        with files.writing(path):
            publish(staging) if publish else files.publish(staging, path)

    # Each machine may have mounted the folder under a path of its own.
    staging = path if world.from_leader(lambda: start() == path) else files.staging_path(path)
    seen_by_all(staging, world)
    try:
        yield SharedFolder(path, staging, world)
    except UserError as error:
        if world.leads and not isinstance(error, StoreError):
            files.remove(staging)
        raise
    Leader(world).lead(end)
    seen_by_all(path, world)
