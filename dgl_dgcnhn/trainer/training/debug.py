"""Debug mode: a few deterministic steps in one process, with every layer watched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.loop import Loop

_TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}


def _cross_check(model: LocalModel) -> None:
    base = model.mode.tables()
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(rows.shape, generator=generator).to(rows.device) for rows in base.values()]

    def output_and_gradient(settings: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
        network = type(model.network)(model.config.changed(settings)).to(model.world.device)
        network.load_state_dict(model.network.state_dict())
        final = network(model.shard, base)
        outputs = [final[ntype] for ntype in base]
        return torch.cat(outputs).detach(), torch.cat(torch.autograd.grad(outputs, list(base.values()), upstream))

    fused = output_and_gradient({"runtime.kernel": "fused"})
    stock = output_and_gradient({"runtime.kernel": "stock", "runtime.precision": "float32"})
    errors = [
        float((a.double() - b).norm() / b.double().norm().clamp(min=1e-30)) for a, b in zip(fused, stock, strict=True)
    ]
    print("fused against stock, relative error: output {:.1e}, gradient {:.1e}".format(*errors))
    tolerance = _TOLERANCE[model.config.runtime.precision]
    if not all(error <= tolerance for error in errors):
        raise UserError(f"The fused and stock kernels differ by more than {tolerance}. Use runtime.kernel=stock")


def _similarity(rows: torch.Tensor) -> float:
    """The mean cosine over all pairs of rows. It nears 1 as the layers smooth the nodes into one direction."""
    return float(F.normalize(rows.double()).mean(0).square().sum())


@torch.no_grad()
def _describe_layers(model: LocalModel) -> None:
    norms = model.config.model.norms
    base = model.layer_zero()
    print(f"{'layer':>5} {'norm':>10} {'over-smoothing':>15}" + "".join(f" {'attention ' + n:>20}" for n in norms))

    def show(layer: int, h: ByNodeType, weights: list[float]) -> None:
        norm = torch.cat(list(h.values())).double().norm(dim=1).mean()
        similarity = sum(map(_similarity, h.values())) / 2
        print(f"{layer:>5} {norm:>10.4g} {similarity:>15.4f}" + "".join(f" {weight:>20.4f}" for weight in weights))

    show(0, base, [])
    for layer, (h, weights) in enumerate(model.network.trace(model.shard, base), 1):
        show(layer, h, torch.cat(list(weights.values())).mean(0).tolist())


def _watch(loop: Loop) -> None:
    progress = loop.progress
    tables = loop.model.mode.tables
    layers = loop.model.network.layers
    loop.model.network.stacked = False  # so that each layer has an output and a gradient to watch

    def check(what: str, values: torch.Tensor) -> None:
        if not values.isfinite().all():
            raise UserError(
                f"The first non-finite value is in {what}, after {progress.step} steps. "
                "Lower train.lr or model.layers, or raise train.l2."
            )

    def on_output(layer: int, _module: object, _inputs: object, h: ByNodeType) -> None:
        for ntype, rows in h.items():
            check(f"the {ntype} output of layer {layer}", rows)
            if rows.requires_grad and not rows.is_leaf:
                rows.register_hook(partial(check, f"the {ntype} gradient of layer {layer}"))

    for layer, module in enumerate([tables, *layers]):
        module.register_forward_hook(partial(on_output, layer))
    for ntype, table in tables.weight.items():
        table.register_hook(partial(check, f"the {ntype} gradient of layer 0"))

    def after_update() -> None:
        for ntype, table in tables.weight.items():
            check(f"the updated {ntype} rows of layer 0", table)

    loop.trainer.watch(partial(check, f"the loss, which scores the rows after layer {len(layers)}"), after_update)


@contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def debug_fit(loop: Loop, steps: int) -> None:
    with _deterministic():
        _watch(loop)
        with torch.no_grad():  # if values overflow from the start, name the layer rather than blame a kernel
            loop.model.network(loop.model.shard, loop.model.layer_zero())
        if loop.config.runtime.kernel != "stock":  # which may be chosen because the fused kernels can't run
            _cross_check(loop.model)
        loop.fit(steps)
        print(f"after {loop.progress.step} steps: loss {loop.progress.history[-1]['loss']:.6f}")
        _describe_layers(loop.model)
