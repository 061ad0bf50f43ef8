"""DGCN-HN on DGL. The names here are the public API; the modules below it are not."""

import importlib
from typing import TYPE_CHECKING, Any

from dgl_dgcnhn.api import evaluate, fit, forget, inspect, load, publish, rollback, train, update
from dgl_dgcnhn.errors import UserError

if TYPE_CHECKING:
    from dgl_dgcnhn.graph.dgl_import import dgl
    from dgl_dgcnhn.network.layer import HybridConv
    from dgl_dgcnhn.network.paper import hybrid_message, hybrid_reduce
    from dgl_dgcnhn.recommend.recommender import Recommender

__all__ = [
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
    "publish",
    "rollback",
    "train",
    "update",
]

_LOADED_ON_USE = {
    "hybrid_message": "network.paper",
    "hybrid_reduce": "network.paper",
    "HybridConv": "network.layer",
    "Recommender": "recommend.recommender",
    "dgl": "graph.dgl_import",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
