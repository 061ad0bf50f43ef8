"""The memory that a rank will need, and what it can have. docs/scaling.md checks the model against measurements."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from dgl_dgcnhn.common import free_memory
from dgl_dgcnhn.data.stored_features import feature_bytes
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.kernels.cpu.simd import padded_width
from dgl_dgcnhn.trainer.layout import Layout, Workload
from dgl_dgcnhn.trainer.network.recompute import recompute_span
from dgl_dgcnhn.trainer.network.stack import is_stacked
from dgl_dgcnhn.trainer.parallel import mode_for
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training.replay import replays_steps
from dgl_dgcnhn.trainer.training.sampler import COPIES
from dgl_dgcnhn.trainer.validation.topk import SCORES_AT_A_TIME

Estimate = Callable[[Workload, torch.device], int]  # the peak bytes of a rank, in a job that may do more than train

GIB = 2**30
LISTED_ITEM = 28  # bytes, with those that scoring a list takes
# Bytes where only the sizes are known: for a title of twenty words and a few tags, and for a few attributes.
_FEATURES_OF_AN_ITEM = 400
_ATTRIBUTES_OF_A_USER = 40
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


def _tables_in_a_step(share: Workload, on_heap: bool) -> float:
    """Activations and their gradients at their peak, counted in tables of the owned nodes."""
    config = share.config
    model = share.config.model
    runtime = share.config.runtime
    wire = 0.5 if runtime.precision == "bfloat16" else 1.0
    if is_stacked(config):
        if config.train.attention_gradient:  # the input and the difference; then two gradients and two messages
            return model.layers * (wire + (wire if share.layout.parts == 1 else 1)) + 3 + 2 * wire
        return 3 + (wire < 1) + (share.layout.columns > 1) + model.layers / share.width
    norms = len(model.norms)
    stock = runtime.kernel == "stock"
    if norms == 1 or model.mixing == "average":
        per_layer = 0.0
        passing = 6.0 + 2 * norms * stock
    elif not stock and model.is_hybrid:
        per_layer = 1 + wire
        passing = 3 + 3 * wire
    elif model.mixing == "learned":
        per_layer = 2.0 + 4 * norms
        passing = 8.0
    else:
        per_layer = 2.0 if norms == 2 else 1.0 + norms
        passing = 10.0
    if stock and on_heap and per_layer:
        per_layer += 3  # the holes that temporaries leave between kept tables
    if runtime.recompute and model.layers:
        span = recompute_span(model.layers)
        return math.ceil(model.layers / span) + per_layer * span + passing - 1
    return per_layer * model.layers + passing


def _bytes_per_edge(config: TrainerConfig, layout: Layout) -> float:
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


def computed_width(share: Workload, device: torch.device) -> int:
    return padded_width(share.width) if device.type == "cpu" else share.width


def values_of_a_pair(share: Workload) -> int:
    """Returns how many numbers each pair has: an age, a count, a weight, and two for its place in the order."""
    data = share.config.data
    has_times = data.uses_times
    return 3 * has_times + (share.summary.get("repeat_share", 0) > 0) + data.has_weights


def _graph(share: Workload) -> float:
    """Returns the bytes of the indices, the lookups and the held-out pairs."""
    splits = share.summary["splits"]
    edges = _bytes_per_edge(share.config, share.layout) * share.sizes["edges"]
    held_out = 8 * share.of_users * (splits["valid"] + splits["test"])
    return edges + 40 * (share.owned + share.halo) + 4 * share.nodes + held_out


def _sampler(share: Workload) -> float:
    """Returns the bytes of the lists in which a user or an item stands several times."""
    train = share.config.train
    users = share.summary["users"]
    pairs = share.summary["splits"]["train"]
    by_degree = 4 * users * (pairs / users) ** train.user_power if train.user_power else 0
    return by_degree + (4 * COPIES * share.of_users * pairs if train.strength else 0)


def _step(share: Workload, device: torch.device) -> float:
    config = share.config
    sizes = share.sizes
    per_negative = 20 if config.train.loss == "bpr" else 40  # softmax has a gradient for each
    batch = 12 * config.train.batch_size + share.slots * (56 + per_negative * config.negatives)
    on_heap = device.type == "cpu" and 4 * share.width * max(sizes["users"], sizes["items"]) < _LARGEST_HEAP_BLOCK
    rows = share.owned * _tables_in_a_step(share, on_heap) + mode_for(share.layout).exchange_rows(share)
    return 4 * computed_width(share, device) * rows + batch


def _side_tables(share: Workload) -> float:
    """Returns the bytes of the features, the attributes and the baskets, which each rank holds whole."""
    data = share.config.data
    side = share.side_tables
    features = feature_bytes(side.features) or _FEATURES_OF_AN_ITEM * share.summary["items"]
    attributes = feature_bytes(side.attributes) or _ATTRIBUTES_OF_A_USER * share.summary["users"]
    baskets = 0 if side.baskets is None else 5 * side.baskets.nnz + 4 * side.baskets.shape[0]
    return (features if data.item_features else 0) + (attributes if data.user_features else 0) + baskets


def ranking(share: Workload, device: torch.device, users: float, k: int, per_score: float = 8) -> float:
    """Returns the bytes for ranking that many of all users: two tables, the lists, and some users' scores."""
    items = share.summary["items"]
    ranked = share.ranked(users)
    scores = per_score * min(SCORES_AT_A_TIME[device.type], ranked * items)
    return 8 * share.width * share.owned + ranked * LISTED_ITEM * min(k, items) + scores


class Resident(NamedTuple):
    """Bytes that a rank holds throughout a stage. Main memory counts only where it is the device's."""

    always: float
    training: float  # between two steps
    step: float  # beside those, at its peak
    validation: float  # before any ranking
    finishing: float


def resident(share: Workload, device: torch.device) -> Resident:
    splits = share.summary["splits"]
    row = 4 * share.width
    pairs = 4 * values_of_a_pair(share) * share.of_users * (splits["train"] + splits["valid"] + splits["test"])
    always = _graph(share) + (device.type == "cpu") * (pairs + _side_tables(share))
    state = row * mode_for(share.layout).state_rows(share)
    best_weights = row * share.owned * (splits["valid"] > 0)
    training = always + _sampler(share) + state + best_weights
    step = _step(share, device)
    # A CUDA graph keeps the step's memory to itself.
    validation = training + step * replays_steps(share.config, share.layout.ranks, device)
    return Resident(always, training, step, validation, always + state / 3)  # by then without Adam's two moments


def estimate(share: Workload, device: torch.device) -> int:
    """Peak bytes of one rank, above those of a process that has only loaded the libraries and kernels."""
    held = resident(share, device)
    lists = ranking(share, device, share.validation_users, share.config.eval.monitor_k)
    return int(max(held.training + held.step, held.validation + 16 * share.ranked(share.training_pairs) + lists))


def available(config: TrainerConfig, world: World) -> int:
    """This rank's share of its device's free memory."""
    if config.runtime.memory_limit_gib:
        return int(config.runtime.memory_limit_gib * GIB)
    if world.device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return (torch.cuda.mem_get_info()[0] + cached) // math.ceil(world.local_size / torch.cuda.device_count())
    return int(
        min(free_memory.of_the_machine() // world.local_size, free_memory.of_this_process(torch.get_num_threads()))
    )
