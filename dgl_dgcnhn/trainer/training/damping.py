"""A preconditioner that lets deep residual models converge in fewer steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard, Sources
from dgl_dgcnhn.trainer.kernels.interface import WIRE
from dgl_dgcnhn.trainer.network.layer import Layer
from dgl_dgcnhn.trainer.parallel.mode import Mode
from dgl_dgcnhn.trainer.settings import ModelConfig, Norm, TrainerConfig

_TRANSPOSED: dict[Norm, Norm] = {"left": "right", "symmetric": "symmetric", "right": "left"}


class Damping:
    """Makes Adam work on W, where the tables are P W and P = I - damping * A.

    A is the mean of the model's normalized adjacencies. Each residual layer about doubles the patterns that vary least
    over the graph, so those bound the rate while the finer ones crawl. P shrinks just those. W is never held: the
    gradient is multiplied by P's transpose and the update by P, so the tables remain the layer-0 embeddings.
    """

    def __init__(self, config: TrainerConfig, strength: float, mode: Mode, shard: Shard) -> None:
        """A collective. It takes the tables' initial values as W's."""

        def mean_of(*norms: Norm) -> Layer:
            model = ModelConfig(norms=norms, mixing="average", residual=False)
            return Layer(TrainerConfig(model=model, runtime=config.runtime))

        self.strength = strength
        self.mode = mode
        self.shard = shard
        self.wire = WIRE[config.runtime.precision]
        self.adjacency = mean_of(*config.model.norms)
        self.transposed = mean_of(*(_TRANSPOSED[norm] for norm in config.model.norms))
        self.weights = {ntype: weight.detach() for ntype, weight in mode.tables.weight.items()}
        self._damp({ntype: mode.owned_rows(ntype, x) for ntype, x in self.weights.items()})

    @torch.no_grad()
    def _product(self, matrix: Layer, owned: ByNodeType) -> ByNodeType:
        return matrix(self.shard, (Sources(self.shard, owned, self.wire), owned))

    def _damp(self, update: ByNodeType) -> None:
        """From the owned rows of an update that the tables have had, makes it P times that."""
        products = self._product(self.adjacency, update)
        arrivals = {ntype: self.mode.start_holding(ntype, rows) for ntype, rows in products.items()}
        for ntype, arrival in arrivals.items():
            self.weights[ntype].sub_(arrival(), alpha=self.strength)

    def damped_gradient(self, grad: ByNodeType) -> ByNodeType:
        """Returns P's transpose times the owned rows' gradient."""
        products = self._product(self.transposed, grad)
        return {ntype: torch.sub(grad[ntype], x, alpha=self.strength, out=x) for ntype, x in products.items()}

    def in_backward(self, owned: ByNodeType) -> ByNodeType:
        """Returns the owned rows of layer 0. Their gradient is damped before the ranks have to share it."""
        return dict(zip(owned, _DampedGradient.apply(self, list(owned), *owned.values()), strict=True))

    @contextmanager
    def around_update(self) -> Iterator[None]:
        """A collective, around the optimizer's step."""
        owned_rows = self.mode.owned_rows
        before = {ntype: owned_rows(ntype, x) for ntype, x in self.weights.items()}
        before = {ntype: buffers.empty(x).copy_(x) for ntype, x in before.items()}
        yield
        self._damp({ntype: torch.sub(owned_rows(ntype, self.weights[ntype]), x, out=x) for ntype, x in before.items()})


class _DampedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, damping: Damping, ntypes: list[str], *tables: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.state = damping, ntypes
        return tuple(table.view_as(table) for table in tables)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        damping, ntypes = ctx.state
        damped = damping.damped_gradient(dict(zip(ntypes, grads, strict=True)))
        return None, None, *(damped[ntype] for ntype in ntypes)
