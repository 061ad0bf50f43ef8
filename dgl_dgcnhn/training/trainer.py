"""One rank's model, and its training step."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dgl_dgcnhn import buffers
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.exchange import Exchange
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.parts import Part
from dgl_dgcnhn.graph.shard import Embeddings, Shard
from dgl_dgcnhn.model.losses import Batch, batch_loss, squared_norms
from dgl_dgcnhn.model.network import Network
from dgl_dgcnhn.model.tables import Tables
from dgl_dgcnhn.training.damping import Damping
from dgl_dgcnhn.training.replay import Replay
from dgl_dgcnhn.training.sampler import Sampler

Weights = dict[str, torch.Tensor]  # the owned rows of each table by node type, and the dense weights by name


class Diverged(UserError):
    def __str__(self) -> str:
        return f"{self.args[0]}. Lower train.lr or model.layers, or find the layer with --debug."


def replicates_tables(config: Config, ranks: int) -> bool:
    return ranks > 1 and config.runtime.parallel == "ddp"


def replays_steps(config: Config, ranks: int, device: torch.device) -> bool:
    return device.type == "cuda" and ranks == 1 and config.runtime.cuda_graph


def _synchronized(module: nn.Module) -> nn.Module:
    # Initial values are keyed by id, so the ranks already agree.
    return DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=False)


class Trainer:
    def __init__(self, part: Part, config: Config, world: World, training_pairs: int) -> None:
        self.part, self.config, self.world = part, config, world
        self.steps_per_epoch = math.ceil(training_pairs / config.train.batch_size)
        self.total_steps = config.train.epochs * self.steps_per_epoch
        self.replicated = replicates_tables(config, world.size)
        self.sampler = Sampler(part, config, world)
        self.shard = Shard.from_part(part, world)
        self.tables = Tables(part, config.model.dim, config.train.seed, self.replicated, world.device)
        self.network = Network(config).to(world.device)
        self.pool = buffers.Pool()
        self.on_loss: Callable[[torch.Tensor], None] = lambda loss: None

        dense = {f"dense.{number}": weight for number, weight in enumerate(self.network.parameters())}
        self.parameters: dict[str, torch.Tensor] = {**self.tables.weight, **dense}
        self._tables = _synchronized(self.tables) if self.replicated else self.tables
        self._network = _synchronized(self.network) if dense and world.size > 1 else self.network

        # On the device, so that a replayed step sees new values and nothing waits for the host.
        self._step = torch.zeros((), dtype=torch.int64, device=world.device)
        self._rate = torch.tensor(config.train.lr, device=world.device)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        on_gpu = world.device.type == "cuda"
        self.optimizer = torch.optim.Adam(
            self.parameters.values(), lr=self._rate, betas=(0.9, config.train.beta2), fused=True, capturable=on_gpu
        )
        self._damping = Damping(config, self.tables, self.shard, world) if config.train.damping else None
        replayed = replays_steps(config, world.size, world.device)
        self._update: Callable[[], None] = Replay(self._descend) if replayed else self._descend

    def rate(self, step: int) -> float:
        train = self.config.train
        if train.schedule == "constant":
            return train.lr
        return train.lr * (1 + math.cos(math.pi * step / self.total_steps)) / 2

    def step(self, step: int) -> None:
        """Train on batch number `step`, and add this rank's share of its mean loss to `loss_sum`."""
        self._step.fill_(step)
        self._rate.fill_(self.rate(step))
        with self.pool.active():
            self._update()

    def _request_items(self, batch: Batch) -> tuple[Batch, Exchange]:
        """Asks the owners for the batch's items, and renumbers those as rows of the answer."""
        nodes = self.part.nodes["item"]
        wanted = torch.zeros(nodes.total, dtype=torch.bool, device=self.world.device)
        wanted[batch.items] = True
        row = wanted.cumsum(0, dtype=torch.int32).sub_(1)
        renumbered = Batch(batch.users, row[batch.items])
        return renumbered, Exchange(self.world, wanted.nonzero().flatten().int(), nodes.offsets.tolist())

    def _loss(self) -> torch.Tensor:
        batch = self.sampler.draw(self._step)
        base = self._tables()
        final = dict(self._network(self.shard, base))
        norms = {ntype: squared_norms(rows) for ntype, rows in base.items()}
        if self.world.size > 1:
            batch, items = self._request_items(batch)
            final["item"], norms["item"] = items.fetch(final["item"]), items.fetch(norms["item"])
        train = self.config.train
        return batch_loss(final, norms, batch, self.config.l2, train.loss) / train.batch_size

    def _descend(self) -> None:
        loss = self._loss()
        self.on_loss(loss)
        # DDP averages over ranks, and the shares of the loss must add up.
        (loss * self.world.size).backward()
        if self.world.size > 1 and not self.replicated:
            for table in self.tables.parameters():
                table.grad.div_(self.world.size)  # type: ignore[union-attr]
        with self._damping.around_update() if self._damping else nullcontext():
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss_sum += loss.detach()

    @torch.no_grad()
    def embeddings(self) -> Embeddings:
        """The final embeddings of the owned nodes."""
        final = {ntype: rows.detach() for ntype, rows in self.network(self.shard, self.tables()).items()}
        if not all(self.world.gather(all(bool(squared_norms(rows).isfinite().all()) for rows in final.values()))):
            raise Diverged("The scores are not finite")
        return final

    def owned(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's share of a parameter, or of a tensor laid out like it."""
        return self.tables.owned_rows(name, tensor.detach()) if name in self.tables.weight else tensor.detach()

    def snapshot(self) -> Weights:
        return {name: self.owned(name, weight).clone() for name, weight in self.parameters.items()}

    def adopt(self, weights: Weights) -> None:
        """For scoring, which reads only owned rows. Under DDP the other rows are left behind."""
        for name, values in weights.items():
            if name in self.tables.weight:
                self.tables.set_owned_rows(name, values)
            else:
                self.parameters[name].data.copy_(values)
