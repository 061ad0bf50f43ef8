"""The checks' names, and what the supervisor tells a worker. It imports no torch, so nothing here can hang."""

from dataclasses import dataclass
from typing import Any

DEVICES = "devices"
ON_EACH_DEVICE = (
    "layers",
    "layers, attention held",
    "layers, bfloat16",
    "layers, held and bfloat16",
    "layers, in halves",
    "weighted sum",
    "stock operators",
    "batch scores",
    "sampler",
    "top k",
    "training steps",
    "captured step",
    "job on one rank",
    "checkpoint",
    "lists",
)
SPEED = "step against stock"
OF_LAUNCHES = ("row order", "registers", "tile")
ON_ANY_RANKS = ("link", "parts, ddp", "parts, sharded", "column ranks")
ON_A_GRID = ("parts x columns, ddp", "parts x columns, sharded")


@dataclass(frozen=True)
class Task:
    checks: list[str]
    on: str
    runtime: dict[str, Any]  # the runtime.* settings that the user stated
    scratch: str
    results: str  # the file to which each check adds a line of JSON
    seconds_allowed: float  # for each check
