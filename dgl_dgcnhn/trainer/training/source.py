"""Gets each rank its part, from a parts folder or from raw data, and checks that all ranks have read the same."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.summary import NODE_TYPES, Summary, read_ids
from dgl_dgcnhn.errors import StoreError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.contents import check_contents, digest_of
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.folder import seen_by_all
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph import recut
from dgl_dgcnhn.trainer.graph.partition import Partitioner, write_parts
from dgl_dgcnhn.trainer.layout import ALONE, Layout, Workload
from dgl_dgcnhn.trainer.parallel import layout_on, layouts_for
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import (
    Manifest,
    Part,
    contents_read_for,
    parts_in,
    read_manifest,
    read_part,
    read_side_tables,
    side_tables_of,
)
from dgl_dgcnhn.trainer.recipe import LogSize, with_automatic_depth
from dgl_dgcnhn.trainer.settings import TrainerConfig, deciding
from dgl_dgcnhn.trainer.training import layouts, memory
from dgl_dgcnhn.trainer.training.memory import Estimate
from dgl_dgcnhn.trainer.training.probe import measure_rates

log = logging.getLogger(__name__)

Admit = Callable[[Workload, World, Estimate], object]  # may refuse a job by its sizes, before its part is loaded


_OF_ONE_MACHINE = ("runtime.threads", "runtime.memory_limit_gib")


@dataclass(frozen=True)
class Source:
    part: Part
    fingerprint: str
    event_digest: str | None
    summary: Summary
    ids: dict[str, pa.Array]  # on rank 0 only
    layout: Layout

    def workload(self, config: TrainerConfig) -> Workload:
        return Workload(config, self.part.sizes(), self.summary, self.layout, self.part.side_tables())


def from_parts(
    folder: Location,
    config: TrainerConfig,
    world: World,
    admit: Callable[[Workload], object],
    layout: Layout | None = None,
) -> Source:
    world.doing = "loading the parts"
    with world.together():
        manifest = read_manifest(folder)
        layout = layout or layout_on(len(manifest.parts), config.runtime, world.size)
        index = layout.part_of(world.rank)
        side_tables = read_side_tables(folder, manifest)
    stored = manifest.parts
    if layout.parts != len(stored):
        log.info(f"Running the {len(stored)} stored part{'s' * (len(stored) > 1)} as {layout}.")
    Grid(world, layout, config.model.dim).warm_up()  # before the free memory is measured
    admit(Workload(config, recut.sizes_of(index, layout.parts, stored), manifest.summary, layout, side_tables))
    world.doing = "loading the parts"
    with world.together():
        ids = {t: read_ids(folder, t) for t in NODE_TYPES} if world.leads else {}
        part = recut.recut_part(
            index, layout.parts, stored, lambda each: read_part(folder, each, manifest, side_tables)
        )
        read = recut.stored_parts_of(index, layout.parts, len(stored))
        check_contents(folder, contents_read_for(read, manifest, with_ids=world.leads))
    return Source(part, manifest.fingerprint, manifest.event_digest, manifest.summary, ids, layout)


def open_layouts(config: TrainerConfig, ranks: int) -> list[Layout]:
    """Those between which a job on raw data chooses."""
    stated = layouts_for(config.runtime, ranks)
    if not (possible := [layout for layout in stated if not layout.obstacle(config)]):
        stated[0].check(config)
    return possible


def open_source(
    data: Any, config: TrainerConfig, world: World, scratch: Location, estimate: Estimate,
    check: Admit = lambda *_: None, choose_depth: bool = False,
) -> Source:  # fmt: skip
    """Raw data for several ranks is partitioned by rank 0 into `scratch`, which all ranks must see."""

    def as_trained(summary: Summary) -> TrainerConfig:
        return with_automatic_depth(config, LogSize.of(summary)) if choose_depth else config

    def admit(load: Workload) -> None:
        if world.size > 1:
            measure_rates(config, LogSize.of(load.summary), world)
        check(replace(load, config=as_trained(load.summary)), world, estimate)

    with world.together():
        parts = parts_in(data)
    if parts:
        return from_parts(parts, config, world, admit)
    with world.together():
        possible = open_layouts(config, world.size)
    if world.size == 1:
        dataset = read_dataset(data, config.data)
        summary = dataset.summary()
        side_tables = side_tables_of(dataset)
        admit(Workload(config, layouts.projected_sizes(summary, 1), summary, ALONE, side_tables))
        return Source(
            Partitioner(dataset, 1).part(0),
            dataset.fingerprint,
            dataset.event_digest,
            summary,
            dict(dataset.ids),
            ALONE,
        )
    partitioner: Any = None  # on rank 0

    def read() -> Summary:
        nonlocal partitioner
        log.info("Preparing the data for %d ranks.", world.size)
        partitioner = Partitioner(read_dataset(data, config.data), 1)
        return partitioner.dataset.summary()

    def partition() -> Layout:
        layout = possible[0]
        if len(possible) > 1:
            side_tables = side_tables_of(partitioner.dataset)
            costs = partitioner.try_out, world.device, limit, side_tables, estimate, world.rates
            ranked = layouts.options(as_trained(summary), summary, possible, *costs)
            log.info(f"Layout: {(layout := ranked[0].layout)}, because {layouts.reason(ranked)}.")
        partitioner.assign(layout.parts)
        files.remove(scratch)  # a killed job's
        with files.staged(scratch) as staging:
            write_parts(partitioner, config.data, staging)
        return layout

    limit = min(world.gather(memory.available(config, world)))
    world.doing = "rank 0's reading"
    summary = Leader(world).lead(read)
    measure_rates(config, LogSize.of(summary), world)
    try:
        world.doing = "rank 0's partitioning"
        layout = Leader(world).lead(partition)
        partitioner = None
        seen_by_all(scratch, world)
        return from_parts(scratch, config, world, admit, layout)
    finally:
        with suppress(StoreError):  # which would hide the error that came first
            if world.leads:
                files.remove(scratch)


def _described(manifest: Manifest) -> dict[str, str]:
    # The other files' bytes depend on the library that wrote them, and the fingerprint covers what they hold.
    arrays = {name: digest for name, digest in manifest.contents.items() if name.endswith(".arrow")}
    assignment = digest_of([manifest.parts, manifest.checksums, arrays])
    return {
        "the data in PARTS": digest_of([manifest.fingerprint, manifest.event_digest])[:8],
        "the assignment of nodes to PARTS": f"{assignment[:8]} ({manifest.method} into {len(manifest.parts)})",
    }


def agree_on_parts(data: Any, world: World) -> None:
    """A collective. Raw data needs no comparison, since rank 0 alone reads it."""
    with world.together():
        manifest = read_manifest(parts) if (parts := parts_in(data)) else None
    way_out = "Copy one folder of parts to every machine, or share it"
    world.agree({"PARTS": "there" if manifest else "missing"}, way_out)
    if manifest:
        world.agree(_described(manifest), way_out)


def agree_on_settings(config: TrainerConfig, world: World) -> None:
    """A collective."""
    settings = config.settings()
    shared = {key: value for key, value in (settings | deciding(settings)).items() if key not in _OF_ONE_MACHINE}
    world.agree(shared, "Give every machine the same --config file and the same --set options")
