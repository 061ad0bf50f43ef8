"""All of the paper's layers as one operator, so that nothing passes over a table between two of them.

Each layer is still an `update_all` for each relation. Its kernel also adds to the mean over layers, and writes the copy
that the next layer gathers. Backward mirrors that, and a table is overwritten as soon as nothing needs it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.config import Config
from dgl_dgcnhn.graph.shard import EdgeType, Embeddings, Shard
from dgl_dgcnhn.kernels import fused
from dgl_dgcnhn.kernels.interface import LayerOutputs, OwnTerms, Shares
from dgl_dgcnhn.kernels.norms import WIRE
from dgl_dgcnhn.model.messages import hybrid_message, reduce_into, update


def is_stacked(config: Config) -> bool:
    """Recomputing goes layer by layer, but has nothing to save where the attention is held constant."""
    recomputes = config.runtime.recompute and config.train.attention_gradient
    return config.model.is_hybrid and config.model.layers > 0 and config.runtime.kernel != "stock" and not recomputes


@dataclass(frozen=True)
class _Kept:
    """Of one layer and node type. Only the attention's gradient needs the two tables."""

    alpha: torch.Tensor
    h: torch.Tensor | None
    diff: torch.Tensor | None


class _Pass:
    """One forward pass over a shard, and its backward pass. Tables are padded."""

    def __init__(self, shard: Shard, config: Config, keeps_tables: bool) -> None:
        self.shard, self.model, self.keeps_tables = shard, config.model, keeps_tables
        self.wire, self.kept = WIRE[config.runtime.precision], list[dict[str, _Kept]]()
        self.narrow = self.wire != torch.float32

    def _in_turn(self, end: int) -> list[tuple[EdgeType, bool]]:
        """The relations, and whether each is the last. That one may overwrite the table at its `end`, so it is the
        larger table."""
        etypes = sorted(self.shard.relations, key=lambda etype: self.shard.num_dst_nodes(etype[end]))
        return [(etype, etype is etypes[-1]) for etype in etypes]

    def _room_for_sources(self, ntype: str, h: torch.Tensor) -> torch.Tensor:
        return buffers.empty(h, self.shard.num_src_nodes(ntype), h.shape[1], dtype=self.wire)

    def _fill_halo(self, ntype: str, x: torch.Tensor, owned: int) -> None:
        if self.shard.halos:
            x[owned:, self.model.dim :] = 0
            self.shard.halos[ntype].receive(x[:owned, : self.model.dim], x[owned:, : self.model.dim], self.wire)

    def _shares(self, layer: int) -> Shares | None:
        """A kernel holds both a layer's input and its output, so only every second one has to touch the mean."""
        share, last = 1 / (self.model.layers + 1), layer == self.model.layers
        if not self.model.holistic or not (layer % 2 or last):
            return None
        return float(layer > 1), share * (layer % 2), share

    def forward(self, h: Embeddings) -> Embeddings:
        model, copied, x = self.model, self.narrow or bool(self.shard.halos), h
        total = {ntype: buffers.empty(rows) for ntype, rows in h.items() if model.holistic}
        if copied:
            x = {ntype: self._room_for_sources(ntype, rows) for ntype, rows in h.items()}
            for ntype, rows in h.items():
                x[ntype][: len(rows)] = rows
        for layer in range(1, model.layers + 1):
            for ntype, rows in h.items():
                self._fill_halo(ntype, x[ntype], len(rows))
            shares, kept, next_h, next_x = self._shares(layer), {}, dict(h), {}
            reduce = reduce_into(shares or (0, 0, 0), model.residual, model.left_bias, model.dim)
            for etype, last in self._in_turn(2):
                ntype, rows = etype[2], h[etype[2]]
                # Backward gathers the input. Keeping the copy would keep its halo too.
                gathered = (rows if self.shard.halos else x[ntype]) if self.keeps_tables else None
                in_place = layer > 1 and gathered is not rows and (copied or last)
                if copied and layer < model.layers:
                    next_x[ntype] = self._room_for_sources(ntype, rows)
                to = LayerOutputs(
                    rows=rows if in_place else buffers.empty(rows),
                    alpha=buffers.empty(rows, len(rows)),
                    diff=buffers.empty(rows, dtype=self.wire) if self.keeps_tables else None,
                    wire=next_x[ntype][: len(rows)] if ntype in next_x else None,
                    total=total[ntype] if shares else None,
                )
                next_h[ntype] = update(self.shard, etype, hybrid_message, reduce, x[etype[0]], rows, to)
                kept[ntype] = _Kept(to.alpha, gathered, to.diff)
            self.kept.append(kept)
            h, x = next_h, next_x if copied else next_h
        return total or h

    def _layer_backward(
        self, grad: Embeddings, x: Embeddings, of_mean: Embeddings, first: bool
    ) -> tuple[Embeddings, Embeddings]:
        """From the gradient of a layer's output and its copy for gathering, the same two of the layer's input."""
        shard, model, kept = self.shard, self.model, self.kept.pop()
        kernels, dim, goes_on = fused.kernels_for(shard.device), model.dim, bool(self.kept)
        factors = {
            dst: kernels.backward_factors(relation, kept[dst].alpha, grad[dst], kept[dst].diff, dim)
            for (_, _, dst), relation in shard.relations.items()
        }
        # Backward is linear, so the mean's share is left out until the end.
        scale = 1 / (model.layers + 1) if model.holistic and not goes_on else 1
        next_grad, next_x = dict(grad), {}
        for (src, name, dst), last in self._in_turn(0):
            rows, h = grad[src], kept[dst].h
            in_place = not first and not shard.halos and (self.narrow or last)
            next_grad[src] = rows if in_place else buffers.empty(rows, shard.num_src_nodes(src), rows.shape[1])
            if self.narrow and goes_on and not shard.halos:
                next_x[src] = buffers.empty(rows, dtype=self.wire)
            own = OwnTerms(rows if model.residual else None, of_mean.get(src), kept[src].diff, factors[src])
            gathered = factors[dst], x[dst], h if h is None else buffers.cast(h, self.wire)
            relation = shard.relations[src, name, dst]
            kernels.hybrid_backward(relation, *gathered, own, scale, next_grad[src], next_x.get(src))
        for ntype, halo in shard.halos.items():
            next_grad[ntype], theirs = next_grad[ntype].tensor_split([len(grad[ntype])])
            halo.send_home(theirs[:, :dim], next_grad[ntype][:, :dim], self.wire)
        return next_grad, next_x

    def backward(self, grad: Embeddings) -> Embeddings:
        of_mean, x = grad if self.model.holistic else {}, Embeddings()
        for done in range(self.model.layers):
            x = x or {ntype: buffers.cast(rows, self.wire) for ntype, rows in grad.items()}
            grad, x = self._layer_backward(grad, x, of_mean, first=done == 0)
        return grad


class _HybridStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Pass, ntypes: list[str], *tables: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.run, ctx.ntypes = run, ntypes
        final = run.forward({ntype: table.detach() for ntype, table in zip(ntypes, tables, strict=True)})
        return tuple(final[ntype] for ntype in ntypes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = ctx.run.backward({ntype: grad.contiguous() for ntype, grad in zip(ctx.ntypes, grads, strict=True)})
        return None, None, *(found[ntype] for ntype in ctx.ntypes)


def stack(shard: Shard, h: Embeddings, config: Config) -> Embeddings:
    """What `Network` computes layer by layer, for a config that `is_stacked`."""
    run = _Pass(shard, config, config.train.attention_gradient and torch.is_grad_enabled())
    final = _HybridStack.apply(run, list(h), *map(fused.padded, h.values()))
    return {ntype: fused.trimmed(rows, config.model.dim) for ntype, rows in zip(h, final, strict=True)}
