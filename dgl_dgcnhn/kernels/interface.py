"""What a device's kernels provide, and which ones serve a device."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.relation import Adjacency, Relation


class Kernels(Protocol):
    """Tables are contiguous, with a multiple of `COLUMN_MULTIPLE` columns; `dim` counts those before padding."""

    @property
    def COLUMN_MULTIPLE(self) -> int: ...

    def hybrid_forward(
        self, relation: Relation, x: Tensor, h: Tensor, residual: bool, bias: float, dim: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From the sources' `x` and the destinations' `h`: the output, left - sym, and the weight of left."""

    def hybrid_backward(
        self, relation: Relation, grad: Tensor, h: Tensor, diff: Tensor, alpha: Tensor, residual: bool, dim: int
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the sources and of the destinations."""

    def weighted_sum(self, rows: Adjacency, weights: Tensor, x: Tensor, start: Tensor | None) -> Tensor:
        """`start`, plus for each row the sum of its neighbours' rows of `x` times their edges' weights."""

    def pair_scores(self, user_rows: Tensor, item_rows: Tensor, users: Tensor, items: Tensor) -> Tensor:
        """`out[b, n] = user_rows[users[b]] . item_rows[items[b, n]]`, for int32 indices."""

    def pair_gradients(
        self, user_rows: Tensor, item_rows: Tensor, users: Tensor, items: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of `pair_scores`, for the two tables."""

    def draw_from(self, key: int, step: Tensor, choices: Tensor, count: int) -> Tensor:
        """One of `choices` for each slot."""

    def draw_items(
        self, key: int, step: Tensor, slots: Tensor, users: Tensor, liked: Adjacency, item_position: Tensor,
        negatives: int,
    ) -> Tensor:  # fmt: skip
        """[slots, 1 + negatives] positions: an item that the slot's user likes, then items that it doesn't."""


@cache
def triton_compiler() -> str:
    """The C compiler with which Triton will build its launchers. Slim CUDA images have none."""
    if importlib.util.find_spec("triton") is None:
        raise UserError("Training on a GPU needs Triton. Install it, or use runtime.device=cpu")
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        raise UserError(
            f"Triton needs a C compiler at run time, and there is no {' or '.join(names)}. "
            "Install gcc, name another in CC, or use runtime.device=cpu"
        )
    header = Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h"
    if not header.exists():
        raise UserError(f"Triton compiles against {header}, which is missing. Install python3-dev or its like.")
    return compiler


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        triton_compiler()
        from dgl_dgcnhn.kernels import cuda

        return cuda
    from dgl_dgcnhn.kernels import cpu

    return cpu
