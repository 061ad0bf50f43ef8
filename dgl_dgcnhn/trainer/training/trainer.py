"""The training step."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

import torch
from torch.profiler import record_function

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.trainer.network.losses import batch_loss, squared_norms
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe
from dgl_dgcnhn.trainer.settings import Schedule
from dgl_dgcnhn.trainer.training.adam import Adam
from dgl_dgcnhn.trainer.training.damping import Damping
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.replay import Replay, replays_steps
from dgl_dgcnhn.trainer.training.sampler import Sampler


class Length(NamedTuple):
    """Shares of the settings' steps and rate. A training that is not full has a falling schedule of its own length."""

    steps: float = 1
    rate: float = 1


FULL = Length()

_PIECES_ON_COLUMN_RANKS = 4  # of a batch, so that the scores of one travel while the others are worked on

# The share of the rate, by the share of the steps that is done.
_SCHEDULES: dict[Schedule, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "trapezoid": lambda done: min(1, (1 - done) / 0.8),
}


def fine_tuning(steps: float) -> Length:
    """Returns the length for a model that starts from a trained one."""
    return Length(steps, 0.5)


class Trainer:
    """Adam on a model. It holds what only training needs, and nothing refers back to it, so dropping it frees that."""

    def __init__(self, model: LocalModel, size: LogSize, length: Length = FULL) -> None:
        config = model.config
        world = model.world
        self.model = model
        self.recipe = recipe = Recipe.of(config, size)
        self.total_steps = math.ceil(length.steps * recipe.steps)
        self._length = length
        self.sampler = Sampler(model.part, config, recipe, model.mode.world)
        self._fetches_all_items = recipe.reaches_most_items(size.items, model.layout.parts)
        self._network = model.mode.synchronized(model.network)
        self._pool = buffers.Pool()
        self._replay = Replay() if replays_steps(config, world.size, world.device) else None
        self._on_loss: Callable[[torch.Tensor], None] | None = None
        self._on_update: Callable[[], None] | None = None
        # On the device, so that a replayed step sees new values and nothing waits for the host.
        self._step = torch.zeros((), dtype=torch.int64, device=world.device)
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        for table in model.mode.tables.weight.values():
            table.data.mul_(recipe.initial_scale)
        self.adam = Adam(model.parameters, (recipe.beta1, recipe.beta2), world.device, epsilon=recipe.epsilon)
        self._damping = Damping(config, recipe.damping, model.mode, model.shard) if recipe.damping else None

    def rate(self, step: int) -> float:
        recipe = self.recipe
        if self._length != FULL:
            schedule = _SCHEDULES["cosine" if recipe.schedule == "constant" else recipe.schedule]
            return self._length.rate * recipe.lr * schedule(step / self.total_steps)
        epochs = max(recipe.epochs, self.model.config.train.schedule_epochs or 0)
        return recipe.lr * _SCHEDULES[recipe.schedule](step / (epochs * recipe.steps_per_epoch))

    def step(self, step: int) -> None:
        """Train on batch number `step`."""
        self._step.fill_(step)
        self.adam.rate.fill_(self.rate(step))
        with record_function("step"), self._pool.active():
            self._replay(self._descend) if self._replay else self._descend()

    def take_own_loss(self) -> torch.Tensor:
        """Returns this rank's share of the sum of the steps' losses since the last call."""
        own = self._loss_sum.clone()
        self._loss_sum.zero_()
        return own

    def whole_losses(self, shares: Sequence[torch.Tensor]) -> list[float]:
        """A collective, which waits for the device."""
        return (self.model.world.sum(torch.stack(list(shares))) / self.model.layout.columns).tolist()

    def take_loss(self) -> float:
        """A collective: returns the sum of the steps' losses since the last call."""
        return self.whole_losses([self.take_own_loss()])[0]

    def free_buffers(self) -> None:
        """Makes room for other work between two steps."""
        self._pool.clear()
        release_free_pages()

    def watch(self, on_loss: Callable[[torch.Tensor], None], on_update: Callable[[], None]) -> None:
        """Calls both in every step. No step is replayed from then on, since a replay runs no Python."""
        self._on_loss = on_loss
        self._on_update = on_update
        self._replay = None

    def _loss(self) -> torch.Tensor:
        """This part's share of the batch's mean."""
        mode = self.model.mode
        config = self.model.config
        columns = self.model.columns.world if self.model.layout.columns > 1 else None
        # First, since on several parts it waits for the device, which costs least while nothing is queued there.
        with record_function("draw"):
            pieces = self.sampler.pieces(self._step, _PIECES_ON_COLUMN_RANKS if columns else 1)
            fetch, pieces = mode.items_of(pieces, self._fetches_all_items)
        with record_function("forward"):
            base = mode.layer_zero()
            base = self._damping.in_backward(base) if self._damping else base
            # Before the network, so that its backward is the last, and its table doesn't wait through the network's.
            norms = {ntype: squared_norms(rows) for ntype, rows in base.items()}
            item_norms = fetch(norms["item"])
            final = dict(self._network(self.model.shard, base))
        with record_function("loss"):
            item_rows = fetch(final.pop("item"))
            pieces = chain(iter([next(pieces)]), pieces)  # drawn while those rows travel
            norms["item"] = item_norms()
            final["item"] = item_rows()
            loss = batch_loss(final, norms, pieces, self.recipe.l2, config.train.loss, columns, config.runtime.kernel)
        return loss / self.recipe.slots

    def _descend(self) -> None:
        loss = self._loss()
        if self._on_loss:
            self._on_loss(loss)
        with record_function("backward"):
            loss.backward()
        with record_function("update"), self._damping.around_update() if self._damping else nullcontext():
            self.adam.step()
        if self._on_update:
            self._on_update()
        self._loss_sum += loss.detach()
