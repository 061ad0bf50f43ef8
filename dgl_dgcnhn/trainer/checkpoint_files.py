"""A checkpoint's files."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NotRequired, TypeVar

from typing_extensions import TypedDict

STATE_FILE = "state.json"

Rows = TypeVar("Rows")


class Epoch(TypedDict):
    epoch: int
    loss: float
    seconds: float
    step: int
    lr: float
    validation: NotRequired[dict[str, float]]


@dataclass
class Progress:
    """All that a run needs to resume, beside its weights and Adam's moments. Draws are a function of `step`."""

    step: int = 0
    epoch_loss: float = 0.0  # summed over the steps of the unfinished epoch
    epoch_seconds: float = 0.0
    history: list[Epoch] = field(default_factory=list)
    best_epoch: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0


@dataclass(frozen=True)
class State:
    ranks: int
    progress: Progress


@dataclass(frozen=True)
class Parameter(Generic[Rows]):
    """Of one table or dense weight."""

    weight: Rows
    exp_avg: Rows  # Adam's two moments
    exp_avg_sq: Rows
    best: Rows | None  # at the best validation so far


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


def set_aside_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"damaged-{checkpoint.name}")


def newest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)
