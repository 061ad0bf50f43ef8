"""What is installed, what a run would use, and whether the kernels give the right numbers here."""

import os
import platform
import socket
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import numba
import psutil
import torch

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.devices import choose_device, usable_cores
from dgl_dgcnhn.distributed.world import choose_backend
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.kernels.interface import triton_compiler

_PACKAGES = ("dgl-dgcnhn", "torch", "dgl", "numba", "triton", "numpy", "pyarrow")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _network() -> str:
    """Left alone, Gloo listens where the host's name resolves, which other machines may not reach."""
    found = {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    }
    listed = ", ".join(f"{name} ({address})" for name, address in found.items())
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        unknown = ", which this machine lacks" * any(name not in psutil.net_if_addrs() for name in chosen.split(","))
        return f"GLOO_SOCKET_IFNAME names {chosen}{unknown}. The interfaces are {listed}"
    return f"on several machines, set GLOO_SOCKET_IFNAME to the interface that they share, out of {listed}"


def _self_check(config: Config, device: torch.device) -> float:
    """The larger relative error of one layer's output and gradient, against dense float64 algebra."""
    from dgl_dgcnhn.graph.dgl_import import dgl
    from dgl_dgcnhn.model.layer import HybridConv

    generator = torch.Generator().manual_seed(0)
    links = torch.rand(200, 200, generator=generator) < 0.05
    links[0] = True  # a hub
    links |= links.T.clone()
    h, upstream = torch.randn(2, 200, 64, generator=generator).unbind()

    exact = h.double().requires_grad_()
    degree = links.sum(1, keepdim=True).double()
    aggregates = torch.stack([links.double() / degree @ exact, links.double() / (degree * degree.T).sqrt() @ exact])
    expected = exact + ((aggregates * (1 + exact)).mean(2, keepdim=True).softmax(0) * aggregates).sum(0)

    h = h.to(device).requires_grad_()
    layer = HybridConv(kernel=config.runtime.kernel, precision=config.runtime.precision)
    out = layer(dgl.graph(links.nonzero().unbind(1)), h)
    gradients = torch.autograd.grad(out, h, upstream.to(device))[0], torch.autograd.grad(expected, exact, upstream)[0]
    return float(
        torch.stack([(a.cpu() - b).detach().norm() / b.detach().norm() for a, b in ((out, expected), gradients)]).max()
    )


def examine(config: Config) -> Iterator[tuple[str, str]]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield from ((package, _version(package)) for package in _PACKAGES)
    yield "cpu", f"{usable_cores()} usable cores, {psutil.virtual_memory().total / 2**30:.1f} GiB"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"gpu {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB"

    runtime = config.runtime
    device = choose_device(runtime.device)
    on_gpu = device.type == "cuda"
    why = "runtime.device asks for it" if runtime.device != "auto" else f"torch sees {'a' if on_gpu else 'no'} GPU"
    yield "device", f"{device}, because {why}"
    if runtime.kernel == "stock":
        kernel = "torch's CSR product" if on_gpu else "DGL's SpMM"
        yield "kernel", f"stock ({kernel}), because runtime.kernel asks for it"
    else:
        yield "kernel", f"fused ({'Triton' if on_gpu else 'Numba'}), because it is the fastest on this device"
    if on_gpu:
        yield "compiler", f"{triton_compiler()}, with which Triton builds its launchers"
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count() or 1))
    yield "backend", "{} under torchrun, because {}".format(*choose_backend(runtime.backend, device, local_ranks))
    yield "network", _network()

    try:
        error = _self_check(config, device)
    except (ImportError, OSError) as failure:
        raise UserError(f"A library doesn't load: {first_line(failure)}. Reinstall in a fresh environment.") from None
    if not error < (1e-5 if runtime.precision == "float32" else 1e-2):
        raise UserError(f"The self-check failed, with relative error {error:.1e}. Use runtime.kernel=stock")
    if not on_gpu and runtime.kernel != "stock":
        yield "threads", f"{torch.get_num_threads()}, on Numba's {numba.threading_layer()} layer"
    yield "self-check", f"ok: relative error {error:.1e} against dense float64 algebra"
