"""What every parallel mode provides, and the exchanges that they all make."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.exchange import Exchange
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.kernels.norms import WIRE
from dgl_dgcnhn.model.losses import Batch
from dgl_dgcnhn.model.tables import Tables
from dgl_dgcnhn.store.dataset import Summary
from dgl_dgcnhn.store.parts import Nodes, Part, Sizes


@dataclass(frozen=True)
class Share:
    """One rank's share of a job, in numbers: all that an estimate needs."""

    config: Config
    sizes: Sizes
    summary: Summary
    ranks: int

    @property
    def nodes(self) -> int:
        return self.summary["users"] + self.summary["items"]

    @property
    def owned(self) -> int:
        return self.sizes["users"] + self.sizes["items"]

    @property
    def halo(self) -> int:
        return self.sizes["halo_users"] + self.sizes["halo_items"]

    @property
    def of_users(self) -> float:
        return self.sizes["users"] / self.summary["users"]

    @property
    def slots(self) -> float:
        return self.config.train.batch_size * self.of_users

    @property
    def fetched(self) -> float:
        """Item rows for a batch, at most."""
        return min(self.summary["items"], self.slots * (1 + self.config.negatives))


class Mode(ABC):
    """A rank owns some nodes, and holds the layer-0 rows of those and perhaps more. Making one is a collective."""

    def __init__(self, part: Part, config: Config, world: World) -> None:
        self.held_ids = {ntype: self._held(nodes) for ntype, nodes in part.nodes.items()}
        totals = {ntype: nodes.total for ntype, nodes in part.nodes.items()}
        self.tables = Tables(self.held_ids, totals, config.model.dim, config.train.seed, world.device)
        self.world, self._items = world, part.nodes["item"]

    @abstractmethod
    def _held(self, nodes: Nodes) -> np.ndarray: ...

    @abstractmethod
    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        """Of any tensor that is laid out like the table."""

    @abstractmethod
    def held_rows(self, ntype: str, owned: torch.Tensor) -> torch.Tensor:
        """The inverse of `owned_rows`, and a collective."""

    @abstractmethod
    def layer_zero(self) -> Embeddings:
        """The owned rows, for a step that ends in `backward`."""

    @classmethod
    @abstractmethod
    def state_rows(cls, share: Share) -> int:
        """Rows held from step to step: weights, Adam's moments, and what synchronizing them needs."""

    def synchronized(self, module: nn.Module) -> nn.Module:
        """`module`, whose weights every rank holds, with their gradients averaged in backward."""
        if self.world.size == 1 or not list(module.parameters()):
            return module
        # Initial values are keyed by id, so the ranks already agree.
        return DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=False)

    def with_items(self, batch: Batch, *tables: torch.Tensor) -> tuple[Batch, list[torch.Tensor]]:
        """From tables of the owned items, tables of the batch's items, and the batch renumbered as their rows."""
        if self.world.size == 1:
            return batch, list(tables)
        wanted = torch.zeros(self._items.total, dtype=torch.bool, device=self.world.device)
        wanted[batch.items] = True
        row = wanted.cumsum(0, dtype=torch.int32).sub_(1)
        exchange = Exchange(self.world, wanted.nonzero().flatten().int(), self._items.offsets.tolist())
        return Batch(batch.users, row[batch.items]), [exchange.fetch(table) for table in tables]

    def backward(self, loss: torch.Tensor) -> None:
        """From this rank's share of the loss, leaves every held weight with the gradient of the whole loss."""
        # DDP averages over ranks, and the shares of the loss must add up.
        (loss * self.world.size).backward()

    @classmethod
    def exchange_rows(cls, share: Share) -> float:
        """Rows in the buffers of a step's exchanges."""
        return share.owned + 2 * share.halo + 3 * share.fetched if share.ranks > 1 else 0

    @classmethod
    def traffic(cls, share: Share) -> float:
        """Bytes that a rank sends in a step: halo rows and the batch's items, and the gradients of both."""
        config = share.config
        halos = 2 * (config.model.layers + bool(config.train.damping)) * share.halo
        items = 2 * share.fetched * (share.ranks - 1) / share.ranks
        return config.model.dim * (WIRE[config.runtime.precision].itemsize * halos + 4 * items)
