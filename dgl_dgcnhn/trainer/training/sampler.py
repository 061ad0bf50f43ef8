"""The batch of a step: a pure function of the seed and the step, of which each rank gets its own users' slots."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from dgl_dgcnhn.common.hashing import Stream, stream_key
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.distributed.rows import all_values
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph.relation import Adjacency
from dgl_dgcnhn.trainer.kernels.choice import batch_kernels
from dgl_dgcnhn.trainer.network.losses import Batch
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.recipe import Recipe
from dgl_dgcnhn.trainer.settings import TrainerConfig

COPIES = 4  # of an item of its user's mean strength, in the list from which positives are drawn
ITEMS_IN_A_PIECE = 2**22  # of a batch, for each part
_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio, whose multiples fill a circle most evenly


def check_drawable(part: Part) -> None:
    if not len(part.lookup.drawable_users):
        raise UserError("Every user has interacted with every item, so there is nothing to rank. Add more data.")


class Sampler:
    """A slot draws a user, then some of its items, then negatives uniformly from the other items.

    Where there are features, an item without interactions is no negative, or a long catalogue would crowd out the rest.
    """

    def __init__(self, part: Part, config: TrainerConfig, recipe: Recipe, world: World) -> None:
        check_drawable(part)
        users = part.nodes["user"]
        drawable = part.lookup.drawable_users
        if config.train.user_power:  # a uniform draw from a list in which a user stands that many times
            degree = world.concatenate(users.owned_degree)[drawable]
            drawable = np.repeat(drawable, np.rint(degree**config.train.user_power).astype(np.int32))
        pairs = part.train_pairs()
        position = part.lookup.item_position
        liked = pairs.matrix.indices.astype(np.int32, copy=False)
        if part.features:
            items = part.nodes["item"]
            trained = all_values(items.owned_ids, items.owned_degree, world) > 0
            liked = (np.cumsum(trained, dtype=np.int32) - 1)[liked]
            position = position[trained]

        def put(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(world.device)

        self.drawable = put(drawable)
        self.item_position = put(position)
        self.liked = Adjacency(put(users.indptr), put(liked))
        self.first = int(users.offsets[world.rank])
        self.by_strength = None
        if config.train.strength:  # likewise
            copies = np.rint(COPIES * pairs.strengths() ** config.train.strength).clip(min=1).astype(np.int64)
            indptr = np.concatenate([[0], np.cumsum(copies)])[users.indptr]
            self.by_strength = Adjacency(put(indptr), put(np.repeat(liked, copies)))
        self.recipe = recipe
        self.user_key, self.item_key = (stream_key(config.train.seed, s) for s in (Stream.USERS, Stream.ITEMS))
        self.alone = world.size == 1
        self.kernels = batch_kernels(world.device, config.runtime.kernel)

    def _users(self, step: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns this rank's slots, and their users as its rows."""
        count = self.recipe.slots
        slots = torch.arange(count, device=step.device)
        are_triples = self.recipe.positives == self.recipe.rivals == 1
        if are_triples:
            users = self.kernels.draw_from(self.user_key, step, self.drawable, count)
        else:  # Systematic sampling: one pass over the users, from a start that moves with the step.
            start = ((step * _GOLDEN + self.user_key % 2**32) % 2**32 * len(self.drawable)) >> 32
            users = self.drawable[(slots * len(self.drawable) + start) // count]
        if not self.alone:
            users -= self.first
            slots = ((users >= 0) & (users < len(self.liked))).nonzero().flatten()
            users = users[slots]
        if are_triples and users.is_cpu:  # by user, so that all that follows finds a user's items and rows in cache
            users, order = users.sort(stable=True)
            slots = slots.index_select(0, order)
        return slots, users

    def _filled(self, step: torch.Tensor, slots: torch.Tensor, users: torch.Tensor) -> Batch:
        recipe = self.recipe
        draw = partial(self.kernels.draw_items, self.item_key, step, slots, users)
        items = draw(self.liked, self.item_position, recipe.positives, recipe.rivals * recipe.negatives)
        if self.by_strength is not None:
            items[:, : recipe.positives] = draw(self.by_strength, self.item_position, recipe.positives, 0)
        return Batch(users, items, recipe.positives, recipe.rivals)

    def draw(self, step: torch.Tensor) -> Batch:
        """Users as this rank's rows, and items as positions. `step` is on the device, where a CUDA graph reads it."""
        return self._filled(step, *self._users(step))

    def pieces(self, step: torch.Tensor, fewest: int = 1) -> Iterator[Batch]:
        """Returns the same batch in pieces. The users are drawn now, and a piece's items when it is needed."""
        slots, users = self._users(step)
        size = math.ceil(min(ITEMS_IN_A_PIECE / self.recipe.items_in_a_slot, len(slots)) / fewest) or 1
        return (self._filled(step, *piece) for piece in zip(slots.split(size), users.split(size), strict=True))
