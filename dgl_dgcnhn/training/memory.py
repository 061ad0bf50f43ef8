"""What a rank will need, and a refusal if it can't have that. docs/scaling.md checks the model against measurements."""

import logging
import math
from dataclasses import replace
from functools import partial

import torch

from dgl_dgcnhn.common import free_memory
from dgl_dgcnhn.config import Config, Settings, make_config
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.assignment import MAX_PARTS
from dgl_dgcnhn.kernels.interface import kernels_for
from dgl_dgcnhn.model.recompute import recompute_span
from dgl_dgcnhn.model.stack import is_stacked
from dgl_dgcnhn.parallel import MODES, mode_for
from dgl_dgcnhn.parallel.mode import Share
from dgl_dgcnhn.ranking.topk import SCORES_AT_A_TIME
from dgl_dgcnhn.store.dataset import Summary
from dgl_dgcnhn.store.parts import Sizes
from dgl_dgcnhn.training.replay import replays_steps

log = logging.getLogger(__name__)

GIB = 2**30
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


def _tables_in_a_step(config: Config, ranks: int, on_heap: bool) -> float:
    """Activations and their gradients at their peak, counted in tables of the owned nodes."""
    model, runtime = config.model, config.runtime
    wire = 0.5 if runtime.precision == "bfloat16" else 1.0
    if is_stacked(config):
        if config.train.attention_gradient:  # the input and the difference; then two gradients and two messages
            return model.layers * (wire + (wire if ranks == 1 else 1)) + 3 + 2 * wire
        return 3 + (wire < 1) + model.layers / model.dim
    norms, stock = len(model.norms), runtime.kernel == "stock"
    if norms == 1 or model.mixing == "average":
        per_layer, passing = 0.0, 6.0 + 2 * norms * stock
    elif not stock and model.is_hybrid:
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
    if config.runtime.kernel == "stock" or model.is_hybrid:
        weights = 0
    else:
        weights = 1 if model.mixing == "average" else len(model.norms)
    return 6 + 4 * (ranks > 1) + 8 * (weights + bool(config.train.damping))


def estimate(share: Share, device: torch.device) -> int:
    """Peak bytes of one rank, above those of a process that has only loaded the libraries and kernels."""
    config, sizes, summary, owned = share.config, share.sizes, share.summary, share.owned
    mode, splits = mode_for(config, share.ranks), summary["splits"]
    multiple = kernels_for(device).COLUMN_MULTIPLE
    row, padded_row = 4 * config.model.dim, 4 * math.ceil(config.model.dim / multiple) * multiple

    graph: float = _bytes_per_edge(config, share.ranks) * sizes["edges"] + 40 * (owned + share.halo) + 4 * share.nodes
    held_out = 8 * share.of_users * (splits["valid"] + splits["test"])
    if config.train.user_power:
        graph += 4 * summary["users"] * (splits["train"] / summary["users"]) ** config.train.user_power
    if config.blend.neighbours and device.type == "cpu":  # every rank holds all the weights, and once all the pairs
        graph += 16 * (splits["train"] + summary["items"] * min(config.blend.count, summary["items"]))
    state = row * (mode.state_rows(share) + owned * (splits["valid"] > 0))  # with the best weights so far

    per_negative = 20 if config.train.loss == "bpr" else 40  # softmax has a gradient for each
    batch = 12 * config.train.batch_size + share.slots * (56 + per_negative * config.negatives)
    on_heap = device.type == "cpu" and row * max(sizes["users"], sizes["items"]) < _LARGEST_HEAP_BLOCK
    step = padded_row * (owned * _tables_in_a_step(config, share.ranks, on_heap) + mode.exchange_rows(share)) + batch

    ranked = min(summary["users"], max(splits["valid"], splits["test"])) * share.of_users
    scores = 8 * min(SCORES_AT_A_TIME[device.type], ranked * summary["items"])
    ranking = 2 * row * owned + ranked * 24 * min(max(config.eval.k), summary["items"]) + scores + 8 * sizes["edges"]
    # A CUDA graph keeps the step's memory to itself.
    replayed = replays_steps(config, share.ranks, device)
    return int(graph + held_out + state + (step + ranking if replayed else max(step, ranking)))


def projected_sizes(summary: Summary, ranks: int) -> Sizes:
    """Before partitioning. The halo is a guess: half the owned rows again for each doubling of the ranks."""
    users, items = math.ceil(summary["users"] / ranks), math.ceil(summary["items"] / ranks)
    edges, growth = 2 * summary["splits"]["train"] // ranks, math.log2(ranks) / 2
    return Sizes(
        users=users,
        items=items,
        edges=edges,
        halo_users=int(min(summary["users"] - users, users * growth)),
        halo_items=int(min(summary["items"] - items, items * growth)),
        cut=edges // 2 * (ranks - 1) // ranks,
    )


def available(config: Config, world: World) -> int:
    """This rank's share of its device's free memory."""
    if config.runtime.memory_limit_gib:
        return int(config.runtime.memory_limit_gib * GIB)
    if world.device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return (torch.cuda.mem_get_info()[0] + cached) // math.ceil(world.local_size / torch.cuda.device_count())
    return int(
        min(free_memory.of_the_machine() // world.local_size, free_memory.of_this_process(torch.get_num_threads()))
    )


def _way_out(share: Share, device: torch.device, limit: int) -> str:
    def needs(change: Settings, share: Share = share) -> int:
        return estimate(replace(share, config=make_config(share.config.settings() | change)), device)

    def flags(change: Settings) -> str:
        return " ".join(f"--set {key}={value}" for key, value in change.items())

    modes: list[Settings] = [{"runtime.parallel": name} for name in MODES]
    recompute: Settings = {"runtime.recompute": "true"}
    changes = [*modes, recompute, *(mode | recompute for mode in modes)]
    if share.config.model.mixing == "attention":
        changes += [other | {"train.attention_gradient": "false"} for other in ({}, *modes)]
    changes += [{"train.batch_size": 65_536}, {"train.negatives": 1}]
    changes += [{"model.dim": dim} for dim in (256, 128, 64, 32) if dim < share.config.model.dim]
    options = [flags(change) for change in changes if needs(change) <= limit][:1]
    for ranks in (2**n for n in range(MAX_PARTS.bit_length()) if 2**n > share.ranks):
        larger = replace(share, sizes=projected_sizes(share.summary, ranks), ranks=ranks)
        leanest = min(modes, key=partial(needs, share=larger))
        if needs(leanest, larger) <= limit:
            options.append(f"about {ranks} ranks of this much memory each, with {flags(leanest)}")
            break
    return f"It would fit with {', or with '.join(options)}" if options else "Lower model.dim and train.batch_size"


def check(config: Config, world: World, sizes: Sizes, summary: Summary) -> int:
    """A collective: this rank's estimate, unless any rank's is refused."""
    share = Share(config, sizes, summary, world.size)
    with world.together():
        needed, limit = estimate(share, world.device), available(config, world)
        if needed > limit:
            raise UserError(
                f"This job needs about {needed / GIB:.3g} GiB of memory on rank {world.rank}, and "
                f"{limit / GIB:.3g} GiB is available. {_way_out(share, world.device, limit)}."
            )
    return needed


def announce(config: Config, world: World, sizes: Sizes, summary: Summary) -> None:
    """`check`, and a line about the estimates."""
    own = (
        check(config, world, sizes, summary),
        mode_for(config, world.size).traffic(Share(config, sizes, summary, world.size)),
    )
    needed, sent = map(max, zip(*world.gather(own), strict=True))
    traffic = f" Each sends about {sent / 2**20:,.1f} MiB a step." if world.size > 1 else ""
    log.info("Estimated peak memory: %.2f GiB a rank, beside the libraries.%s", needed / GIB, traffic)
