"""The DGCN-HN layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.foreign import as_shard, edge_weights, sampling_scale
from dgl_dgcnhn.trainer.graph.shard import ByNodeType, EdgeType, Shard, Sources
from dgl_dgcnhn.trainer.kernels.fused import padded, trimmed
from dgl_dgcnhn.trainer.kernels.interface import POWERS, WIRE, LayerOutputs
from dgl_dgcnhn.trainer.network.hetero import HeteroCall, current_call
from dgl_dgcnhn.trainer.network.messages import (
    average_reduce,
    copy_message,
    fused_message,
    fused_reduce,
    reduce_into,
    stock_reduce,
    update,
    weighted_sums,
)
from dgl_dgcnhn.trainer.network.mixing import Mixer, RowMeans, row_means
from dgl_dgcnhn.trainer.settings import Kernel, Mixing, Norm, Precision, TrainerConfig


def _means(shard: Shard, etype: EdgeType) -> RowMeans:
    columns = shard.relations[etype].columns
    return columns.row_means if columns else row_means


class Layer(nn.Module):
    """`HybridConv` on a Shard, where each relation is one call of `update_all`."""

    def __init__(self, config: TrainerConfig) -> None:
        super().__init__()
        self._config = config.model
        self._exact = config.train.attention_gradient
        self._mixer = Mixer(config.model, self._exact)
        self._fused = config.runtime.kernel != "stock"
        self._wire = WIRE[config.runtime.precision]

    def _whole_layer_reduce(self) -> Any:
        """The reduce function that does the whole layer in one pass, if this variant has one."""
        config = self._config
        if self._mixer.is_average:
            return average_reduce(config.norms, config.residual, self._wire)
        if config.is_hybrid:
            return fused_reduce(config.residual, config.left_bias, self._wire, self._exact)
        return None

    def _aggregates(
        self, shard: Shard, etype: EdgeType, src: torch.Tensor, dst: torch.Tensor, weights: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        norms = self._config.norms
        if self._fused and weights is None:
            reduces = [average_reduce((norm,), False, self._wire) for norm in norms]
            return [update(shard, etype, fused_message, reduce, src, dst) for reduce in reduces]

        def scaled(x: torch.Tensor, rsqrt: torch.Tensor, power: int) -> torch.Tensor:
            return x * rsqrt[:, None] ** power if power else x

        relation = shard.relations[etype]
        if self._wire != torch.float32:
            src = src.to(self._wire).to(src.dtype)
        # All normalizations ride in one wide message.
        wide = torch.cat([scaled(src, relation.src_rsqrt, POWERS[norm][0]) for norm in norms], 1)
        if len(relation.incoming.indices) and weights is not None:
            sums = weighted_sums(shard, etype, wide, dst, weights.to(wide))
        elif len(relation.incoming.indices):
            sums = update(shard, etype, copy_message, stock_reduce(shard.device), wide, dst)
        else:  # The stock operators fail without edges. The empty sum keeps this rank in the backward collectives.
            sums = wide[:0].sum(0).expand(len(dst), -1)
        pairs = zip(sums.chunk(len(norms), 1), norms, strict=True)
        return [scaled(x, relation.dst_rsqrt, POWERS[norm][1]) for x, norm in pairs]

    def _relation(
        self,
        shard: Shard,
        etype: EdgeType,
        src: torch.Tensor,
        dst: torch.Tensor,
        scale: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the destinations' next rows. `scale` is [destinations, 1], and multiplies what they hear."""
        if src.dim() != 2 or src.shape[1:] != dst.shape[1:]:
            raise ValueError(f"Features must be [nodes, dim] of one dim, not {list(src.shape)} and {list(dst.shape)}.")
        if scale is None and weights is None and self._fused and (reduce := self._whole_layer_reduce()):
            return update(shard, etype, fused_message, reduce, src, dst)
        aggregates = [x if scale is None else x * scale for x in self._aggregates(shard, etype, src, dst, weights)]
        return self._mixer(aggregates, dst, _means(shard, etype))

    def forward(self, shard: Shard, features: tuple[Sources, ByNodeType]) -> ByNodeType:
        """From the rows of the sources and of the destinations, the destinations' next rows."""
        sources, h = features
        out = dict(h)
        for _ in h:
            etype, src = sources.take()
            ntype = etype[2]
            out[ntype] = self._relation(shard, etype, src, h[ntype])
            sources.put(ntype, out[ntype])
        return out

    @torch.no_grad()
    def output_and_weights(self, shard: Shard, h: ByNodeType) -> tuple[ByNodeType, ByNodeType]:
        """From one pass: what `forward` gives, and the [nodes, normalizations] weights with which it mixed."""
        config = self._config
        sources = Sources(shard, h, self._wire)
        out = dict(h)
        weights = dict(h)
        for _ in h:
            etype, src = sources.take()
            ntype = etype[2]
            dst = h[ntype]
            if self._mixer.is_average:
                out[ntype] = self._relation(shard, etype, src, dst)
                weights[ntype] = dst.new_full((len(dst), len(config.norms)), 1 / len(config.norms))
            elif self._fused and config.is_hybrid:
                reduce = reduce_into((0, 0, 0), config.residual, config.left_bias, config.dim)
                width = dst.shape[1]
                dst = padded(dst)
                to = LayerOutputs(buffers.empty(dst), buffers.empty(dst, len(dst)))
                rows = update(shard, etype, fused_message, reduce, buffers.cast(padded(src), self._wire), dst, to)
                out[ntype] = trimmed(rows, width)
                weights[ntype] = torch.stack([to.alpha, 1 - to.alpha], 1)
            else:
                arguments = self._aggregates(shard, etype, src, dst), dst, _means(shard, etype)
                out[ntype] = self._mixer(*arguments)
                weights[ntype] = self._mixer.weights(*arguments)
        return out, weights


class HybridConv(Layer):
    """One layer of DGCN-HN. With N(u) a node's neighbours and d its degree in the whole graph:

        left_u = sum over v in N(u) of h_v / d_u
        sym_u  = sum over v in N(u) of h_v / sqrt(d_u d_v)
        a      = softmax(mean(left_u * (1 + h_u)) + left_bias, mean(sym_u * (1 + h_u)))
        h_u'   = h_u + a[0] left_u + a[1] sym_u

    It takes a DGL graph or block in which each node type receives one relation, and features of shape [nodes, dim]:
    a dict by node type, a tensor if there is one type, or a (source, destination) pair. A block needs the whole
    graph's degrees in `ndata["degree"]`. Where a block or a subgraph has only some of a node's edges, its sums are
    divided by the share that it has. The result has a row for each destination node.

    `edge_weight` multiplies each edge's message and leaves the degrees as they are, as in `dgl.nn.GraphConv`. What is
    called left normalization here is that layer's `norm="right"`. Under autocast, this layer computes in float32.

    Under `dgl.nn.HeteroGraphConv`, a node type that receives several relations gets the residual once.

    The arguments mean what the settings of those names do. Only learned mixing has parameters, and only it needs `dim`.
    """

    def __init__(
        self,
        dim: int | None = None,
        *,
        norms: Sequence[Norm] = ("left", "symmetric"),
        mixing: Mixing = "attention",
        residual: bool = True,
        left_bias: float = 0.0,
        kernel: Kernel = "auto",
        precision: Precision = "float32",
        attention_gradient: bool = True,
    ) -> None:
        if mixing == "learned" and dim is None:
            raise ValueError("Learned mixing has weights of the embedding's width. Pass dim.")
        model = {"dim": dim or 1, "norms": norms, "mixing": mixing, "residual": residual, "left_bias": left_bias}
        config = TrainerConfig.of(
            {f"model.{key}": value for key, value in model.items()}
            | {"runtime.kernel": kernel, "runtime.precision": precision, "train.attention_gradient": attention_gradient}
        )
        super().__init__(config)

    @property
    def residual(self) -> bool:
        return self._config.residual

    def _repeats_the_residual(self, call: HeteroCall, etype: EdgeType) -> bool:
        """Returns whether the wrapper will add this relation's output to one that has the residual already."""
        with_residual = [
            relation
            for relation, module in call.layers_into(etype[2]).items()
            if module is not None and any(isinstance(x, HybridConv) and x.residual for x in module.modules())
        ]
        if not self.residual or etype not in with_residual[1:]:
            return False
        if (aggregator := call.aggregator()) is None:
            raise ValueError(
                f"{etype[2]!r} receives several relations, and your aggregator would get the residual with each. "
                "Make the layers with residual=False, and add the input to the result yourself."
            )
        return aggregator == "sum"

    def forward(self, graph: Any, features: Any, edge_weight: Any = None) -> Any:
        src, dst = features if isinstance(features, tuple) else (features, None)
        typed = isinstance(src, dict)
        if not typed:
            if len(graph.etypes) > 1:
                raise ValueError("The graph has several relations. Pass a dict of features by node type.")
            src_type, _, dst_type = graph.canonical_etypes[0]
            src = {src_type: src}
            dst = None if dst is None else {dst_type: dst}
        device = next(iter(src.values())).device
        shard = as_shard(graph, device, self)
        dst = dst or {ntype: src[ntype][: shard.num_dst_nodes(ntype)] for ntype in shard.dsttypes}
        call = None if isinstance(graph, Shard) else current_call()
        if torch.is_autocast_enabled(device.type):  # values double with each layer, and a hub's sums are long
            src, dst = ({ntype: rows.float() for ntype, rows in side.items()} for side in (src, dst))
        out = {}
        for etype in shard.relations:
            own = dst[etype[2]]
            scale = sampling_scale(graph, etype, call.graph if call else graph)
            scale = None if scale is None else scale.to(own)
            with torch.autocast(device.type, enabled=False):
                weights = edge_weights(graph, etype, edge_weight)
                rows = self._relation(shard, etype, src[etype[0]], own, scale, weights)
            out[etype[2]] = rows - own if call and self._repeats_the_residual(call, etype) else rows
        return out if typed else next(iter(out.values()))
