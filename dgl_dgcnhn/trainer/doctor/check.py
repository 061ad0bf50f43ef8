"""What a check is given, and how it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.settings import TrainerConfig

KERNEL_TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2}  # against float64, by runtime.precision


class Mismatch(Exception):
    """A check ran to its end, and its result is wrong."""


class NotApplicable(Exception):
    """This machine or its settings don't allow a check. The message says why."""


@dataclass(frozen=True)
class Bench:
    world: World
    runtime: Settings  # the runtime.* settings that the user stated
    scratch: Path  # shared by all checks

    @property
    def device(self) -> torch.device:
        return self.world.device

    def config(self, settings: Settings | None = None) -> TrainerConfig:
        return TrainerConfig.of(self.runtime | (settings or {}))

    def require_fused_kernels(self) -> None:
        if self.config().runtime.kernel == "stock":
            raise NotApplicable("runtime.kernel is stock")


@dataclass(frozen=True)
class Finding:
    text: str
    details: dict[str, Any] = field(default_factory=dict)


Check = Callable[[Bench], Finding]


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def within(tolerance: float, errors: dict[str, float], reference: str) -> Finding:
    """Returns the finding for relative errors by what was compared, unless one is too large or no number."""
    for name, error in errors.items():
        if not error <= tolerance:
            raise Mismatch(f"{name}: relative error {error:.1e} against {reference}, where {tolerance:.0e} is allowed")
    return Finding(f"relative error {max(errors.values()):.1e} against {reference}", errors)
