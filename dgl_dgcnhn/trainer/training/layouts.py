"""What each layout would cost, which one to take, and a refusal if it doesn't fit."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

import torch

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.doctor_report import Rates
from dgl_dgcnhn.trainer.graph.assignment import MAX_PARTS
from dgl_dgcnhn.trainer.kernels.choice import batch_kernels
from dgl_dgcnhn.trainer.layout import ALONE, Layout, Workload
from dgl_dgcnhn.trainer.parallel import MODES, all_layouts, traffic
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import SideTables, Sizes
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training.memory import GIB, Estimate, available, beside_a_gpu, computed_width
from dgl_dgcnhn.trainer.training.replay import replays_steps
from dgl_dgcnhn.trainer.training.work import ROW_OVERHEAD, step_work

log = logging.getLogger(__name__)

MIB = 2**20
# In the order of `Rates`. docs/scaling.md says where they come from.
_ASSUMED_RATES = {"cpu": (11e9, 5e8, 1e-3, 0), "cuda": (2e12, 25e9, 3e-5, 4e-4)}
NOTHING_MEASURED = Rates()
_OVERLAPPED = 0.3  # of the computing or the sending, whichever is shorter
_CLEARLY_FASTER = 1.1
_PRODUCTS_IN_A_COLUMN = 2.3  # that ranking makes, in the time that a step takes for a column


@dataclass(frozen=True)
class Option:
    """A layout, with the costs of its busiest rank."""

    layout: Layout
    memory: int
    traffic: float  # bytes in a step
    seconds: float  # of a step
    fits: bool
    host_memory: int
    training_hours: float
    ranking_hours: float  # for validation and the test


def step_columns(load: Workload, device: torch.device) -> float:
    """Returns the columns that a rank works through in a step."""
    rows = step_work(load.config, load.recipe, load.owned + load.halo // 4, load.sizes["edges"] // 2, load.of_users)
    return rows * (computed_width(load, device) + ROW_OVERHEAD)


def launched_layers(config: TrainerConfig) -> int:
    """Returns a step's launches, counted in layers."""
    return config.model.layers + 4


def step_seconds(load: Workload, device: torch.device, measured: Rates = NOTHING_MEASURED) -> float:
    """Returns a step's time, by the measured rates where there are any."""
    columns, link, delay, launch = _ASSUMED_RATES[device.type]
    computing = step_columns(load, device) / (measured.columns_per_second or columns)
    launching = launched_layers(load.config) * (measured.launch_seconds or launch)
    if device.type == "cpu":
        computing += launching
    elif not replays_steps(load.config, load.layout.ranks, device):  # a GPU works while the host launches
        computing = max(computing, launching)
    sending = traffic(load) / (measured.bytes_per_second or link)
    waiting = sending + Grid.collectives(load) * (measured.delay_seconds or delay)
    return computing + waiting - _OVERLAPPED * min(computing, sending)


def ranking_seconds(load: Workload, device: torch.device, measured: Rates) -> float:
    """Returns the time that a whole job spends on ranking all items, for its validations and its test."""
    summary = load.summary
    validations = math.ceil(load.recipe.epochs / load.recipe.eval_every)
    users = validations * load.validation_users + min(summary["users"], summary["splits"]["test"])
    products = load.ranked(users) * summary["items"] * load.config.model.dim
    return products / _PRODUCTS_IN_A_COLUMN / (measured.columns_per_second or _ASSUMED_RATES[device.type][0])


def projected_sizes(summary: Summary, parts: int) -> Sizes:
    """Without the graph. The halo is a guess: the owned rows again for each doubling of the parts."""
    users = math.ceil(summary["users"] / parts)
    items = math.ceil(summary["items"] / parts)
    edges = 2 * summary["splits"]["train"] // parts
    growth = math.log2(parts)
    return Sizes(
        users=users,
        items=items,
        edges=edges,
        halo_users=int(min(summary["users"] - users, users * growth)),
        halo_items=int(min(summary["items"] - items, items * growth)),
        cut=edges // 2 * (parts - 1) // parts,
    )


def options(
    config: TrainerConfig, summary: Summary, layouts: Iterable[Layout], sizes_of: Callable[[int], list[Sizes]],
    device: torch.device, limit: int, side_tables: SideTables, estimate: Estimate, measured: Rates = NOTHING_MEASURED,
) -> list[Option]:  # fmt: skip
    """The best first: those that fit by their speed, then the others by their memory."""
    found = []
    sizes_of = cache(sizes_of)
    for layout in layouts:
        shares = [Workload(config, sizes, summary, layout, side_tables) for sizes in sizes_of(layout.parts)]
        memory = int(max(estimate(share, device) for share in shares))
        seconds = max(step_seconds(share, device, measured) for share in shares)
        option = Option(
            layout,
            memory,
            traffic=max(map(traffic, shares)),
            seconds=seconds,
            fits=memory <= limit,
            host_memory=memory if device.type == "cpu" else max(map(beside_a_gpu, shares)),
            training_hours=shares[0].recipe.steps * seconds / 3600,
            ranking_hours=max(ranking_seconds(share, device, measured) for share in shares) / 3600,
        )
        found.append(option)
    return sorted(found, key=lambda option: (not option.fits, option.seconds if option.fits else option.memory))


def reason(ranked: list[Option]) -> str:
    """For taking the first, of two or more."""
    best = ranked[0]
    rival = next((x for x in ranked if x.layout.parts != ranked[0].layout.parts), ranked[-1])
    if not best.fits:
        return "no layout fits, and this one needs the least memory"
    if not rival.fits:
        return f"{rival.layout} would need {rival.memory / GIB:.3g} GiB a rank, which is too much"
    return (
        f"a step should take {rival.seconds / best.seconds:.2f} times as long with {rival.layout}, where a rank sends "
        f"{rival.traffic / MIB:,.2f} MiB against {best.traffic / MIB:,.2f}"
    )


def _way_out(load: Workload, device: torch.device, limit: int, estimate: Estimate) -> str:
    def fits(change: Settings) -> bool:
        config = load.config.changed(change)
        layout = replace(load.layout, mode=load.layout.mode and change.get("runtime.parallel", load.layout.mode))
        return estimate(replace(load, config=config, layout=layout), device) <= limit

    def guessed_sizes(parts: int) -> list[Sizes]:
        return [projected_sizes(load.summary, parts)]

    modes: list[Settings] = [{"runtime.parallel": name} for name in MODES]
    recompute: Settings = {"runtime.recompute": "true"}
    changes = [*modes, recompute, *(mode | recompute for mode in modes)]
    if load.config.model.mixing == "attention":
        changes += [other | {"train.attention_gradient": "false"} for other in ({}, *modes)]
    changes += [{"train.damping": 0}]
    changes += [{"model.dim": dim} for dim in (256, 128, 64, 32) if dim < load.config.model.dim]
    ways = [" ".join(f"--set {key}={value}" for key, value in change.items()) for change in changes if fits(change)][:1]
    for ranks in (2**n for n in range(MAX_PARTS.bit_length()) if 2**n > load.layout.ranks):
        layouts = [layout for layout in all_layouts(ranks) if not layout.obstacle(load.config)]
        best = options(load.config, load.summary, layouts, guessed_sizes, device, limit, load.side_tables, estimate)[0]
        if best.fits:
            ways.append(f"about {ranks} ranks of this much memory each, as {best.layout}")
            break
    return f"It would fit with {', or with '.join(ways)}" if ways else "Lower model.dim and model.layers"


def check(load: Workload, world: World, estimate: Estimate) -> int:
    """A collective: this rank's estimate, unless any rank's is refused."""
    with world.together():
        # Refuses a GPU without Triton's compiler before anything is written.
        batch_kernels(world.device, load.config.runtime.kernel)
        load.layout.check(load.config)
        needed = estimate(load, world.device)
        limit = available(load.config, world)
        if needed > limit:
            raise UserError(
                f"This job needs about {needed / GIB:.3g} GiB of memory on rank {world.rank}, and "
                f"{limit / GIB:.3g} GiB is available. {_way_out(load, world.device, limit, estimate)}."
            )
    return needed


def _compare_with_one_device(load: Workload, world: World, estimate: Estimate) -> None:
    """A collective: says so if one device would have room for the job, and be faster."""
    rates = world.rates
    seconds = max(world.gather(step_seconds(load, world.device, rates)))
    whole = replace(load, sizes=projected_sizes(load.summary, 1), layout=ALONE)
    # One process would have the cores and the memory that this machine's ranks share.
    shares = world.local_size if world.device.type == "cpu" else 1
    gain = seconds / step_seconds(whole, world.device, rates) * (shares if world.threads_alone else 1)
    limit = available(load.config, world) * (1 if load.config.runtime.memory_limit_gib else shares)
    if world.leads and gain >= _CLEARLY_FASTER and estimate(whole, world.device) <= limit:
        one = "One GPU" if world.device.type == "cuda" else "One process"
        log.warning(f"{one} has room for this job, and should be {gain:.1f} times as fast as {world.size} ranks.")


def announce(load: Workload, world: World, estimate: Estimate) -> None:
    """`check`, and a line about the estimates."""
    needed, sent = map(max, zip(*world.gather((check(load, world, estimate), traffic(load))), strict=True))
    sends = f" Each sends about {sent / MIB:,.1f} MiB a step." if world.size > 1 else ""
    log.info("Estimated peak memory: %.2f GiB a rank, beside the libraries.%s", needed / GIB, sends)
    if world.size > 1:
        _compare_with_one_device(load, world, estimate)
