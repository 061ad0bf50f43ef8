"""Folders that all ranks write together."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import write_arrays
from dgl_dgcnhn.storage.locks import folder_holder, locked_folder
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.rows import ROWS, Arrays, rank_file

_NFS_CACHE_SECONDS = 65  # by default, a client trusts what it knows of a folder for up to 60
_NFS_LEASE_SECONDS = 120  # by default, a server keeps a dead client's locks for 90


def seen_by_all(path: Path, world: World, is_current: Callable[[], bool] | None = None) -> None:
    """A collective: waits until this machine sees what rank 0 has just written.

    NFS remembers that a name was missing, or which file had it, until the folder that holds it is opened again.
    """
    end = time.monotonic() + min(_NFS_CACHE_SECONDS, world.timeout / 2)
    with world.together():
        while not world.leads:
            for folder in (*reversed(path.absolute().parents), path):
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
def claimed(folder: Path, world: World) -> Iterator[None]:
    """A collective. Rank 0 holds the folder's lock for the job."""
    with ExitStack() as held:
        # After a restart, a rank 0 that was cut off has it until its own timeout, and a dead one until its lease ends.
        patience = world.timeout + _NFS_LEASE_SECONDS
        holder = Leader(world).lead(lambda: held.enter_context(locked_folder(folder, world.job, patience)))
        seen_by_all(folder, world, lambda: folder_holder(folder) == holder)
        yield


@dataclass(frozen=True)
class SharedFolder:
    """All methods are collectives."""

    path: Path
    world: World

    def write_rows(self, arrays: Arrays, stem: str = ROWS) -> None:
        with self.world.together(), files.writing(self.path):
            write_arrays(rank_file(files.staging_path(self.path), self.world.rank, stem), arrays)

    def write(self, writer: Callable[[Path], object]) -> None:
        """Rank 0 alone calls `writer` with the folder."""
        with self.world.together(), files.writing(self.path):
            if self.world.leads:
                writer(files.staging_path(self.path))

    def write_record(self, name: str, record: Any) -> None:
        self.write(lambda folder: files.write_record(folder / name, record))


@contextmanager
def shared_folder(path: Path, world: World, publish: Callable[[], None] | None = None) -> Iterator[SharedFolder]:
    """The folder appears only if every rank wrote all of its share. Rank 0 then renames it, or calls `publish`."""
    staging = files.staging_path(path)
    with world.together(), files.writing(path):
        if world.leads:
            files.remove(staging)
            staging.mkdir(parents=True)
    seen_by_all(staging, world)
    try:
        yield SharedFolder(path, world)
    except UserError:
        if world.leads:
            files.remove(staging)
        raise
    with world.together(), files.writing(path):
        if world.leads:
            publish() if publish else files.publish(staging, path)
    seen_by_all(path, world)
