"""All of the paper's layers as one operator, so that nothing passes over a table between two of them.

Each layer is still an `update_all` for each relation. Its kernel also adds to the mean over layers, and writes the copy
that the next layer gathers. Backward mirrors that, and a table is overwritten as soon as nothing needs it.
"""

from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, EdgeType, Shard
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


class _Pass:
    """One forward pass over a shard, and its backward pass. Tables are padded past `width`."""

    def __init__(self, shard: Shard, config: TrainerConfig, width: int, keeps_tables: bool) -> None:
        self.shard = shard
        self.model = config.model
        self.width = width
        self.keeps_tables = keeps_tables
        self.wire = WIRE[config.runtime.precision]
        self.kept = list[dict[str, _Kept]]()
        self.narrow = self.wire != torch.float32

    def _relations(self, end: int) -> list[tuple[EdgeType, bool]]:
        """The relations, and whether each is the last. That one may overwrite the table at its `end`, so it is the
        larger table."""
        etypes = sorted(self.shard.relations, key=lambda etype: self.shard.num_dst_nodes(etype[end]))
        return [(etype, etype is etypes[-1]) for etype in etypes]

    def _room_for_sources(self, ntype: str, h: torch.Tensor) -> torch.Tensor:
        return buffers.empty(h, self.shard.num_src_nodes(ntype), h.shape[1], dtype=self.wire)

    def _fill_halo(self, ntype: str, x: torch.Tensor, owned: int) -> None:
        if self.shard.halos:
            x[owned:, self.width :] = 0
            self.shard.halos[ntype].receive(x[:owned, : self.width], x[owned:, : self.width], self.wire)

    def _shares(self, layer: int) -> Shares | None:
        """A kernel holds both a layer's input and its output, so only every second one has to touch the mean."""
        share = 1 / (self.model.layers + 1)
        last = layer == self.model.layers
        if not self.model.holistic or not (layer % 2 or last):
            return None
        return float(layer > 1), share * (layer % 2), share

    def forward(self, h: ByNodeType) -> ByNodeType:
        model = self.model
        copied = self.narrow or bool(self.shard.halos)
        x = h
        total = {ntype: buffers.empty(rows) for ntype, rows in h.items() if model.holistic}
        if copied:
            x = {ntype: self._room_for_sources(ntype, rows) for ntype, rows in h.items()}
            for ntype, rows in h.items():
                x[ntype][: len(rows)] = rows
        for layer in range(1, model.layers + 1):
            for ntype, rows in h.items():
                self._fill_halo(ntype, x[ntype], len(rows))
            shares = self._shares(layer)
            kept = {}
            next_h = dict(h)
            next_x = {}
            reduce = reduce_into(shares or (0, 0, 0), model.residual, model.left_bias, model.dim)
            for etype, last in self._relations(2):
                ntype = etype[2]
                rows = h[etype[2]]
                # The copy serves backward in half the memory, unless it would keep its halo alive.
                for_backward = (rows if self.shard.halos else x[ntype]) if self.keeps_tables else None
                in_place = layer > 1 and for_backward is not rows and (copied or last)
                if copied and layer < model.layers:
                    next_x[ntype] = self._room_for_sources(ntype, rows)
                to = LayerOutputs(
                    rows=rows if in_place else buffers.empty(rows),
                    alpha=buffers.empty(rows, len(rows)),
                    diff=buffers.empty(rows, dtype=self.wire) if self.keeps_tables else None,
                    wire=next_x[ntype][: len(rows)] if ntype in next_x else None,
                    total=total[ntype] if shares else None,
                )
                next_h[ntype] = update(self.shard, etype, fused_message, reduce, x[etype[0]], rows, to)
                kept[ntype] = _Kept(for_backward, to.diff, to.alpha)
            self.kept.append(kept)
            h = next_h
            x = next_x if copied else next_h
        return total or h

    def _room_for_gradient(self, ntype: str, like: torch.Tensor) -> torch.Tensor:
        return buffers.empty(like, self.shard.num_src_nodes(ntype), like.shape[1])

    def _scale(self) -> float:
        """Backward is linear, so the mean's share is left out until the first layer."""
        return 1 / (self.model.layers + 1) if self.model.holistic and not self.kept else 1

    def _sent_home(self, of_sources: ByNodeType) -> ByNodeType:
        grad = dict(of_sources)
        dim = self.width
        for ntype, halo in self.shard.halos.items():
            grad[ntype], theirs = grad[ntype].tensor_split([self.shard.num_dst_nodes(ntype)])
            halo.send_home(theirs[:, :dim], grad[ntype][:, :dim], self.wire)
        return grad

    def _exact_backward(self, grad: ByNodeType, of_mean: ByNodeType) -> ByNodeType:
        kernels = fused.kernels_for(self.shard.device)
        model = self.model
        relations = self.shard.relations
        out = {ntype: self._room_for_gradient(ntype, rows) for ntype, rows in grad.items()}
        while self.kept:
            kept = self.kept.pop()
            messages = {}
            for (_, _, dst), relation in relations.items():
                h, diff, alpha = kept.pop(dst)
                assert h is not None and diff is not None
                own = out[dst][: len(h)]
                arguments = grad[dst], h, diff, alpha, of_mean.get(dst), model.residual, model.dim, own
                messages[dst] = fused.emit(relation, *arguments)
            for (src, _, dst), relation in relations.items():
                kernels.collect(relation, messages.pop(dst), self._scale(), out[src], len(grad[src]))
            grad = self._sent_home(out)
        return grad

    def _held_backward(self, grad: ByNodeType, of_mean: ByNodeType) -> ByNodeType:
        kernels = fused.kernels_for(self.shard.device)
        shard = self.shard
        x = ByNodeType()
        out = ByNodeType()
        while self.kept:
            # On several ranks, a gradient is complete only once its halo shares are home, and is rounded after that.
            x = x or {ntype: buffers.cast(rows, self.wire) for ntype, rows in grad.items()}
            kept = self.kept.pop()
            next_x = {}
            for (src, name, dst), last in self._relations(0):
                if src not in out or not (self.narrow or last):
                    out[src] = self._room_for_gradient(src, grad[src])
                if self.narrow and self.kept and not shard.halos:
                    next_x[src] = buffers.empty(grad[src], dtype=self.wire)
                own = grad[src] if self.model.residual else None
                arguments = kept[dst].alpha, x[dst], own, of_mean.get(src), self._scale(), out[src], next_x.get(src)
                kernels.held_backward(shard.relations[src, name, dst], *arguments)
            grad = self._sent_home(out)
            x = next_x
        return grad

    def backward(self, grad: ByNodeType) -> ByNodeType:
        backward = self._exact_backward if self.keeps_tables else self._held_backward
        return backward(grad, grad if self.model.holistic else {})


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
