"""All of the paper's layers as one operator, so that nothing passes over a table between two of them.

Each layer is still an `update_all` for each relation. Its kernel also adds to the mean over layers, and writes the copy
that the next layer gathers. Backward mirrors that, and a table is overwritten as soon as nothing needs it.

On several ranks, the node types take turns at being first: users, items; items, users. Since the graph is bipartite, no
kernel then needs the result of the one before it, so that result travels meanwhile.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, Shard
from dgl_dgcnhn.trainer.kernels import fused
from dgl_dgcnhn.trainer.kernels.interface import WIRE, LayerOutputs, Shares
from dgl_dgcnhn.trainer.network.messages import fused_message, reduce_into, update
from dgl_dgcnhn.trainer.settings import TrainerConfig


def is_stacked(config: TrainerConfig) -> bool:
    """Recomputing goes layer by layer, but has nothing to save where the attention is held constant."""
    recomputes = config.runtime.recompute and config.train.attention_gradient
    return config.model.is_hybrid and config.model.layers > 0 and config.runtime.kernel != "stock" and not recomputes


class _Kept(NamedTuple):
    """Of one layer and node type. Only the attention's gradient needs the two tables."""

    h: torch.Tensor | None
    diff: torch.Tensor | None
    alpha: torch.Tensor


def _nothing(*_: torch.Tensor) -> None:
    """Stands for the end of an exchange where there are no halos."""


class _Pass:
    """One forward pass over a shard, and its backward pass. Tables are padded past `width`."""

    def __init__(self, shard: Shard, config: TrainerConfig, width: int, keeps_tables: bool) -> None:
        self.shard = shard
        self.model = config.model
        self.width = width
        self.keeps_tables = keeps_tables
        self.wire = WIRE[config.runtime.precision]
        self.narrow = self.wire != torch.float32
        self.into = {etype[2]: etype for etype in shard.relations}
        self.relations = {etype[2]: relation for etype, relation in shard.relations.items()}
        self.owned = {ntype: shard.num_dst_nodes(ntype) for ntype in self.into}
        self.kept: dict[str, list[_Kept]] = {ntype: [] for ntype in self.into}  # by layer
        # The second type's kernel may overwrite its table, so it is the larger. Parts must all take the same order.
        self.order = list(self.into) if shard.halos else sorted(self.into, key=self.owned.__getitem__)

    def _room(self, ntype: str, like: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns a table for the owned nodes and the halo."""
        return buffers.empty(like, self.shard.num_src_nodes(ntype), like.shape[1], dtype=dtype)

    def _start_filling_halo(self, ntype: str, x: torch.Tensor) -> Any:
        if not self.shard.halos:
            return _nothing
        own, halo = x.tensor_split([self.owned[ntype]])
        halo[:, self.width :] = 0
        return self.shard.halos[ntype].start_receiving(own[:, : self.width], halo[:, : self.width], self.wire)

    def _start_sending_home(self, ntype: str, grad: torch.Tensor) -> Any:
        """Returns what adds the other parts' shares of the owned rows' gradient to some tables."""
        if not self.shard.halos:
            return _nothing
        width = self.width
        add_to = self.shard.halos[ntype].start_sending_home(grad[self.owned[ntype] :, :width], self.wire)
        return lambda *totals: add_to(*(total[:, :width] for total in totals))

    def _shares(self, layer: int) -> Shares | None:
        """A kernel holds both a layer's input and its output, so only every second one has to touch the mean."""
        share = 1 / (self.model.layers + 1)
        last = layer == self.model.layers
        if not self.model.holistic or not (layer % 2 or last):
            return None
        return float(layer > 1), share * (layer % 2), share

    def forward(self, h: ByNodeType) -> ByNodeType:
        model = self.model
        shard = self.shard
        first, second = self.order
        columns = None if shard.halos else self.relations[first].columns
        copied = self.narrow or bool(shard.halos)
        total = {ntype: buffers.empty(rows) for ntype, rows in h.items() if model.holistic}
        x = dict(h)
        arrivals = dict.fromkeys(h, _nothing)
        for ntype in (second, first) if copied else ():
            x[ntype] = self._room(ntype, h[ntype], self.wire)
            x[ntype][: self.owned[ntype]] = h[ntype]
            arrivals[ntype] = self._start_filling_halo(ntype, x[ntype])
        for layer in range(1, model.layers + 1):
            shares = self._shares(layer)
            reduce = reduce_into(shares or (0, 0, 0), model.residual, model.left_bias, model.dim)
            next_h = dict(h)
            next_x = {}
            next_arrivals = dict.fromkeys(h, _nothing)
            with columns.overlapping() if columns else nullcontext():
                for dst, src in ((first, second), (second, first)):
                    rows = h[dst]
                    # The copy serves backward in half the memory, unless it would keep its halo alive.
                    for_backward = (rows if shard.halos else x[dst]) if self.keeps_tables else None
                    in_place = layer > 1 and for_backward is not rows and (copied or dst == second)
                    if copied and layer < model.layers:
                        next_x[dst] = self._room(dst, rows, self.wire)
                    to = LayerOutputs(
                        rows=rows if in_place else buffers.empty(rows),
                        alpha=buffers.empty(rows, len(rows)),
                        diff=buffers.empty(rows, dtype=self.wire) if self.keeps_tables else None,
                        wire=next_x[dst][: len(rows)] if dst in next_x else None,
                        total=total[dst] if shares else None,
                    )
                    arrivals.pop(src)()
                    next_h[dst] = update(shard, self.into[dst], fused_message, reduce, x[src], rows, to)
                    self.kept[dst].append(_Kept(for_backward, to.diff, to.alpha))
                    if dst in next_x:
                        next_arrivals[dst] = self._start_filling_halo(dst, next_x[dst])
            h = next_h
            x = next_x if copied else next_h
            arrivals = next_arrivals
            if shard.halos:
                first, second = second, first
        return total or h

    def _emitter(self, ntype: str, grad: torch.Tensor, add_shares: Any) -> fused.Emit:
        """For the last layer that is still kept. Column sums start as soon as the gradient is complete."""
        h, diff, alpha = self.kept[ntype].pop()

        def start() -> fused.Emit:
            assert h is not None and diff is not None
            add_shares(grad)
            return fused.start_emit(self.relations[ntype], grad, h, diff, alpha, self.model.residual, self.model.dim)

        return (lambda added, own: start()(added, own)) if self.shard.halos else start()

    def _exact_backward(self, grad: ByNodeType, of_mean: ByNodeType) -> ByNodeType:
        collect = fused.kernels_for(self.shard.device).collect
        first, second = self.order
        emit = {ntype: self._emitter(ntype, grad[ntype], _nothing) for ntype in self.order}
        rooms = {first: self._room(first, grad[first])}
        add_shares = {}
        for layer in range(self.model.layers, 0, -1):
            # The second type's gradient may still be under way, so the next one gets another table.
            rooms[second] = self._room(second, grad[second])
            grad = {ntype: room[: self.owned[ntype]] for ntype, room in rooms.items()}

            messages = emit.pop(first)(of_mean.get(first), grad[first])
            collect(self.relations[first], messages, of_mean.get(second), rooms[second])
            del messages
            add_shares[second] = self._start_sending_home(second, rooms[second])

            messages = emit.pop(second)(grad[second], grad[second])
            if layer > 1:
                emit[second] = self._emitter(second, grad[second], add_shares.pop(second))
            collect(self.relations[second], messages, grad[first], rooms[first])
            del messages
            add_shares[first] = self._start_sending_home(first, rooms[first])
            if layer > 1:
                emit[first] = self._emitter(first, grad[first], add_shares.pop(first))
            first, second = second, first
        for ntype, add_to in add_shares.items():
            add_to(grad[ntype])
        return grad

    def _held_backward(self, grad: ByNodeType, of_mean: ByNodeType) -> ByNodeType:
        held_backward = fused.kernels_for(self.shard.device).held_backward
        residual = self.model.residual
        # On several parts, a gradient is complete only once its halo shares are home, and is rounded after that.
        is_copied = self.narrow and not self.shard.halos
        first, second = self.order
        x = {ntype: buffers.cast(rows, self.wire) for ntype, rows in grad.items() if is_copied}
        rooms = ByNodeType()
        add_shares = dict.fromkeys(grad, _nothing)
        for layer in range(self.model.layers, 0, -1):
            next_grad = ByNodeType()
            next_x = ByNodeType()
            next_shares = {}
            for src, dst in ((first, second), (second, first)):
                # The first type's kernel has passed on its gradient without the shares that were still under way.
                add_shares.pop(dst)(grad[dst], *([next_grad[dst]] if residual and dst == first else []))
                if src not in rooms or not (is_copied or src == second):
                    rooms[src] = self._room(src, grad[src])
                if is_copied and layer > 1:
                    next_x[src] = buffers.empty(grad[src], dtype=self.wire)
                gathered = x[dst] if is_copied else buffers.cast(grad[dst], self.wire)
                added = grad[src] if residual else None, of_mean.get(src)
                alpha = self.kept[dst].pop().alpha
                held_backward(self.relations[dst], alpha, gathered, *added, rooms[src], next_x.get(src))
                next_grad[src] = rooms[src][: self.owned[src]]
                next_shares[src] = self._start_sending_home(src, rooms[src])
            grad = next_grad
            x = next_x
            add_shares = next_shares
            if self.shard.halos:
                first, second = second, first
        for ntype, add_to in add_shares.items():
            add_to(grad[ntype])
        return grad

    def backward(self, grad: ByNodeType) -> ByNodeType:
        backward = self._exact_backward if self.keeps_tables else self._held_backward
        if not self.model.holistic:
            return backward(grad, {})
        # Backward is linear, so the mean's share is left out until the end.
        return {ntype: rows.div_(self.model.layers + 1) for ntype, rows in backward(grad, grad).items()}


class _HybridStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Pass, ntypes: list[str], *tables: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.run = run
        ctx.ntypes = ntypes
        final = run.forward({ntype: table.detach() for ntype, table in zip(ntypes, tables, strict=True)})
        return tuple(final[ntype] for ntype in ntypes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = ctx.run.backward({ntype: grad.contiguous() for ntype, grad in zip(ctx.ntypes, grads, strict=True)})
        return None, None, *(found[ntype] for ntype in ctx.ntypes)


def stack(shard: Shard, h: ByNodeType, config: TrainerConfig) -> ByNodeType:
    """What `Network` computes layer by layer, for a config that `is_stacked`."""
    width = h["user"].shape[1]
    run = _Pass(shard, config, width, config.train.attention_gradient and torch.is_grad_enabled())
    final = _HybridStack.apply(run, list(h), *map(fused.padded, h.values()))
    return {ntype: fused.trimmed(rows, width) for ntype, rows in zip(h, final, strict=True)}
