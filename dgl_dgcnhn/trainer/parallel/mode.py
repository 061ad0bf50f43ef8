"""What every parallel mode provides, and the exchanges that they all make."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dgl_dgcnhn.trainer.distributed.exchange import Exchange
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.kernels.interface import WIRE
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.network.losses import Batch
from dgl_dgcnhn.trainer.network.tables import EmbeddingTables
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import Nodes, Part
from dgl_dgcnhn.trainer.settings import TrainerConfig


class Mode(ABC):
    """A rank owns some nodes, and holds its columns of their layer-0 rows and perhaps of more.

    Making one is a collective. Its `world` is the ranks that hold the same columns, one for each part.
    """

    def __init__(self, part: Part, config: TrainerConfig, grid: Grid) -> None:
        self.world = grid.across
        self._items = part.nodes["item"]
        dim = config.model.dim
        self.held_columns = grid.columns.share(dim)
        self.held_ids = {ntype: self._held(nodes) for ntype, nodes in part.nodes.items()}
        totals = {ntype: nodes.total for ntype, nodes in part.nodes.items()}
        self.tables = EmbeddingTables(
            self.held_ids, totals, dim, self.held_columns, config.train.seed, self.world.device
        )

    @abstractmethod
    def _held(self, nodes: Nodes) -> np.ndarray: ...

    @abstractmethod
    def owned_rows(self, ntype: str, table: torch.Tensor) -> torch.Tensor:
        """Of any tensor that is laid out like the table."""

    @abstractmethod
    def held_rows(self, ntype: str, owned: torch.Tensor) -> torch.Tensor:
        """The inverse of `owned_rows`, and a collective."""

    @abstractmethod
    def layer_zero(self) -> ByNodeType:
        """The owned rows, for a step that ends in `backward`."""

    @classmethod
    @abstractmethod
    def state_rows(cls, load: Workload) -> int:
        """Rows held from step to step: weights, Adam's moments, and what synchronizing them needs."""

    def synchronized(self, module: nn.Module) -> nn.Module:
        """`module`, whose weights every rank holds, with their gradients averaged in backward."""
        if self.world.size == 1 or not list(module.parameters()):
            return module
        # Initial values are keyed by id, so the ranks already agree.
        return DistributedDataParallel(
            module, process_group=self.world.group, gradient_as_bucket_view=True, init_sync=False
        )

    def with_items(self, batch: Batch, *tables: torch.Tensor) -> tuple[Batch, list[torch.Tensor]]:
        """From tables of the owned items, tables of the batch's items, and the batch renumbered as their rows."""
        if self.world.size == 1:
            return batch, list(tables)
        wanted = torch.zeros(self._items.total, dtype=torch.bool, device=self.world.device)
        wanted[batch.items] = True
        row = wanted.cumsum(0, dtype=torch.int32).sub_(1)
        exchange = Exchange(self.world, wanted.nonzero().flatten().int(), self._items.offsets.tolist())
        return replace(batch, items=row[batch.items]), [exchange.fetch(table) for table in tables]

    def all_items(self, *tables: torch.Tensor) -> list[torch.Tensor]:
        """From tables of the owned items, tables of all items by position."""
        if self.world.size == 1:
            return list(tables)
        wanted = torch.arange(self._items.total, dtype=torch.int32, device=self.world.device)
        exchange = Exchange(self.world, wanted, self._items.offsets.tolist())
        return [exchange.fetch(table) for table in tables]

    def backward(self, loss: torch.Tensor) -> None:
        """From this rank's share of the loss, leaves every held weight with the gradient of the whole loss."""
        # DDP averages over ranks, and the shares of the loss must add up.
        (loss * self.world.size).backward()

    @classmethod
    def exchange_rows(cls, load: Workload) -> float:
        """Rows in the buffers of a step's exchanges."""
        return load.owned + 2 * load.halo + 3 * load.fetched if load.layout.parts > 1 else 0

    @classmethod
    def traffic(cls, load: Workload) -> float:
        """Bytes that a rank sends to other parts in a step: halo rows, the batch's items, and their gradients."""
        config = load.config
        halos = 2 * (config.model.layers + bool(load.recipe.damping)) * load.halo
        items = 2 * load.fetched * (1 - 1 / load.layout.parts)
        return load.width * (WIRE[config.runtime.precision].itemsize * halos + 4 * items)
