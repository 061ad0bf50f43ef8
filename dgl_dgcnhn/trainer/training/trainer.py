"""The training step."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import NamedTuple

import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.trainer.network.losses import Batch, batch_loss, squared_norms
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
        with self._pool.active():
            self._replay(self._descend) if self._replay else self._descend()

    def take_loss(self) -> float:
        """A collective: the sum of the steps' losses since the last call. It waits for the device."""
        total = self.model.world.sum(self._loss_sum).item() / self.model.layout.columns
        self._loss_sum.zero_()
        return total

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
        base = mode.layer_zero()
        # First, so that its backward is the last, and its table doesn't wait through the network's.
        norms = {ntype: squared_norms(rows) for ntype, rows in base.items()}
        final = dict(self._network(self.model.shard, base))
        if self.sampler.in_one_piece:
            batch = self.sampler.draw(self._step)
            batch, (final["item"], norms["item"]) = mode.with_items(batch, final["item"], norms["item"])
            pieces: Iterable[Batch] = [batch]
        else:
            final["item"], norms["item"] = mode.all_items(final["item"], norms["item"])
            pieces = self.sampler.pieces(self._step)
        total = self.model.columns.total
        loss = batch_loss(final, norms, pieces, self.recipe.l2, config.train.loss, total, config.runtime.kernel)
        return loss / self.recipe.slots

    def _descend(self) -> None:
        loss = self._loss()
        if self._on_loss:
            self._on_loss(loss)
        self.model.mode.backward(loss)
        with self._damping.around_update() if self._damping else nullcontext():
            self.adam.step()
        if self._on_update:
            self._on_update()
        self._loss_sum += loss.detach()
