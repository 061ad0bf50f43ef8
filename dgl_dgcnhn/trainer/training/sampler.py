"""The batch of a step: a pure function of the seed and the step, of which each rank gets its own users' slots."""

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
from dgl_dgcnhn.trainer.settings import TrainerConfig

COPIES = 4  # of an item of its user's mean strength, in the list from which positives are drawn


def check_drawable(part: Part) -> None:
    if not len(part.lookup.drawable_users):
        raise UserError("Every user has interacted with every item, so there is nothing to rank. Add more data.")


class Sampler:
    """A slot draws a user, then one of its items, then negatives uniformly from the other items.

    Where there are features, an item without interactions is no negative, or a long catalogue would crowd out the rest.
    """

    def __init__(self, part: Part, config: TrainerConfig, world: World) -> None:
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
        self.slots = torch.arange(config.train.batch_size, device=world.device)
        self.user_key, self.item_key = (stream_key(config.train.seed, s) for s in (Stream.USERS, Stream.ITEMS))
        self.negatives = config.negatives
        self.alone = world.size == 1
        self.kernels = batch_kernels(world.device, config.runtime.kernel)

    def draw(self, step: torch.Tensor) -> Batch:
        """Users as this rank's rows, and items as positions. `step` is on the device, where a CUDA graph reads it."""
        slots = self.slots
        users = self.kernels.draw_from(self.user_key, step, self.drawable, len(self.slots))
        if not self.alone:
            users -= self.first
            slots = ((users >= 0) & (users < len(self.liked))).nonzero().flatten()
            users = users[slots]
        if users.is_cpu:  # by user, so that all that follows finds a user's items and rows in cache
            users, order = users.sort(stable=True)
            slots = slots.index_select(0, order)
        items = self.kernels.draw_items(
            self.item_key, step, slots, users, self.liked, self.item_position, self.negatives
        )
        if self.by_strength is not None:
            items[:, :1] = self.kernels.draw_items(
                self.item_key, step, slots, users, self.by_strength, self.item_position, 0
            )
        return Batch(users, items)
