"""DGCN-HN on DGL. The names here are the public API; the modules below it are not."""

from typing import TYPE_CHECKING, Any

from dgl_dgcnhn.errors import UserError

if TYPE_CHECKING:
    from dgl_dgcnhn.api import evaluate, fit, forget, inspect, load, partition, publish, rollback, train, update
    from dgl_dgcnhn.common.dgl_import import dgl
    from dgl_dgcnhn.recommender.lists.recommender import Recommender
    from dgl_dgcnhn.trainer.graph_part import GraphPart, load_part
    from dgl_dgcnhn.trainer.network.layer import HybridConv
    from dgl_dgcnhn.trainer.network.paper import hybrid_message, hybrid_reduce

__all__ = [
    "GraphPart",
    "HybridConv",
    "Recommender",
    "UserError",
    "dgl",
    "evaluate",
    "fit",
    "forget",
    "hybrid_message",
    "hybrid_reduce",
    "inspect",
    "load",
    "load_part",
    "partition",
    "publish",
    "rollback",
    "train",
    "update",
]


def __getattr__(name: str) -> Any:
    """Each name is loaded on first use, so that the trainer loads no recommender, and a service no DGL."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "dgl":
        import dgl_dgcnhn.common.dgl_import as dgl_import

        return dgl_import.dgl
    if name == "HybridConv":
        from dgl_dgcnhn.trainer.network import layer

        return layer.HybridConv
    if name.startswith("hybrid_"):
        from dgl_dgcnhn.trainer.network import paper

        return getattr(paper, name)
    if name in ("GraphPart", "load_part"):
        from dgl_dgcnhn.trainer import graph_part

        return getattr(graph_part, name)
    if name == "Recommender":
        from dgl_dgcnhn.recommender.lists import recommender

        return recommender.Recommender
    import dgl_dgcnhn.api as api

    return getattr(api, name)
