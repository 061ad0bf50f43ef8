"""Tells which of two models does better on validation data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.trainer.validation.holdout import Holdout

Value = TypeVar("Value")


@dataclass(frozen=True)
class Validator:
    holdout: Holdout
    names: Sequence[str]  # of the metrics that it averages
    k: int
    items: np.ndarray | None = None  # that lists may hold; by default all

    @staticmethod
    def of(holdout: Holdout, names: Sequence[str], most_users: int, items: np.ndarray | None = None) -> "Validator":
        """Returns one on a sample of the users that were trained on. The metrics share their k."""
        k = int(names[0].partition("@")[2])
        return Validator(replace(holdout.trained().sampled(most_users), ks=(k,)), names, k, items)

    def __call__(self, model: Model, vectors: torch.Tensor | None = None) -> np.ndarray:
        """Returns one number for each user."""
        return self.holdout.rank(model, vectors, self.items).values(self.names).mean(1)


def clearly_better(ours: np.ndarray, theirs: np.ndarray, standard_errors: float = 1) -> bool:
    """Returns whether the same users' results are higher by more than that many standard errors of the difference."""
    gain = ours - theirs
    return bool(gain.mean() > standard_errors * gain.std() / len(gain) ** 0.5)


def clear_best(results: Mapping[Value, np.ndarray]) -> Value:
    """Returns the first value, unless the best is clearly better."""
    first = next(iter(results))
    best = max(results, key=lambda value: results[value].mean())
    return best if clearly_better(results[best], results[first]) else first
