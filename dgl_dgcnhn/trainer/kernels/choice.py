"""Which kernels serve a device."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.kernels import stock
from dgl_dgcnhn.trainer.kernels.interface import BatchKernels, Kernels
from dgl_dgcnhn.trainer.settings import Kernel, RuntimeConfig


@cache
def triton_compiler() -> str:
    """The C compiler with which Triton will build its launchers. Slim CUDA images have none."""
    if importlib.util.find_spec("triton") is None:
        raise UserError("The fused kernels need Triton on a GPU. Install it, or use runtime.kernel=stock")
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        raise UserError(
            f"Triton needs a C compiler at run time, and there is no {' or '.join(names)}. "
            "Install gcc, name another in CC, or use runtime.kernel=stock"
        )
    header = Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h"
    if not header.exists():
        raise UserError(
            f"Triton compiles against {header}, which is missing. "
            "Install python3-dev or its like, or use runtime.kernel=stock"
        )
    return compiler


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        triton_compiler()
        from dgl_dgcnhn.trainer.kernels import cuda

        return cuda
    from dgl_dgcnhn.trainer.kernels import cpu

    return cpu


def launch_as(runtime: RuntimeConfig, device: torch.device) -> None:
    """From now on, this process launches a GPU's kernels by those settings."""
    if device.type == "cuda" and runtime.kernel != "stock":
        triton_compiler()
        from dgl_dgcnhn.trainer.kernels.cuda import tiles

        tiles.runtime = runtime


def batch_kernels(device: torch.device, kernel: Kernel) -> BatchKernels:
    """Returns torch's for `stock` on a GPU, which is the way out when Triton fails, and otherwise the device's own."""
    return stock if kernel == "stock" and device.type == "cuda" else kernels_for(device)
