"""Held-out data that one process has whole, on which to choose between rankers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.ranking.blend import ItemFacts, recent_counts
from dgl_dgcnhn.ranking.evaluation import Evaluator
from dgl_dgcnhn.ranking.neighbours import by_source, weights_toward
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.pairs import AGES, Pairs

Value = TypeVar("Value")


def sample_of_users(truth: csr_array, ids: np.ndarray, eligible: np.ndarray, most: int, world: World) -> csr_array:
    """A collective: the rows of at most that many eligible users, chosen by their global `ids` alone."""
    draws = mix(np.uint64(stream_key(0, Stream.JUDGED_USERS)), ids.astype(np.uint64))
    eligible = eligible & (np.diff(truth.indptr) > 0)
    lowest = np.sort(world.concatenate(np.sort(draws[eligible])[:most].view(np.int64)).view(np.uint64))[:most]
    truth = truth.multiply((eligible & (draws <= lowest.max(initial=0)))[:, None]).tocsr()
    truth.eliminate_zeros()
    return truth


@dataclass(frozen=True)
class Holdout:
    """Matrices of users x items."""

    train: Pairs
    history: Pairs  # train, and whatever else is known of the users
    truth: csr_array
    repeats: bool = False  # whether a list may hold its user's history
    features: csr_array | None = None
    dislikes: csr_array | None = None

    @staticmethod
    def of(dataset: Dataset, truth: csr_array) -> "Holdout":
        train = dataset.aged()
        features = dataset.features.rows if dataset.features else None
        dislikes = dataset.dislikes.known_before(1) if dataset.dislikes else None
        return Holdout(train, train, truth, dataset.repeats, features, dislikes)

    @property
    def has_times(self) -> bool:
        return AGES in self.train.marks

    @cached_property
    def degree(self) -> np.ndarray:
        return np.bincount(self.train.matrix.indices, minlength=self.train.matrix.shape[1])

    def sampled(self, most: int, cold: bool = False) -> "Holdout":
        """With the truth of at most that many users, always the same ones. Cold users tell no two models apart."""
        ids, eligible = np.arange(self.truth.shape[0]), cold | (self.train.sizes > 0)
        return replace(self, truth=sample_of_users(self.truth, ids, eligible, most, World(torch.device("cpu"))))

    def evaluator(self, ks: Iterable[int], device: torch.device) -> Evaluator:
        return Evaluator(self.history, self.truth, self.train.sizes, ks, World(device), self.repeats, self.dislikes)

    def unscaled_weights(self, blend: BlendConfig) -> csr_array:
        return weights_toward(self.train.matrix, blend, np.arange(len(self.degree)))

    def facts(self, blend: BlendConfig, unscaled: csr_array | None = None) -> ItemFacts:
        weights = None
        if blend.neighbours:
            weights = by_source(self.unscaled_weights(blend) if unscaled is None else unscaled, self.degree, blend)
        return ItemFacts(self.degree, recent_counts(self.train, blend.half_life), weights, self.features)


class Judge:
    """Gives a ranker one number for each validation user: the mean of the metrics `names`, which share their k."""

    def __init__(self, holdout: Holdout, names: Sequence[str], device: torch.device) -> None:
        self.holdout, self.names, self.k = holdout, names, int(names[0].partition("@")[2])
        self.evaluator = holdout.evaluator([self.k], device)

    def __call__(
        self, ranker: Ranker, vectors: torch.Tensor | None = None, items: np.ndarray | None = None
    ) -> np.ndarray:
        return self.evaluator.rank(ranker, vectors, items).values(self.names).mean(1)


def clearly_better(ours: np.ndarray, theirs: np.ndarray, standard_errors: float = 1) -> bool:
    """By the paired differences of the same users' results."""
    gain = ours - theirs
    return bool(gain.mean() > standard_errors * gain.std() / len(gain) ** 0.5)


def clear_best(results: Mapping[Value, np.ndarray]) -> Value:
    """The first value, unless the best is clearly better."""
    first, best = next(iter(results)), max(results, key=lambda value: results[value].mean())
    return best if clearly_better(results[best], results[first]) else first
