"""DGCN-HN on DGL. The names here are the public API; the modules below it are not."""

import importlib
from typing import TYPE_CHECKING, Any

from dgl_dgcnhn.api import evaluate, fit, inspect, load, publish, rollback, train
from dgl_dgcnhn.errors import UserError

if TYPE_CHECKING:
    from dgl_dgcnhn.graph.dgl_import import dgl
    from dgl_dgcnhn.model.layer import HybridConv
    from dgl_dgcnhn.serving.recommender import Recommender

__all__ = [
    "HybridConv",
    "Recommender",
    "UserError",
    "dgl",
    "evaluate",
    "fit",
    "inspect",
    "load",
    "publish",
    "rollback",
    "train",
]

_LOADED_ON_USE = {"HybridConv": "model.layer", "Recommender": "serving.recommender", "dgl": "graph.dgl_import"}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
