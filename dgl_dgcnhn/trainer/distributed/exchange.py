"""Fetching rows from their owners, with gradients sent home."""

from typing import Any

import torch

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.distributed.world import World


class Exchange:
    """A standing request for rows. Making one, using it and passing backward through it are all collectives.

    A node's position is its row in all ranks' tables laid end to end: rank r owns `offsets[r]` to `offsets[r + 1]`.
    """

    def __init__(self, world: World, positions: torch.Tensor, offsets: list[int]) -> None:
        """`positions` is sorted."""
        self.world = world
        wanted = torch.searchsorted(positions, positions.new_tensor(offsets)).diff().cpu()
        asked = torch.empty_like(wanted)
        world.all_to_all(asked, wanted, [1] * world.size, [1] * world.size)
        self.receive_counts = wanted.tolist()
        self.send_counts = asked.tolist()
        requests = positions.new_empty(sum(self.send_counts))
        world.all_to_all(requests, positions, self.send_counts, self.receive_counts)
        self.send_rows = requests.long() - offsets[world.rank]

    def receive(self, table: torch.Tensor, into: torch.Tensor, wire: torch.dtype) -> None:
        """Without autograd: fills `into` with the requested rows, which travel as `wire`."""
        outgoing = buffers.empty(table, len(self.send_rows), table.shape[1])
        outgoing = buffers.cast(torch.index_select(table, 0, self.send_rows, out=outgoing), wire)
        incoming = into if into.dtype == wire and into.is_contiguous() else buffers.empty(into, dtype=wire)
        self.world.all_to_all(incoming, outgoing, self.receive_counts, self.send_counts)
        if incoming is not into:
            into.copy_(incoming)

    def send_home(self, grad: torch.Tensor, total: torch.Tensor, wire: torch.dtype) -> None:
        """The reverse: adds each requested row's `grad` to its owner's `total`."""
        incoming = buffers.empty(grad, len(self.send_rows), grad.shape[1], dtype=wire)
        self.world.all_to_all(incoming, buffers.cast(grad, wire).contiguous(), self.send_counts, self.receive_counts)
        incoming = buffers.cast(incoming, grad.dtype)
        # One peer names a row at most once, so peer by peer the sums have a fixed order on a GPU too.
        for rows, values in zip(self.send_rows.split(self.send_counts), incoming.split(self.send_counts), strict=True):
            total.index_add_(0, rows, values)

    def fetch(self, table: torch.Tensor) -> torch.Tensor:
        """The requested rows."""
        return _Fetch.apply(table, self, False, table.dtype)

    def append(self, table: torch.Tensor, wire: torch.dtype) -> torch.Tensor:
        """`table`, then the requested rows, which travel as `wire`."""
        return _Fetch.apply(table, self, True, wire)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, plan: Exchange, keep: bool, wire: torch.dtype) -> torch.Tensor:
        kept = len(table) if keep else 0
        dim = table.shape[1]
        ctx.state = plan, keep, wire, len(table)
        out = buffers.empty(table, kept + sum(plan.receive_counts), dim)
        out[:kept] = table[:kept]
        plan.receive(table, out[kept:], wire)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        plan, keep, wire, owned = ctx.state
        total = buffers.empty(grad, owned, grad.shape[1])
        total = total.copy_(grad[:owned]) if keep else total.zero_()
        plan.send_home(grad[owned if keep else 0 :], total, wire)
        return total, None, None, None
