"""What a layer must know of the `HeteroGraphConv` that calls it, which hands it one relation and nothing else."""

import inspect
from dataclasses import dataclass
from typing import Any

from dgl_dgcnhn.common.dgl_import import dgl
from dgl_dgcnhn.trainer.graph.shard import EdgeType

_AGGREGATORS = ("sum", "mean", "max", "min", "stack")


@dataclass(frozen=True)
class HeteroCall:
    """One call of a `HeteroGraphConv`."""

    wrapper: Any
    graph: Any  # with all of its relations
    source_types: frozenset[str]  # those that have features. The others' relations are skipped

    def layers_into(self, ntype: str) -> dict[EdgeType, Any]:
        """Returns the layers whose outputs it combines for that node type, by relation."""
        layers = self.wrapper.mod_dict
        return {
            etype: layers.get(etype, layers.get(etype[1]))
            for etype in self.graph.canonical_etypes
            if etype[2] == ntype and etype[0] in self.source_types
        }

    def aggregator(self) -> str | None:
        """Returns the name of the way in which it combines them, or None for a function of the user's."""

        def identity(function: Any) -> Any:
            return getattr(function, "keywords", {}).get("fn", function)

        named = {identity(dgl.nn.pytorch.hetero.get_aggregate_fn(name)): name for name in _AGGREGATORS}
        return named.get(identity(self.wrapper.agg_fn))


def current_call() -> HeteroCall | None:
    """Returns the innermost call that is under way. DGL passes none of this on, so it is read from the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not dgl.nn.HeteroGraphConv.forward.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    arguments = frame.f_locals
    inputs = arguments["inputs"]
    return HeteroCall(arguments["self"], arguments["g"], frozenset(inputs[0] if isinstance(inputs, tuple) else inputs))
