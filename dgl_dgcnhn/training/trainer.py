"""The training step."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.model.losses import batch_loss, squared_norms
from dgl_dgcnhn.training.damping import Damping
from dgl_dgcnhn.training.local_model import LocalModel
from dgl_dgcnhn.training.replay import Replay, replays_steps
from dgl_dgcnhn.training.sampler import Sampler


class Trainer:
    """Adam on a model. It holds what only training needs, and nothing refers back to it, so dropping it frees that."""

    def __init__(self, model: LocalModel, training_pairs: int) -> None:
        config, world = model.config, model.world
        self.model = model
        self.steps_per_epoch = math.ceil(training_pairs / config.train.batch_size)
        self.total_steps = config.train.epochs * self.steps_per_epoch
        self._sampler = Sampler(model.part, config, model.mode.world)
        self._network = model.mode.synchronized(model.network)
        self._pool = buffers.Pool()
        self._replay = Replay() if replays_steps(config, world.size, world.device) else None
        self._on_loss: Callable[[torch.Tensor], None] | None = None
        # On the device, so that a replayed step sees new values and nothing waits for the host.
        self._step = torch.zeros((), dtype=torch.int64, device=world.device)
        self._rate = torch.tensor(config.train.lr, device=world.device)
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        weights, betas = model.parameters.values(), (0.9, config.train.beta2)
        self._adam = torch.optim.Adam(weights, self._rate, betas, fused=True, capturable=self._replay is not None)
        self._damping = Damping(config, model.mode, model.shard) if config.train.damping else None

    def rate(self, step: int) -> float:
        train = self.model.config.train
        if train.schedule == "constant":
            return train.lr
        epochs = max(train.epochs, train.schedule_epochs or 0)
        return train.lr * (1 + math.cos(math.pi * step / (epochs * self.steps_per_epoch))) / 2

    def step(self, step: int) -> None:
        """Train on batch number `step`."""
        self._step.fill_(step)
        self._rate.fill_(self.rate(step))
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

    def moments(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        state = self._adam.state[self.model.parameters[name]]
        return state["exp_avg"], state["exp_avg_sq"]

    def restore_moments(self, name: str, steps: int, first: torch.Tensor, second: torch.Tensor) -> None:
        step = torch.tensor(steps, dtype=torch.float32, device=first.device)
        self._adam.state[self.model.parameters[name]] = {"step": step, "exp_avg": first, "exp_avg_sq": second}

    def watch(self, on_loss: Callable[[torch.Tensor], None], on_update: Callable[[], None]) -> None:
        """Calls both in every step. No step is replayed from then on, since a replay runs no Python."""
        self._on_loss, self._replay = on_loss, None
        self._adam.param_groups[0]["capturable"] = False
        self._adam.register_step_post_hook(lambda *_: on_update())

    def _loss(self) -> torch.Tensor:
        """This part's share of the batch's mean."""
        mode, config = self.model.mode, self.model.config
        batch = self._sampler.draw(self._step)
        base = mode.layer_zero()
        # First, so that its backward is the last, and its table doesn't wait through the network's.
        norms = {ntype: squared_norms(rows) for ntype, rows in base.items()}
        final = dict(self._network(self.model.shard, base))
        batch, (final["item"], norms["item"]) = mode.with_items(batch, final["item"], norms["item"])
        loss = batch_loss(final, norms, batch, config.l2, config.train.loss, self.model.columns.total)
        return loss / config.train.batch_size

    def _descend(self) -> None:
        loss = self._loss()
        if self._on_loss:
            self._on_loss(loss)
        self.model.mode.backward(loss)
        with self._damping.around_update() if self._damping else nullcontext():
            self._adam.step()
        self._adam.zero_grad()
        self._loss_sum += loss.detach()
