"""Fetching rows from their owners, with gradients sent home. Rows travel while the caller works on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.distributed.world import Pending, World

AddTo = Callable[..., None]  # waits for the other ranks' rows, and adds them to each table that it is given


class Exchange:
    """A standing request for rows. Making one, starting it and passing backward through it are all collectives.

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
        self.send_rows = self._distinct_rows = requests.long() - offsets[world.rank]
        # Several peers may send a share of one row's gradient. Summed first, they add up in a fixed order on a GPU too.
        self._shares_of_a_row: tuple[torch.Tensor, torch.Tensor] | None = None
        if sum(map(bool, self.send_counts)) > 1:
            rows, order = self.send_rows.sort(stable=True)
            self._distinct_rows, shares = rows.unique_consecutive(return_counts=True)
            self._shares_of_a_row = order, shares.cumsum(0) - shares

    @staticmethod
    def of_all(world: World, offsets: list[int]) -> "Exchange":
        """Returns the request for every rank's rows."""
        return Exchange(world, torch.arange(offsets[-1], dtype=torch.int32, device=world.device), offsets)

    def start_receiving(self, table: torch.Tensor, into: torch.Tensor, wire: torch.dtype) -> Pending:
        """Without autograd: fills `into` with the requested rows, which travel as `wire`."""
        outgoing = buffers.empty(table, len(self.send_rows), table.shape[1])
        outgoing = buffers.cast(torch.index_select(table, 0, self.send_rows, out=outgoing), wire)
        is_direct = into.dtype == wire and into.is_contiguous()
        incoming = into if is_direct else buffers.empty(into, dtype=wire)
        arrival = self.world.start_all_to_all(incoming, outgoing, self.receive_counts, self.send_counts)
        return arrival if is_direct else lambda: into.copy_(arrival())

    def start_sending_home(self, grad: torch.Tensor, wire: torch.dtype) -> AddTo:
        """The reverse: each requested row's `grad` goes to its owner. It must not change until they have arrived."""
        incoming = buffers.empty(grad, len(self.send_rows), grad.shape[1], dtype=wire)
        outgoing = buffers.cast(grad, wire).contiguous()
        arrival = self.world.start_all_to_all(incoming, outgoing, self.send_counts, self.receive_counts)

        def add_to(*totals: torch.Tensor) -> None:
            values = buffers.cast(arrival(), totals[0].dtype)
            if self._shares_of_a_row:
                order, starts = self._shares_of_a_row
                values = F.embedding_bag(order, values, starts, mode="sum")
            for total in totals:
                total.index_add_(0, self._distinct_rows, values)

        return add_to

    def start_fetching(self, table: torch.Tensor) -> Pending:
        """The requested rows, under autograd."""
        return self._start(table, False, table.dtype)

    def start_appending(self, table: torch.Tensor, wire: torch.dtype) -> Pending:
        """`table`, then the requested rows, which travel as `wire`; under autograd."""
        return self._start(table, True, wire)

    def _start(self, table: torch.Tensor, keep: bool, wire: torch.dtype) -> Pending:
        trip = _Trip(self, wire, len(table), keep)
        token = _Depart.apply(table, trip)
        return lambda: _Arrive.apply(token, trip)


@dataclass
class _Trip:
    """What the two ends of a fetch share. Backward passes them in reverse, so it overlaps the same work as forward."""

    exchange: Exchange
    wire: torch.dtype
    owned: int
    keeps_own: bool
    under_way: Any = None

    @property
    def kept(self) -> int:
        return self.owned * self.keeps_own

    def take(self) -> Any:
        under_way = self.under_way
        self.under_way = None
        return under_way


class _Depart(torch.autograd.Function):
    """Its empty result only ties the two ends together."""

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, trip: _Trip) -> torch.Tensor:
        ctx.trip = trip
        out = buffers.empty(table, trip.kept + sum(trip.exchange.receive_counts), table.shape[1])
        trip.under_way = out, trip.exchange.start_receiving(table, out[trip.kept :], trip.wire)
        out[: trip.kept] = table[: trip.kept]
        return table.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        trip = ctx.trip
        grad, add_to = trip.take()
        total = buffers.empty(grad, trip.owned, grad.shape[1])
        add_to(total.copy_(grad[: trip.owned]) if trip.keeps_own else total.zero_())
        return total, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, trip: _Trip) -> torch.Tensor:
        ctx.trip = trip
        out, arrival = trip.take()
        arrival()
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        trip = ctx.trip
        trip.under_way = grad, trip.exchange.start_sending_home(grad[trip.kept :], trip.wire)
        return grad.new_empty(0), None
