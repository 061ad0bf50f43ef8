"""What is installed, what a run would use, and whether the kernels give the right numbers here."""

import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np
import psutil
import torch

from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.trainer.distributed.devices import choose_device, find_driver, usable_cores
from dgl_dgcnhn.trainer.distributed.joining import choose_backend
from dgl_dgcnhn.trainer.doctor import dense
from dgl_dgcnhn.trainer.doctor.check import KERNEL_TOLERANCE, relative_error
from dgl_dgcnhn.trainer.doctor.full import versions
from dgl_dgcnhn.trainer.kernels.choice import triton_compiler
from dgl_dgcnhn.trainer.settings import TrainerConfig


def _network() -> str:
    found = {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    }
    listed = ", ".join(f"{name} ({address})" for name, address in found.items())
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        unknown = "" if set(chosen.split(",")) <= psutil.net_if_addrs().keys() else ", which this machine lacks"
        return f"GLOO_SOCKET_IFNAME names {chosen}{unknown}. The interfaces are {listed}"
    return f"a rank takes the interface that leads to rank 0, unless GLOO_SOCKET_IFNAME names one of {listed}"


def _self_check(config: TrainerConfig, device: torch.device) -> float:
    """The larger relative error of one layer's output and gradient, against dense float64 algebra."""
    from dgl_dgcnhn.common.dgl_import import dgl
    from dgl_dgcnhn.trainer.network.layer import HybridConv

    generator = torch.Generator().manual_seed(0)
    links = torch.rand(200, 200, generator=generator) < 0.05
    links[0] = True  # a hub
    links |= links.T.clone()
    h, upstream = torch.randn(2, 200, 64, generator=generator).unbind()

    exact = h.double().requires_grad_()
    expected = dense.layer(links.double(), exact)

    h = h.to(device).requires_grad_()
    layer = HybridConv(kernel=config.runtime.kernel, precision=config.runtime.precision)
    out = layer(dgl.graph(links.nonzero().unbind(1)), h)
    gradients = torch.autograd.grad(out, h, upstream.to(device))[0], torch.autograd.grad(expected, exact, upstream)[0]
    return float(np.max([relative_error(out, expected), relative_error(*gradients)]))  # which passes a NaN on


def _check_storing() -> None:
    """Every job writes and reads such a file, with this pyarrow."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.arrow"
        write_arrays(path, {"rows": np.eye(3, dtype=np.float32)})
        ArrayFile(path).verify()


def processors(device: torch.device) -> Iterator[tuple[str, str]]:
    """Yields the CPU, and the GPUs if `device` is one."""
    yield "cpu", f"{usable_cores()} usable cores, {psutil.virtual_memory().total / 2**30:.1f} GiB"
    for index in range(torch.cuda.device_count() if device.type == "cuda" else 0):
        gpu = torch.cuda.get_device_properties(index)
        yield f"gpu {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB"


def examine(config: TrainerConfig) -> Iterator[tuple[str, str]]:
    yield from versions().items()
    if driver := find_driver().version:
        yield "driver", driver

    runtime = config.runtime
    device = choose_device(runtime.device)
    yield from processors(device)
    on_gpu = device.type == "cuda"
    why = "runtime.device asks for it" if runtime.device != "auto" else f"{'a' if on_gpu else 'no'} GPU is visible"
    yield "device", f"{device}, because {why}"
    if runtime.kernel == "stock":
        kernel = "torch's CSR product" if on_gpu else "DGL's SpMM"
        yield "kernel", f"stock ({kernel}), because runtime.kernel asks for it"
    else:
        yield "kernel", f"fused ({'Triton' if on_gpu else 'Numba'}), because it is the fastest on this device"
    if on_gpu and runtime.kernel != "stock":
        yield "compiler", f"{triton_compiler()}, with which Triton builds its launchers"
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count() if on_gpu else 1))
    yield "backend", "{} under torchrun, because {}".format(*choose_backend(runtime.backend, device, local_ranks))
    yield "network", _network()

    way_out = "Reinstall in a fresh environment" + (
        "" if runtime.kernel == "stock" else ", or use runtime.kernel=stock"
    )
    try:
        _check_storing()
        error = _self_check(config, device)
    except Exception as failure:  # whatever a library raises, this command is there to name it
        raise UserError(f"The self-check met {type(failure).__name__}: {first_line(failure)}. {way_out}.") from None
    if not error < KERNEL_TOLERANCE[runtime.precision]:
        raise UserError(f"The self-check failed, with relative error {error:.1e}. {way_out}.")
    if not on_gpu and runtime.kernel != "stock":
        yield "threads", f"{torch.get_num_threads()}, on Numba's {numba.threading_layer()} layer"
    yield "self-check", f"ok: relative error {error:.1e} against dense float64 algebra"
