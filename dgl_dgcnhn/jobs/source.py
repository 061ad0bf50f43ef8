"""Gets each rank its part, from a parts folder or from raw data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.distributed.folder import seen_by_all
from dgl_dgcnhn.distributed.leader import Leader
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.partition import Partitioner, write_parts
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.dataset import NODE_TYPES, Summary, read_ids
from dgl_dgcnhn.store.parts import Part, Sizes, holds_parts, read_manifest, read_part
from dgl_dgcnhn.training import memory

log = logging.getLogger(__name__)

Admit = Callable[[Sizes, Summary], object]  # may refuse a job by its sizes, before its part is loaded


@dataclass(frozen=True)
class Source:
    part: Part
    fingerprint: str
    summary: Summary
    ids: dict[str, pa.Array]  # on rank 0 only


def _from_parts(folder: Path, world: World, admit: Admit) -> Source:
    world.doing = "loading the parts"
    with world.together():
        manifest = read_manifest(folder)
        if len(manifest.parts) != world.size:
            parts, running = len(manifest.parts), "1 rank is" if world.size == 1 else f"{world.size} ranks are"
            raise UserError(
                f"{folder} holds {parts} part{'s' * (parts > 1)}, but {running} running. "
                f"Use torchrun --nproc-per-node {parts}, or partition again with --parts {world.size}."
            )
    admit(manifest.parts[world.rank], manifest.summary)
    with world.together():
        ids = {t: read_ids(folder, t) for t in NODE_TYPES} if world.leads else {}
        part = read_part(folder, world.rank, manifest)
    return Source(part, manifest.fingerprint, manifest.summary, ids)


def open_source(data: Any, config: Config, world: World, scratch: Path, admit: Admit = lambda *_: None) -> Source:
    """Raw data for several ranks is partitioned by rank 0 into `scratch`, which all ranks must see."""
    if holds_parts(data):
        return _from_parts(Path(data), world, admit)
    if world.size == 1:
        dataset = read_dataset(data, config.data)
        summary = dataset.summary()
        admit(memory.projected_sizes(summary, 1), summary)
        return Source(Partitioner(dataset, 1).part(0), dataset.fingerprint(), summary, dataset.ids)

    def partition() -> None:
        log.info("Partitioning the data for %d ranks.", world.size)
        partitioner = Partitioner(read_dataset(data, config.data), world.size)
        with files.staged(scratch) as staging:
            files.remove(scratch)  # a killed job's
            write_parts(partitioner, config.data, staging)

    try:
        world.doing = "rank 0's partitioning"
        Leader(world).lead(partition)
        seen_by_all(scratch, world)
        return _from_parts(scratch, world, admit)
    finally:
        if world.leads:
            files.remove(scratch)
