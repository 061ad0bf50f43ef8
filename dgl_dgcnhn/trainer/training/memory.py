"""The memory that a rank will need, and what it can have. docs/scaling.md checks the model against measurements."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from dgl_dgcnhn.common import memory
from dgl_dgcnhn.data.stored_features import feature_bytes
from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.kernels.cpu.simd import padded_width
from dgl_dgcnhn.trainer.kernels.interface import aligned_width
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.network.network import recompute_span
from dgl_dgcnhn.trainer.network.stack import is_stacked
from dgl_dgcnhn.trainer.parallel import mode_for
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training.replay import replays_steps
from dgl_dgcnhn.trainer.training.sampler import COPIES, ITEMS_IN_A_PIECE
from dgl_dgcnhn.trainer.validation.topk import SCORES_AT_A_TIME

Estimate = Callable[[Workload, torch.device], int]  # the peak bytes of a rank, in a job that may do more than train

GIB = 2**30
LISTED_ITEM = 28  # bytes, with those that scoring a list takes
# Bytes where only the sizes are known: for a title of twenty words and a few tags, and for a few attributes.
_FEATURES_OF_AN_ITEM = 400
_ATTRIBUTES_OF_A_USER = 40
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


def _tables_in_a_step(load: Workload, on_heap: bool) -> float:
    """Activations and their gradients at their peak, counted in tables of the owned nodes."""
    config = load.config
    model = load.config.model
    runtime = load.config.runtime
    wire = 0.5 if runtime.precision == "bfloat16" else 1.0
    if is_stacked(config):
        if config.train.attention_gradient:  # the input and the difference; then two gradients and two messages
            return model.layers * (wire + (wire if load.layout.parts == 1 else 1)) + 3 + 2 * wire
        return 3 + (wire < 1) + (load.layout.columns > 1) + model.layers / load.width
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


def _bytes_per_edge(load: Workload) -> float:
    """The index, the sampler's copy of half of it, a transposed index, the piece's, and edge weights both ways."""
    config = load.config
    layout = load.layout
    model = config.model
    if config.runtime.kernel == "stock" or model.is_hybrid:
        weights = 0
    else:
        weights = 1 if model.mixing == "average" else len(model.norms)
    return (
        6
        + 4 * (layout.parts > 1)
        + 4 / layout.columns * (layout.columns > 1)
        + 8 * (weights + bool(load.recipe.damping))
    )


def computed_width(load: Workload, device: torch.device) -> int:
    return padded_width(load.width) if device.type == "cpu" else aligned_width(load.width)


def values_of_a_pair(load: Workload) -> int:
    """Returns how many numbers each pair has: an age, a count, a weight, and two for its place in the order."""
    data = load.config.data
    has_times = data.uses_times
    by_type = len(load.summary.get("events_by_type", ())) * (1 + has_times)  # a count and an age
    return 3 * has_times + (load.summary.get("repeat_share", 0) > 0) + data.has_weights + by_type


def _graph(load: Workload) -> float:
    """Returns the bytes of the indices, the lookups and the held-out pairs."""
    splits = load.summary["splits"]
    edges = _bytes_per_edge(load) * load.sizes["edges"]
    held_out = 8 * load.of_users * (splits["valid"] + splits["test"])
    return edges + 40 * (load.owned + load.halo) + 4 * load.nodes + held_out


def _sampler(load: Workload) -> float:
    """Returns the bytes of the lists in which a user or an item stands several times."""
    train = load.config.train
    users = load.summary["users"]
    pairs = load.summary["splits"]["train"]
    by_degree = 4 * users * (pairs / users) ** train.user_power if train.user_power else 0
    return by_degree + (4 * COPIES * load.of_users * pairs if train.strength else 0)


def _step(load: Workload, device: torch.device) -> float:
    config = load.config
    sizes = load.sizes
    per_item = 20 if config.train.loss == "bpr" else 32  # softmax has a gradient for each
    # A piece is made before the one before it is dropped.
    batch = 24 * load.recipe.slots + per_item * min(load.drawn_items, 2 * ITEMS_IN_A_PIECE)
    on_heap = device.type == "cpu" and 4 * load.width * max(sizes["users"], sizes["items"]) < _LARGEST_HEAP_BLOCK
    rows = load.owned * _tables_in_a_step(load, on_heap) + mode_for(load.layout).exchange_rows(load)
    return 4 * computed_width(load, device) * rows + batch


def _side_tables(load: Workload) -> float:
    """Returns the bytes of the features, the attributes and the baskets, which each rank holds whole."""
    data = load.config.data
    side = load.side_tables
    features = feature_bytes(side.features) or _FEATURES_OF_AN_ITEM * load.summary["items"]
    attributes = feature_bytes(side.attributes) or _ATTRIBUTES_OF_A_USER * load.summary["users"]
    baskets = 0 if side.baskets is None else 5 * side.baskets.nnz + 4 * side.baskets.shape[0]
    return (features if data.item_features else 0) + (attributes if data.user_features else 0) + baskets


def ranking(load: Workload, device: torch.device, users: float, k: int, per_score: float = 8) -> float:
    """Returns the bytes for ranking that many of all users: two tables, the lists, and some users' scores."""
    items = load.summary["items"]
    ranked = load.ranked(users)
    scores = per_score * min(SCORES_AT_A_TIME[device.type], ranked * items)
    return 8 * load.width * load.owned + ranked * LISTED_ITEM * min(k, items) + scores


class Resident(NamedTuple):
    """Bytes that a rank holds throughout a stage. Main memory counts only where it is the device's."""

    always: float
    training: float  # between two steps
    step: float  # beside those, at its peak
    validation: float  # before any ranking
    finishing: float


def _kept_on_the_host(load: Workload) -> float:
    """Returns the bytes that never go to a GPU: the pairs' values and the side tables."""
    splits = load.summary["splits"]
    pairs = load.of_users * (splits["train"] + splits["valid"] + splits["test"])
    return 4 * values_of_a_pair(load) * pairs + _side_tables(load)


def checkpoint(config: TrainerConfig, summary: Summary) -> int:
    """Returns the bytes of the ids, the weights, Adam's two moments, and with validation the best weights."""
    tables = 3 + (summary["splits"]["valid"] > 0)
    return 4 * (summary["users"] + summary["items"]) * (1 + tables * config.model.dim)


def beside_a_gpu(load: Workload) -> int:
    """Returns the main memory of a rank that trains on a GPU: its part, and its rows of a checkpoint."""
    return int(_graph(load) + _kept_on_the_host(load) + checkpoint(load.config, load.summary) / load.layout.ranks)


def preparing(load: Workload) -> int:
    """Returns the main memory of the one process that reads and partitions a log."""
    return load.summary["interactions"] * (45 + 20 * values_of_a_pair(load))


def resident(load: Workload, device: torch.device) -> Resident:
    splits = load.summary["splits"]
    row = 4 * load.width
    always = _graph(load) + (device.type == "cpu") * _kept_on_the_host(load)
    state = row * mode_for(load.layout).state_rows(load)
    best_weights = row * load.owned * (splits["valid"] > 0)
    training = always + _sampler(load) + state + best_weights
    step = _step(load, device)
    # A CUDA graph keeps the step's memory to itself.
    validation = training + step * replays_steps(load.config, load.layout.ranks, device)
    return Resident(always, training, step, validation, always + state / 3)  # by then without Adam's two moments


def estimate(load: Workload, device: torch.device) -> int:
    """Peak bytes of one rank, above those of a process that has only loaded the libraries and kernels."""
    held = resident(load, device)
    lists = ranking(load, device, load.validation_users, load.config.eval.monitor_k)
    return int(max(held.training + held.step, held.validation + 16 * load.ranked(load.training_pairs) + lists))


def available(config: TrainerConfig, world: World) -> int:
    """This rank's share of its device's free memory."""
    if config.runtime.memory_limit_gib:
        return int(config.runtime.memory_limit_gib * GIB)
    if world.device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return (torch.cuda.mem_get_info()[0] + cached) // math.ceil(world.local_size / torch.cuda.device_count())
    return int(min(memory.of_the_machine() // world.local_size, memory.of_this_process(torch.get_num_threads())))
