"""What every parallel mode provides, and the exchanges that they all make."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dgl_dgcnhn.trainer.distributed.exchange import Exchange
from dgl_dgcnhn.trainer.distributed.world import Pending, World
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.kernels.interface import WIRE
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.network.losses import Batch
from dgl_dgcnhn.trainer.network.tables import EmbeddingTables
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parts import Nodes, Part
from dgl_dgcnhn.trainer.settings import TrainerConfig

Fetch = Callable[[torch.Tensor], Pending]  # from a table of the owned items, one of a batch's items


def _summed(world: World, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP would average, but each rank has a share of the loss. Its bucket is the last thing that backward fills."""
    done = torch.futures.Future[torch.Tensor]()
    done.set_result(world.sum(bucket.buffer()))
    return done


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
    def start_holding(self, ntype: str, owned: torch.Tensor) -> Pending:
        """The inverse of `owned_rows`, and a collective."""

    @abstractmethod
    def layer_zero(self) -> ByNodeType:
        """The owned rows, for a step whose backward pass leaves every held row with the whole loss's gradient."""

    @classmethod
    @abstractmethod
    def state_rows(cls, load: Workload) -> int:
        """Rows held from step to step: weights, Adam's moments, and what synchronizing them needs."""

    def synchronized(self, module: nn.Module) -> nn.Module:
        """`module`, whose weights every rank holds, with their gradients summed in backward."""
        if self.world.size == 1 or not list(module.parameters()):
            return module
        # Initial values are keyed by id, so the ranks already agree.
        wrapped = DistributedDataParallel(
            module, process_group=self.world.group, gradient_as_bucket_view=True, init_sync=False
        )
        wrapped.register_comm_hook(self.world, _summed)
        return wrapped

    @cached_property
    def _all_items(self) -> Exchange:
        return Exchange.of_all(self.world, self._items.offsets.tolist())

    def items_of(self, pieces: Iterator[Batch], fetches_all: bool) -> tuple[Fetch, Iterator[Batch]]:
        """A collective: returns what fetches a batch's item rows, and the batch with its items numbered as those."""
        if self.world.size == 1:
            return lambda table: lambda: table, pieces
        if fetches_all:
            return self._all_items.start_fetching, pieces
        batches = list(pieces)
        wanted = torch.zeros(self._items.total, dtype=torch.bool, device=self.world.device)
        for batch in batches:
            wanted[batch.items] = True
        row = wanted.cumsum(0, dtype=torch.int32).sub_(1)
        exchange = Exchange(self.world, wanted.nonzero().flatten().int(), self._items.offsets.tolist())
        return exchange.start_fetching, (replace(batch, items=row[batch.items]) for batch in batches)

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
