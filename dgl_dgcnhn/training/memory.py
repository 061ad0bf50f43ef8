"""The memory that a rank will need, and what it can have. docs/scaling.md checks the model against measurements."""

import math

import torch

from dgl_dgcnhn.common import free_memory
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.kernels.cpu import padded_width
from dgl_dgcnhn.model.recompute import recompute_span
from dgl_dgcnhn.model.stack import is_stacked
from dgl_dgcnhn.parallel import mode_for
from dgl_dgcnhn.parallel.grid import Layout, Share
from dgl_dgcnhn.ranking.topk import SCORES_AT_A_TIME
from dgl_dgcnhn.training.replay import replays_steps
from dgl_dgcnhn.training.sampler import COPIES

GIB = 2**30
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


def _tables_in_a_step(share: Share, on_heap: bool) -> float:
    """Activations and their gradients at their peak, counted in tables of the owned nodes."""
    config, model, runtime = share.config, share.config.model, share.config.runtime
    wire = 0.5 if runtime.precision == "bfloat16" else 1.0
    if is_stacked(config):
        if config.train.attention_gradient:  # the input and the difference; then two gradients and two messages
            return model.layers * (wire + (wire if share.layout.parts == 1 else 1)) + 3 + 2 * wire
        return 3 + (wire < 1) + (share.layout.columns > 1) + model.layers / share.width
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


def _bytes_per_edge(config: Config, layout: Layout) -> float:
    """The index, the sampler's copy of half of it, a transposed index, the piece's, and edge weights both ways."""
    model = config.model
    if config.runtime.kernel == "stock" or model.is_hybrid:
        weights = 0
    else:
        weights = 1 if model.mixing == "average" else len(model.norms)
    return (
        6
        + 4 * (layout.parts > 1)
        + 4 / layout.columns * (layout.columns > 1)
        + 8 * (weights + bool(config.train.damping))
    )


def computed_width(share: Share, device: torch.device) -> int:
    return padded_width(share.width) if device.type == "cpu" else share.width


def estimate(share: Share, device: torch.device) -> int:
    """Peak bytes of one rank, above those of a process that has only loaded the libraries and kernels."""
    config, sizes, summary, owned = share.config, share.sizes, share.summary, share.owned
    mode, splits = mode_for(share.layout), summary["splits"]
    row, padded_row = 4 * share.width, 4 * computed_width(share, device)

    graph: float = _bytes_per_edge(config, share.layout) * sizes["edges"] + 40 * (owned + share.halo) + 4 * share.nodes
    held_out = 8 * share.of_users * (splits["valid"] + splits["test"])
    if config.train.user_power:
        graph += 4 * summary["users"] * (splits["train"] / summary["users"]) ** config.train.user_power
    if config.train.strength:
        graph += 4 * COPIES * share.of_users * splits["train"]
    if config.blend.neighbours and device.type == "cpu":  # every rank holds all the weights, and once all the pairs
        graph += 16 * (splits["train"] + summary["items"] * min(config.blend.count, summary["items"]))
    state = row * (mode.state_rows(share) + owned * (splits["valid"] > 0))  # with the best weights so far

    per_negative = 20 if config.train.loss == "bpr" else 40  # softmax has a gradient for each
    batch = 12 * config.train.batch_size + share.slots * (56 + per_negative * config.negatives)
    on_heap = device.type == "cpu" and row * max(sizes["users"], sizes["items"]) < _LARGEST_HEAP_BLOCK
    step = padded_row * (owned * _tables_in_a_step(share, on_heap) + mode.exchange_rows(share)) + batch

    ranked = min(summary["users"], max(splits["valid"], splits["test"])) * share.of_users / share.layout.columns
    scores = 8 * min(SCORES_AT_A_TIME[device.type], ranked * summary["items"])
    ranking = 2 * row * owned + ranked * 24 * min(max(config.eval.k), summary["items"]) + scores + 8 * sizes["edges"]
    # A CUDA graph keeps the step's memory to itself.
    replayed = replays_steps(config, share.layout.ranks, device)
    return int(graph + held_out + state + (step + ranking if replayed else max(step, ranking)))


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
