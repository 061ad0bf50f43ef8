"""The one place that imports DGL.

`import dgl` loads GraphBolt, a sampling library that is built for a few exact torch versions and fails beside any
other. Full-graph training doesn't use it, so an empty module takes its place when there is no build for this torch.
"""

import importlib.util
import os
import sys
import types
import warnings
from pathlib import Path

import torch


def _graphbolt_fits() -> bool:
    spec = importlib.util.find_spec("dgl")
    if spec is None or spec.origin is None:
        return True  # let the import below report that DGL is missing
    version = torch.__version__.partition("+")[0]
    return any((Path(spec.origin).parent / "graphbolt").glob(f"*graphbolt_pytorch_{version}.*"))


os.environ["DGLBACKEND"] = "pytorch"
if "dgl" not in sys.modules and not _graphbolt_fits():
    sys.modules["dgl.graphbolt"] = types.ModuleType("dgl.graphbolt")

# Python 3.12 complains of the backslashes in DGL's docstrings when it compiles them.
with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    import dgl
    import dgl.function as fn
    from dgl.heterograph import DGLBlock

__all__ = ["DGLBlock", "dgl", "fn"]
