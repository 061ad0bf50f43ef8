"""One `plan` command: what each layout would cost, by the estimates that `train` goes by."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.sources import MAX_ROWS
from dgl_dgcnhn.data.summary import SplitSizes, Summary
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.settings import resolve_config
from dgl_dgcnhn.recommender.model.memory import estimate_with_model
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.trainer.distributed.devices import choose_device
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.doctor_report import Rates, read_report
from dgl_dgcnhn.trainer.graph import recut
from dgl_dgcnhn.trainer.graph.assignment import MAX_PARTS
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.layout import ALONE, Layout, Workload
from dgl_dgcnhn.trainer.parallel import all_layouts, layout_on
from dgl_dgcnhn.trainer.parts import SideTables, Sizes, parts_in, read_manifest, read_side_tables, side_tables_of
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe, with_automatic_depth
from dgl_dgcnhn.trainer.training import layouts, memory
from dgl_dgcnhn.trainer.training.source import open_layouts


@dataclass(frozen=True)
class Counts:
    """In place of data."""

    users: int
    items: int
    interactions: int


@dataclass(frozen=True)
class Forecast:
    device: str
    limit: int  # bytes for each rank
    halos: str  # where their sizes come from
    options: list[layouts.Option]  # the best first
    refused: dict[str, str]  # the reason, by layout
    taken: Layout  # by `train`, with the same data and settings
    measured: Rates  # those that stood in for the assumed ones
    recipe: Recipe
    steps: int
    checkpoint: int  # bytes
    preparing: int  # bytes of main memory, for reading and partitioning the log


def _summary(counts: Counts, config: Config) -> Summary:
    users = counts.users
    items = counts.items
    pairs = counts.interactions
    if not max(users, items) <= pairs <= min(users * items, MAX_ROWS):
        raise UserError(
            f"{users:,} users and {items:,} items can't have {pairs:,} interactions. Give at least one for each user "
            f"and item, at most one for each pair, and at most {MAX_ROWS:,}."
        )
    test = int(pairs * config.data.test)
    valid = int((pairs - test) * config.data.validation)
    splits = SplitSizes(train=pairs - test - valid, valid=valid, test=test)
    return Summary(
        users=users, items=items, interactions=pairs, dropped={}, splits=splits, unseen_in_training={}, degrees={}
    )


def _measured(report: Path | None, device: torch.device) -> Rates:
    if report is None:
        return layouts.NOTHING_MEASURED
    found = read_report(report)
    if found.rates == layouts.NOTHING_MEASURED:
        raise UserError(f"{report} holds no rates, since those checks didn't pass. Run `dgcnhn doctor --full` again.")
    if found.device != device.type:
        raise UserError(
            f"{report} has the rates of {found.device} ranks, and the plan is for {device.type}. "
            f"Add --set runtime.device={found.device}, or leave out --rates."
        )
    return found.rates


def plan(data: Any, ranks: int, stated: Settings, report: Path | None = None) -> Forecast:
    """`report` is one of `doctor --full`, whose rates then give the times."""
    if ranks > MAX_PARTS:
        raise UserError(f"{ranks:,} ranks are past the limit of {MAX_PARTS:,}. Plan for fewer.")
    config = resolve_config(data, stated)
    runtime = config.runtime
    possible = [layout for layout in all_layouts(ranks) if not layout.obstacle(config)]
    if runtime.device == "cuda" and not (torch.cuda.is_available() or runtime.memory_limit_gib):
        raise UserError(
            "There is no GPU here to measure. State one's memory, such as --set runtime.memory_limit_gib=78"
        )
    device = torch.device("cuda") if runtime.device == "cuda" else choose_device(runtime.device)
    limit = memory.available(config, World(device, local_size=ranks if device.type == "cpu" else 1))
    measured = _measured(report, device)

    if parts := parts_in(data):
        manifest = read_manifest(parts)
        stored = len(manifest.parts)
        summary = manifest.summary
        allowed = [layout_on(stored, runtime, ranks)]
        count = allowed[0].parts
        known = {
            count: [recut.sizes_of(index, count, manifest.parts) for index in range(count)],
            stored: manifest.parts,
        }
        side_tables = read_side_tables(parts, manifest)
        halos = f"those of the given parts where there are {stored}, and else guessed"
    elif isinstance(data, Counts):
        summary = _summary(data, config)
        known = {}
        halos = "guessed"
        allowed = open_layouts(config, ranks)
        side_tables = SideTables()
    else:
        allowed = open_layouts(config, ranks)
        partitioner = Partitioner(read_dataset(data, config.data), 1)
        known = {parts: partitioner.try_out(parts) for parts in {layout.parts for layout in possible}}
        summary = partitioner.dataset.summary()
        halos = "those of --method balanced; METIS's are often smaller"
        side_tables = side_tables_of(partitioner.dataset)
    allowed[0].check(config)
    if "model.layers" not in stated:
        config = with_automatic_depth(config, LogSize.of(summary))

    def sizes_of(parts: int) -> list[Sizes]:
        return known.get(parts) or [layouts.projected_sizes(summary, parts)]

    costs = sizes_of, device, limit, side_tables, estimate_with_model, measured
    taken = layouts.options(config, summary, allowed, *costs)[0].layout
    ranked = layouts.options(config, summary, possible, *costs)
    refused = {str(layout): obstacle for layout in all_layouts(ranks) if (obstacle := layout.obstacle(config))}
    whole = Workload(config, layouts.projected_sizes(summary, 1), summary, ALONE)
    of_the_job = whole.recipe, whole.recipe.steps, memory.checkpoint(config, summary), memory.preparing(whole)
    return Forecast(device.type, limit, halos, ranked, refused, taken, measured, *of_the_job)
