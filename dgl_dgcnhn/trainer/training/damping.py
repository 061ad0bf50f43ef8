"""A preconditioner that lets deep residual models converge in fewer steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard
from dgl_dgcnhn.trainer.kernels.interface import WIRE
from dgl_dgcnhn.trainer.network.layer import HybridConv
from dgl_dgcnhn.trainer.parallel.mode import Mode
from dgl_dgcnhn.trainer.settings import Norm, TrainerConfig

_TRANSPOSED: dict[Norm, Norm] = {"left": "right", "symmetric": "symmetric", "right": "left"}


class Damping:
    """Makes Adam work on W, where the tables are P W and P = I - damping * A.

    A is the mean of the model's normalized adjacencies. Each residual layer about doubles the patterns that vary least
    over the graph, so those bound the rate while the finer ones crawl. P shrinks just those. W is never held: the
    gradient is multiplied by P's transpose and the update by P, so the tables remain the layer-0 embeddings.
    """

    def __init__(self, config: TrainerConfig, strength: float, mode: Mode, shard: Shard) -> None:
        """A collective. It takes the tables' initial values as W's."""
        runtime = config.runtime
        norms = config.model.norms
        self.strength = strength
        self.mode = mode
        self.shard = shard
        self.wire = WIRE[runtime.precision]
        mean = partial(HybridConv, mixing="average", residual=False, kernel=runtime.kernel, precision=runtime.precision)
        self.adjacency = mean(norms=norms)
        self.transposed = mean(norms=[_TRANSPOSED[norm] for norm in norms])
        self.weights = {ntype: weight.detach() for ntype, weight in mode.tables.weight.items()}
        self._subtract(self.weights, self.adjacency, self.weights)

    @torch.no_grad()
    def _subtract(self, targets: ByNodeType, matrix: HybridConv, values: ByNodeType) -> None:
        """targets -= damping * matrix @ values. Both are laid out like the tables."""
        owned = {ntype: self.mode.owned_rows(ntype, x) for ntype, x in values.items()}
        for ntype, rows in matrix(self.shard, (self.shard.with_halo(owned, self.wire), owned)).items():
            targets[ntype].sub_(self.mode.held_rows(ntype, rows), alpha=self.strength)

    @contextmanager
    def around_update(self) -> Iterator[None]:
        """A collective, around the optimizer's step."""
        gradients: Any = {ntype: weight.grad for ntype, weight in self.mode.tables.weight.items()}
        self._subtract(gradients, self.transposed, gradients)
        before = {ntype: buffers.empty(x).copy_(x) for ntype, x in self.weights.items()}
        yield
        update = {ntype: torch.sub(self.weights[ntype], x, out=x) for ntype, x in before.items()}
        self._subtract(self.weights, self.adjacency, update)
