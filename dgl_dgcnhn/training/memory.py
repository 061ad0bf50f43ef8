"""What a rank will need, and a refusal if it can't have that. docs/scaling.md checks the model against measurements."""

import logging
import math
from pathlib import Path
from typing import Any

import psutil
import torch

from dgl_dgcnhn.config import Config, make_config
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.assignment import MAX_PARTS
from dgl_dgcnhn.kernels.fused import kernels_for
from dgl_dgcnhn.model.network import recompute_span
from dgl_dgcnhn.ranking.topk import SCORES_AT_A_TIME
from dgl_dgcnhn.training.trainer import replays_steps, replicates_tables

log = logging.getLogger(__name__)

GIB = 2**30
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole
Sizes = dict[str, int]  # as `Part.sizes`


def _tables_in_a_step(config: Config, on_heap: bool) -> float:
    """Activations and their gradients at their peak, counted in tables of the owned nodes."""
    model, runtime = config.model, config.runtime
    wire = 0.5 if runtime.precision == "bfloat16" else 1.0
    norms, stock = len(model.norms), runtime.kernel == "stock"
    if norms == 1 or model.mixing == "average":
        per_layer, passing = 0.0, 6.0 + 2 * norms * stock
    elif not stock and model.norms == ("left", "symmetric") and model.mixing == "attention":
        per_layer, passing = 1 + wire, 3 + 3 * wire
    elif model.mixing == "learned":
        per_layer, passing = 2.0 + 4 * norms, 8.0
    else:
        per_layer, passing = 2.0 if norms == 2 else 1.0 + norms, 10.0
    if stock and on_heap and per_layer:
        per_layer += 3  # the holes that temporaries leave between kept tables
    if runtime.recompute and model.layers:
        span = recompute_span(model.layers)
        return math.ceil(model.layers / span) + per_layer * span + passing - 1
    return per_layer * model.layers + passing


def _bytes_per_edge(config: Config, ranks: int) -> int:
    """The index, the sampler's copy of half of it, a transposed index, and edge weights for both directions."""
    model = config.model
    if config.runtime.kernel == "stock" or (model.norms, model.mixing) == (("left", "symmetric"), "attention"):
        weights = 0
    else:
        weights = 1 if model.mixing == "average" else len(model.norms)
    return 6 + 4 * (ranks > 1) + 8 * (weights + bool(config.train.damping))


def estimate(config: Config, sizes: Sizes, summary: dict[str, Any], ranks: int, device: torch.device) -> int:
    """Peak bytes of one rank, above those of a process that has only loaded the libraries and kernels."""
    owned, halo = sizes["users"] + sizes["items"], sizes["halo_users"] + sizes["halo_items"]
    nodes, splits = summary["users"] + summary["items"], summary["splits"]
    multiple = kernels_for(device).COLUMN_MULTIPLE
    row, padded_row = 4 * config.model.dim, 4 * math.ceil(config.model.dim / multiple) * multiple
    users_share = sizes["users"] / summary["users"]

    per_edge = _bytes_per_edge(config, ranks)
    graph = (
        per_edge * sizes["edges"]
        + 40 * (owned + halo)
        + 4 * nodes
        + 8 * users_share * (splits["valid"] + splits["test"])
    )
    # The weights and Adam's two moments; DDP adds its bucket, a dense gradient and the owned rows' copy. Damping's two
    # tables reuse a step's memory, unless they are whole ones.
    replicated = replicates_tables(config, ranks)
    state = row * ((7 if config.train.damping else 5) * nodes + owned if replicated else 3 * owned)
    best = row * owned * (splits["valid"] > 0)

    slots = config.train.batch_size * users_share
    per_negative = 20 if config.train.loss == "bpr" else 40  # softmax has a gradient for each
    batch = 12 * config.train.batch_size + slots * (56 + per_negative * config.negatives)
    fetched = min(summary["items"], slots * (1 + config.negatives))
    exchange = padded_row * (owned + 2 * halo + 3 * fetched) * (ranks > 1)
    on_heap = device.type == "cpu" and row * max(sizes["users"], sizes["items"]) < _LARGEST_HEAP_BLOCK
    step = padded_row * owned * _tables_in_a_step(config, on_heap) + exchange + batch

    ranked = min(summary["users"], max(splits["valid"], splits["test"])) * users_share
    scores = 8 * min(SCORES_AT_A_TIME[device.type], ranked * summary["items"])
    ranking = 2 * row * owned + ranked * 24 * min(max(config.eval.k), summary["items"]) + scores + 8 * sizes["edges"]
    # A CUDA graph keeps the step's memory to itself.
    replayed = replays_steps(config, ranks, device)
    return int(graph + state + best + (step + ranking if replayed else max(step, ranking)))


def projected_sizes(summary: dict[str, Any], ranks: int) -> Sizes:
    """Before partitioning. The halo is a guess: half the owned rows again for each doubling of the ranks."""
    sizes = {"edges": 2 * summary["splits"]["train"] // ranks}
    for kind in ("users", "items"):
        sizes[kind] = math.ceil(summary[kind] / ranks)
        sizes[f"halo_{kind}"] = int(min(summary[kind] - sizes[kind], sizes[kind] * math.log2(ranks) / 2))
    return sizes


def available(config: Config, world: World) -> int:
    """This rank's share of its device's free memory."""
    if config.runtime.memory_limit_gib:
        return int(config.runtime.memory_limit_gib * GIB)
    if world.device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return (torch.cuda.mem_get_info()[0] + cached) // math.ceil(world.local_size / torch.cuda.device_count())
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    free = psutil.virtual_memory().available
    return min(free, int(limit) if limit.isdigit() else free) // world.local_size


def _way_out(config: Config, sizes: Sizes, summary: dict[str, Any], world: World, limit: int) -> str:
    sharded, recompute = {"runtime.parallel": "sharded"}, {"runtime.recompute": "true"}

    def fits(change: dict[str, Any], sizes: Sizes, ranks: int) -> bool:
        return estimate(make_config(config.settings() | change), sizes, summary, ranks, world.device) <= limit

    def flags(change: dict[str, Any]) -> str:
        return " ".join(f"--set {key}={value}" for key, value in change.items())

    changes: list[dict[str, Any]] = [sharded, recompute, sharded | recompute]
    changes += [{"train.batch_size": 65_536}, {"train.negatives": 1}]
    changes += [{"model.dim": dim} for dim in (256, 128, 64, 32) if dim < config.model.dim]
    options = [flags(change) for change in changes if fits(change, sizes, world.size)][:1]
    counts = (2**n for n in range(MAX_PARTS.bit_length()) if 2**n > world.size)
    if ranks := next((n for n in counts if fits(sharded, projected_sizes(summary, n), n)), None):
        options.append(f"about {ranks} ranks of this much memory each, with {flags(sharded)}")
    return f"It would fit with {', or with '.join(options)}" if options else "Lower model.dim and train.batch_size"


def check(config: Config, sizes: Sizes, summary: dict[str, Any], world: World) -> None:
    with world.together():
        needed, limit = estimate(config, sizes, summary, world.size, world.device), available(config, world)
        if needed > limit:
            raise UserError(
                f"This job needs about {needed / GIB:.3g} GiB of memory on rank {world.rank}, and "
                f"{limit / GIB:.3g} GiB is available. {_way_out(config, sizes, summary, world, limit)}."
            )
    log.info("Estimated peak memory: %.2f GiB a rank, beside the libraries.", max(world.gather(needed)) / GIB)
