"""What a step costs, counted in rows that it gathers, streams and scores. Only ratios of these mean anything."""

import logging

from dgl_dgcnhn.trainer.recipe import MOST_STEPS, LogSize, Recipe
from dgl_dgcnhn.trainer.settings import TrainerConfig

log = logging.getLogger(__name__)

_MANY_STEPS = 40  # in an epoch
_WASTED = 0.9  # of a step
ROW_OVERHEAD = 24  # a row costs as if it had this many more columns


def _whole_graph(config: TrainerConfig, nodes: int, pairs: int) -> int:
    layer = 6 * pairs + 40 * nodes if config.train.attention_gradient else 4 * pairs + 24 * nodes
    return config.model.layers * layer + 60 * nodes


def step_work(config: TrainerConfig, recipe: Recipe, nodes: int, pairs: int, of_batch: float = 1) -> float:
    damping = 4 * pairs + 40 * nodes if recipe.damping else 0
    rival = 2 * recipe.negatives + 2 * (recipe.negatives if config.train.loss == "softmax" else 1)
    slot = 6 + 4 * recipe.positives + recipe.rivals * rival
    return _whole_graph(config, nodes, pairs) + damping + of_batch * recipe.slots * slot


def note_a_wasteful_batch(config: TrainerConfig, size: LogSize) -> None:
    recipe = Recipe.of(config, size)
    nodes = size.users + size.items
    share = _whole_graph(config, nodes, size.pairs) / step_work(config, recipe, nodes, size.pairs)
    if config.train.batch_size and recipe.steps_per_epoch >= _MANY_STEPS and share >= _WASTED:
        log.warning(
            f"Warning: about {min(share, 0.99):.0%} of a step passes over the whole graph whatever its batch, and an "
            f"epoch has {recipe.steps_per_epoch:,} steps. Without train.batch_size and the settings that go with it, "
            f"the whole training would have at most {MOST_STEPS}."
        )
