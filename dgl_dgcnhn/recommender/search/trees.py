"""Learns the ranker's trees from held-out events: a softmax over a user's candidates is to favour those that came."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from dgl_dgcnhn.recommender.model.ranker import head_start

if TYPE_CHECKING:
    from lightgbm import Booster

_ROUNDS = 150
_LEAVES = 6, 15
_PARAMETERS = {
    "learning_rate": 0.1,
    "max_depth": 6,
    "min_data_in_leaf": 100,
    "lambda_l2": 50,
    "feature_fraction": 0.25,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_SURE_PLACES = 12  # of the candidates that did not come, a later one is kept with a chance of this over its place


@dataclass(frozen=True)
class Judged:
    """Some users' candidates, of which each user has at least one among its held-out items."""

    table: np.ndarray  # [users, candidates, inputs]
    real: np.ndarray  # [users, candidates]: whether it is no padding
    hit: np.ndarray
    relevant: np.ndarray  # how many held-out items each user has
    hopeless: int  # further users, who have none among their candidates


class Examples(NamedTuple):
    """A sample of the candidates, user by user."""

    rows: np.ndarray  # [examples, inputs]
    hit: np.ndarray
    start: np.ndarray  # the score that the trees add to, which also makes up for those that were left out
    sizes: np.ndarray  # by user

    @staticmethod
    def of(judged: Judged, names: list[str]) -> "Examples":
        chance = np.where(judged.hit, 1, (_SURE_PLACES / np.arange(1, judged.hit.shape[1] + 1)).clip(max=1))
        kept = judged.real & (np.random.default_rng(len(chance)).random(chance.shape) < chance)
        start = head_start(judged.table, names) - np.log(chance)
        return Examples(judged.table[kept], judged.hit[kept].astype(np.float32), start[kept], kept.sum(1))

    @staticmethod
    def joined(parts: Sequence["Examples"]) -> "Examples":
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def learn_trees(examples: Examples, names: list[str]) -> "Booster":
    import lightgbm

    sizes = examples.sizes
    starts = sizes.cumsum() - sizes
    hits = np.add.reduceat(examples.hit, starts).repeat(sizes)

    def derivatives(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        powers = np.exp(scores)
        shares = powers / np.add.reduceat(powers, starts).repeat(sizes)
        return hits * shares - examples.hit, hits * shares * (1 - shares)

    leaves = int(np.clip(round(len(sizes) ** 0.5 / 8), *_LEAVES))  # few users bear only small trees
    parameters = _PARAMETERS | {"num_leaves": leaves, "objective": derivatives, "num_threads": torch.get_num_threads()}
    data = lightgbm.Dataset(examples.rows, examples.hit, init_score=examples.start, feature_name=names)
    return lightgbm.train(parameters, data, _ROUNDS)


def as_text(trees: "Booster") -> str:
    """Returns LightGBM's text up to the end of the trees. The rest tells of this machine, and is not read."""
    text, end, _ = trees.model_to_string().partition("end of trees")
    return "".join(f"{line.rstrip()}\n" for line in (text + end).splitlines())
