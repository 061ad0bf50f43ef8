"""What a step costs, counted in rows that it gathers, streams and scores. Only ratios of these mean anything."""

import logging
import math

from dgl_dgcnhn.trainer.settings import TrainerConfig

log = logging.getLogger(__name__)

_MANY_STEPS = 40  # in an epoch
_FEW_STEPS = 8
_WASTED = 0.9  # of a step
ROW_OVERHEAD = 24  # a row costs as if it had this many more columns


def _whole_graph(config: TrainerConfig, nodes: int, pairs: int) -> int:
    layer = 6 * pairs + 40 * nodes if config.train.attention_gradient else 4 * pairs + 24 * nodes
    return config.model.layers * layer + 60 * nodes


def step_work(config: TrainerConfig, nodes: int, pairs: int, of_batch: float = 1) -> float:
    slot = 12 + config.negatives * (6 if config.train.loss == "softmax" else 2)
    return _whole_graph(config, nodes, pairs) + of_batch * config.train.batch_size * slot


def note_a_wasteful_batch(config: TrainerConfig, nodes: int, pairs: int) -> None:
    steps = math.ceil(pairs / config.train.batch_size)
    work = step_work(config, nodes, pairs)
    if steps >= _MANY_STEPS and (share := _whole_graph(config, nodes, pairs) / work) >= _WASTED:
        batch = min(2 ** round(math.log2(pairs / _FEW_STEPS)), 2**30)
        larger = step_work(config.changed({"train.batch_size": batch}), nodes, pairs)
        log.warning(
            f"Warning: about {min(share, 0.99):.0%} of a step passes over the whole graph whatever its batch, and an "
            f"epoch has {steps:,} steps. With --set train.batch_size={batch}, an epoch would be about "
            f"{steps * work / math.ceil(pairs / batch) / larger:.0f} times as fast; its fewer steps may need a higher "
            "train.lr."
        )
