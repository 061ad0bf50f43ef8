"""The memory that a whole `fit` needs: for its trainings, and for what rank 0 holds and does beside them."""

import torch

from dgl_dgcnhn.common import memory
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.limits import LARGEST_WHOLE_LOG, hub_table_bytes, most_links
from dgl_dgcnhn.recommender.model.memory import estimate_with_model
from dgl_dgcnhn.recommender.records.search import Plan
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.runner import best_layout
from dgl_dgcnhn.recommender.settings import in_blend, make_config
from dgl_dgcnhn.recommender.terms.solutions import REMEMBERED
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training import layouts
from dgl_dgcnhn.trainer.training.memory import GIB

_MOST_NEIGHBOURS = 1000  # of an item, in any trial


def tuning_bytes(size: LogSize) -> int:
    """Returns those of the remembered solutions, and of the solver's tables."""
    items = size.items
    pairs = min(size.pairs, LARGEST_WHOLE_LOG)
    links = min(items * min(_MOST_NEIGHBOURS, items), most_links(pairs))
    return 8 * links * REMEMBERED + hub_table_bytes(items, pairs) + 16 * pairs


def ease_bytes(shape: tuple[int, int]) -> int:
    side = min(shape)
    return 16 * side * side + 8 * side * shape[1]


def _free() -> float:
    return min(memory.of_the_machine(), memory.of_this_process(torch.get_num_threads()))


def has_room(needed: float) -> bool:
    """Returns whether main memory has that many bytes free."""
    return needed <= _free()


def check_memory(dataset: Dataset, space: Space, plan: Plan, world: World) -> None:
    """Refuses at once a log of which not even the cheapest model fits, or the tuning that comes before it."""
    neighbours = in_blend({"neighbours": 1.0})
    config = make_config(neighbours | space.settings(space.cheapest) | plan.settings())
    layouts.check(best_layout(dataset, config, world), world.alone(), estimate_with_model)
    if not has_room(needed := tuning_bytes(space.size)):
        raise UserError(
            f"Tuning the neighbours and the baselines needs about {needed / GIB:.3g} GiB of main memory, and "
            f"{_free() / GIB:.3g} GiB is available. Allow more, or use `dgcnhn train`."
        )
