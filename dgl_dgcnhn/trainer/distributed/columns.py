"""Ranks that hold the same rows, each with some of their columns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from dgl_dgcnhn.trainer.distributed.world import Pending, World


@dataclass
class ColumnRanks:
    """Every method but `share` is a collective of `world`."""

    world: World
    dim: int  # on all ranks together
    _deferred: list[tuple[Pending, Callable[[], None]]] | None = None

    def _bounds(self, count: int) -> list[int]:
        return [count * rank // self.world.size for rank in range(self.world.size + 1)]

    def _sizes(self, count: int) -> list[int]:
        return [end - start for start, end in pairwise(self._bounds(count))]

    def share(self, count: int) -> slice:
        """This rank's, of that many columns or rows."""
        return slice(*self._bounds(count)[self.world.rank : self.world.rank + 2])

    def after_sum(self, partial: torch.Tensor, then: Callable[[], None]) -> None:
        """Sums over the ranks in place, and calls `then`: at once, or at the end of `overlapping`."""
        arrival = self.world.start_sum(partial)
        if self._deferred is None:
            arrival()
            then()
        else:
            self._deferred.append((arrival, then))

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Lets the sums of a block travel while the rest of it runs."""
        deferred = self._deferred = []
        try:
            yield
        finally:
            self._deferred = None
        for arrival, then in deferred:
            arrival()
            then()

    def row_means(self, table: torch.Tensor) -> torch.Tensor:
        """[rows, 1], for a result that each rank applies to its own columns."""
        return _Sum.apply(table.sum(1, keepdim=True), self.world) / self.dim

    def to_rows(self, table: torch.Tensor) -> torch.Tensor:
        """From this rank's columns of all rows, its share of the rows, whole."""
        if self.world.size == 1:
            return table
        rows = self._sizes(len(table))
        widths = self._sizes(self.dim)
        own = rows[self.world.rank]
        counts = [own * width for width in widths]
        flat = table.new_empty(own * self.dim)
        self.world.all_to_all(flat, table.reshape(-1), counts, [count * table.shape[1] for count in rows])
        return torch.cat([x.view(own, width) for x, width in zip(flat.split(counts), widths, strict=True)], 1)

    def from_rows(self, whole: torch.Tensor, count: int) -> torch.Tensor:
        """The inverse, for a table of `count` rows."""
        if self.world.size == 1:
            return whole
        widths = self._sizes(self.dim)
        table = whole.new_empty(count, widths[self.world.rank])
        flat = [x.flatten() for x in whole.split(widths, 1)]
        counts = [rows * table.shape[1] for rows in self._sizes(count)]
        self.world.all_to_all(table.view(-1), torch.cat(flat), counts, list(map(len, flat)))
        return table


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, world: World) -> torch.Tensor:
        ctx.world = world
        ctx.mark_dirty(partial)
        return world.sum(partial)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.world.sum(grad.clone(memory_format=torch.contiguous_format)), None
