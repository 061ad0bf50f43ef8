"""A folder that all ranks write together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.arrays import write_arrays
from dgl_dgcnhn.store.rows import ROWS, Arrays, rank_file


@dataclass(frozen=True)
class SharedFolder:
    """Both methods are collectives."""

    path: Path
    world: World

    def write_rows(self, arrays: Arrays, stem: str = ROWS) -> None:
        with self.world.together(), files.writing(self.path):
            write_arrays(rank_file(files.staging_path(self.path), self.world.rank, stem), arrays)

    def write_record(self, name: str, record: Any) -> None:
        with self.world.together(), files.writing(self.path):
            if self.world.leads:
                files.write_record(files.staging_path(self.path) / name, record)


@contextmanager
def shared_folder(path: Path, world: World) -> Iterator[SharedFolder]:
    """The folder appears only if every rank wrote all of its share."""
    staging = files.staging_path(path)
    with world.together(), files.writing(path):
        if world.leads:
            files.remove(staging)
            staging.mkdir(parents=True)
    try:
        yield SharedFolder(path, world)
    except UserError:
        if world.leads:
            files.remove(staging)
        raise
    with world.together(), files.writing(path):
        if world.leads:
            files.publish(staging, path)
