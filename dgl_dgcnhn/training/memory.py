"""The memory that a rank will need, and what it can have. docs/scaling.md checks the model against measurements."""

import math

import torch

from dgl_dgcnhn.common import free_memory
from dgl_dgcnhn.common.limits import (
    ITEMS_OF_A_CLUSTER,
    ITEMS_TO_PLACE_A_CLUSTER,
    MAX_PAIRS_FOR_BASELINES,
    RERANKED_AT_A_TIME,
    SCORES_AT_A_TIME,
    WEIGHTS_AT_A_TIME,
)
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.kernels.cpu import padded_width
from dgl_dgcnhn.network.recompute import recompute_span
from dgl_dgcnhn.network.stack import is_stacked
from dgl_dgcnhn.parallel import mode_for
from dgl_dgcnhn.parallel.grid import Layout, Share
from dgl_dgcnhn.store.features import feature_bytes
from dgl_dgcnhn.training.replay import replays_steps
from dgl_dgcnhn.training.sampler import COPIES

GIB = 2**30
_LISTED_ITEM = 28  # bytes, with those that scoring a list takes
_BURSTS_OF_A_PAIR = 70  # bytes, while the recent counts are made
_CANDIDATE = 30  # bytes, with those of merging the ranker's order into a list
_TOKEN_OF_A_USER = 22  # bytes, while its attributes are made a query
# Bytes where only the sizes are known: for a title of twenty words and a few tags, and for a few attributes.
_FEATURES_OF_AN_ITEM = 400
_ATTRIBUTES_OF_A_USER = 40
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


def _tables_in_a_step(share: Share, on_heap: bool) -> float:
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


def _marks(share: Share) -> int:
    """Returns how many numbers each pair has: an age, a count, a weight, and two for its place in the order."""
    data = share.config.data
    has_times = data.uses_times
    return 3 * has_times + (share.summary.get("repeat_share", 0) > 0) + data.has_weights


def _graph(share: Share) -> float:
    """Returns the bytes of the indices, the lookups and the held-out pairs."""
    splits = share.summary["splits"]
    edges = _bytes_per_edge(share.config, share.layout) * share.sizes["edges"]
    held_out = 8 * share.of_users * (splits["valid"] + splits["test"])
    return edges + 40 * (share.owned + share.halo) + 4 * share.nodes + held_out


def _sampler(share: Share) -> float:
    """Returns the bytes of the lists in which a user or an item stands several times."""
    train = share.config.train
    users = share.summary["users"]
    pairs = share.summary["splits"]["train"]
    by_degree = 4 * users * (pairs / users) ** train.user_power if train.user_power else 0
    return by_degree + (4 * COPIES * share.of_users * pairs if train.strength else 0)


def _step(share: Share, device: torch.device) -> float:
    config = share.config
    sizes = share.sizes
    per_negative = 20 if config.train.loss == "bpr" else 40  # softmax has a gradient for each
    batch = 12 * config.train.batch_size + share.slots * (56 + per_negative * config.negatives)
    on_heap = device.type == "cpu" and 4 * share.width * max(sizes["users"], sizes["items"]) < _LARGEST_HEAP_BLOCK
    rows = share.owned * _tables_in_a_step(share, on_heap) + mode_for(share.layout).exchange_rows(share)
    return 4 * computed_width(share, device) * rows + batch


def _neighbours_of_an_item(share: Share) -> int:
    blend = dict(share.config.blend)
    return min(blend["count"], share.summary["items"]) if blend["neighbours"] else 0


def _ranking(share: Share, device: torch.device, users: float, k: int) -> float:
    """Returns the bytes for ranking that many of all users: two tables, the lists, and some users' scores."""
    config = share.config
    items = share.summary["items"]
    ranked = users * share.of_users / share.layout.columns
    per_score = 8.0
    if config.data.item_features:  # then all terms go through a matrix, and the neighbours' as sparse entries first
        mean_degree = share.summary["splits"]["train"] / share.summary["users"]
        reached = min(1, mean_degree * _neighbours_of_an_item(share) / items)
        per_score += 8 + 20 * reached
    scores = per_score * min(SCORES_AT_A_TIME[device.type], ranked * items)
    of_a_user = _LISTED_ITEM * min(k, items) + _TOKEN_OF_A_USER * _attribute_tokens(share)
    return 8 * share.width * share.owned + ranked * of_a_user + scores


def _neighbours(share: Share) -> float:
    """Returns the bytes of the neighbours' weights, if every item has as many as it may. Each rank holds them all."""
    return 8 * share.summary["items"] * _neighbours_of_an_item(share)


def _followers(share: Share) -> tuple[float, float]:
    """Returns the bytes of their weights, and of counting them from all events, which each rank holds."""
    summary = share.summary
    events = summary["splits"]["train"] / (1 - summary.get("repeat_share", 0))
    weights = 8 * min(summary["items"] * dict(share.config.blend)["follower_count"], 20 * events)
    return weights, 3 * weights + 45 * events + 2**26


def _encoder(share: Share) -> tuple[float, float]:
    """Returns the bytes of its vectors, and of its training: Adam's state, the gradient and a batch."""
    blend = dict(share.config.blend)
    items = share.summary["items"]
    row = 4 * blend["sequence_dim"]
    of_an_event = 12 * (blend["sequence_negatives"] or 1024) + blend["sequence_layers"] * (
        30 * row + 32 * blend["sequence_length"]
    )
    return 2 * row * items, 6 * row * items + max(2048, items // 4) * of_an_event


def _side_tables(share: Share) -> float:
    """Returns the bytes of the features, the attributes and the baskets, which each rank holds whole."""
    data = share.config.data
    side = share.side_tables
    features = feature_bytes(side.features) or _FEATURES_OF_AN_ITEM * share.summary["items"]
    attributes = feature_bytes(side.attributes) or _ATTRIBUTES_OF_A_USER * share.summary["users"]
    baskets = 0 if side.baskets is None else 5 * side.baskets.nnz + 4 * side.baskets.shape[0]
    return (features if data.item_features else 0) + (attributes if data.user_features else 0) + baskets


def _basket_links(share: Share) -> tuple[float, float]:
    """Returns the bytes of the two tables of links, and of finding them from all baskets. Each rank holds them all."""
    side = share.side_tables
    most = min(dict(share.config.blend)["basket_count"], share.summary["items"])
    if side.baskets is None or not most:
        return 0, 0
    table = 8 * float(side.companions.clip(max=most).sum())
    return 3 * table, table + 30 * side.baskets.nnz  # the third table is the sum of the two, by which lists are scored


def _attribute_tokens(share: Share) -> int:
    most = dict(share.config.blend)["attribute_tokens"] if share.config.data.user_features else 0
    attributes = share.side_tables.attributes
    return min(most, attributes.vocabulary.size) if attributes else most


def _lifts(share: Share, on_cpu: bool) -> tuple[float, float]:
    """Returns the bytes of the items' lifts, for warm and cold users, and of their regression on all users' pairs."""
    table = 4 * share.summary["items"] * _attribute_tokens(share)
    return 2 * table, 2 * table + 30 * share.summary["splits"]["train"] if table and on_cpu else 0


def _index(share: Share) -> tuple[float, float]:
    """Returns the bytes of building this rank's piece of the index, and of ranking through all of it."""
    config = share.config
    items = share.summary["items"]
    if not 0 < config.eval.index_items <= items:
        return 0, 0
    blend = dict(config.blend)
    width = config.model.dim + blend["sequence_dim"] * (blend["sequence"] > 0) + _attribute_tokens(share) + 8
    codes = 2 * items * (width + 8)  # a byte for each number and an id, in lists that grow by doubling
    sample = 8 * width * items * ITEMS_TO_PLACE_A_CLUSTER / ITEMS_OF_A_CLUSTER
    building = max(sample, 2 * codes) / share.layout.ranks + 16 * width * items / ITEMS_OF_A_CLUSTER
    return building, (2 * codes + 4 * config.model.dim * items if config.eval.by_index else 0)


def _reranking(share: Share, users: float) -> float:
    """Returns the bytes that the ranker adds to ranking that many of all users."""
    ranker = share.config.ranker
    ranked = users * share.of_users / share.layout.columns
    of_a_candidate = 16 * share.config.model.dim + 24 * len(ranker.inputs)
    block = min(ranked, RERANKED_AT_A_TIME) * of_a_candidate
    return ranker.candidates * (_CANDIDATE * ranked + block) if ranker.inputs else 0


def _baselines(share: Share) -> float:
    """Returns the bytes on rank 0, which gathers all pairs, and ranks all users by item kNN a block at a time."""
    summary = share.summary
    splits = share.summary["splits"]
    if not splits["test"] or splits["train"] > MAX_PAIRS_FOR_BASELINES:
        return 0
    pairs = (25 + 38 * _marks(share)) * (splits["train"] + splits["valid"])
    listed = min(summary["users"], splits["test"]) * min(max(share.config.eval.all_k), summary["items"])
    fitting = max(
        32 * min(WEIGHTS_AT_A_TIME, summary["items"] ** 2), _followers(share)[1] * share.config.data.uses_times
    )
    return pairs + _LISTED_ITEM * listed + fitting


def stages(share: Share, device: torch.device) -> dict[str, float]:
    """Returns the bytes at the peak of each stage of a job. Main memory counts only where it is the device's."""
    config = share.config
    summary = share.summary
    splits = share.summary["splits"]
    on_cpu = device.type == "cpu"
    row = 4 * share.width
    ranked_pairs = share.of_users * splits["train"] / share.layout.columns  # of the users whose lists this rank makes

    marks = 4 * _marks(share) * share.of_users * (splits["train"] + splits["valid"] + splits["test"])
    always = _graph(share) + on_cpu * (marks + _side_tables(share))
    state = row * mode_for(share.layout).state_rows(share)
    best_weights = row * share.owned * (splits["valid"] > 0)
    training = always + _sampler(share) + state + best_weights
    finishing = always + state / 3  # without Adam's two moments

    neighbours = on_cpu * _neighbours(share)
    # The weights exist twice while they are transposed, beside all the pairs by user and by item.
    solving = row * share.owned + 2 * neighbours + 16 * splits["train"] * (neighbours > 0)
    blend = dict(config.blend)
    learned = [_followers(share)] * (on_cpu and blend["followers"] > 0) + [_encoder(share)] * (blend["sequence"] > 0)
    learned += [_lifts(share, on_cpu), _basket_links(share) if on_cpu else (0, 0)]
    learned.append((0, _BURSTS_OF_A_PAIR * ranked_pairs * config.data.uses_times * on_cpu))
    tables = neighbours + sum(kept for kept, _ in learned)
    solving = max([solving, *(tables + learning for _, learning in learned)])
    indexing, whole_index = _index(share) if on_cpu else (0, 0)
    histories = (16 + 12 * _marks(share) * on_cpu) * ranked_pairs  # at the peak of adding the validation pairs
    step = _step(share, device)

    found = {"steps": training + step + tables * (splits["valid"] > 0 or blend["sequence"] > 0)}
    if blend["sequence"]:
        found["the encoder"] = training + solving
    if splits["valid"]:
        users = min(summary["users"], splits["valid"], config.eval.validation_users or math.inf)
        ranking = _ranking(share, device, users, config.eval.monitor_k) + whole_index
        validation = max(solving, tables + 16 * ranked_pairs + ranking)
        # A CUDA graph keeps the step's memory to itself.
        found["validation"] = training + validation + step * replays_steps(config, share.layout.ranks, device)
    tested = min(summary["users"], splits["test"])
    test = _ranking(share, device, tested, max(config.eval.all_k)) + _reranking(share, tested) + whole_index
    found["test and storing"] = finishing + max(solving, tables + histories + test)
    if on_cpu:
        found["baselines"] = finishing + tables + 2 * row * share.owned + _baselines(share)
    if indexing:  # by then, the network is gone
        found["the index"] = always + tables + row * share.sizes["items"] + indexing + 8 * SCORES_AT_A_TIME["cpu"]
    return found


def estimate(share: Share, device: torch.device) -> int:
    """Peak bytes of one rank, above those of a process that has only loaded the libraries and kernels."""
    return int(max(stages(share, device).values()))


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
