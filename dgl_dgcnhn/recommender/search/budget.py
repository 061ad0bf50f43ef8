"""The clock of a `fit`, which goes on counting when one is resumed."""

import math
import time

import torch

from dgl_dgcnhn.recommender.climbing import GoOn
from dgl_dgcnhn.recommender.records.search import Plan

_MINUTES_FOR_A_MILLION_PAIRS = {"cpu": 12.0, "cuda": 1.5}
_LEAST_MINUTES = 3
_MOST_MINUTES = 240


def default_minutes(pairs: int, device: torch.device) -> float:
    return round(min(max(_MINUTES_FOR_A_MILLION_PAIRS[device.type] * pairs / 1e6, _LEAST_MINUTES), _MOST_MINUTES))


class Budget:
    def __init__(self, plan: Plan, started: float) -> None:
        """`started` is by `time.perf_counter`. A plan of a fixed number of trials may have no limit."""
        self._origin = started - plan.spent
        self.seconds = math.inf if plan.minutes is None else 60 * plan.minutes

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._origin

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def share(self, part: float, most_trials: int) -> GoOn:
        """For a small search that may take that part of what is left. Its first trial is always allowed."""
        end = self.spent + part * self.left
        return lambda trials: trials == 0 or (trials < most_trials and self.spent < end)
