"""Held-out data that one process has whole, on which to choose between rankers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.ranking.blend import ItemFacts, recent_counts
from dgl_dgcnhn.ranking.evaluation import Evaluator
from dgl_dgcnhn.ranking.neighbours import by_source, weights_toward
from dgl_dgcnhn.ranking.topk import Ranker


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

    train: csr_array
    ages: np.ndarray | None  # of train's entries
    seen: csr_array  # train, and whatever else lists leave out
    truth: csr_array

    @cached_property
    def degree(self) -> np.ndarray:
        return np.bincount(self.train.indices, minlength=self.train.shape[1])

    def sampled(self, most: int, cold: bool = False) -> "Holdout":
        """With the truth of at most that many users, always the same ones. Cold users tell no two models apart."""
        ids, eligible = np.arange(self.truth.shape[0]), cold | (np.diff(self.train.indptr) > 0)
        return replace(self, truth=sample_of_users(self.truth, ids, eligible, most, World(torch.device("cpu"))))

    def evaluator(self, ks: Iterable[int], device: torch.device) -> Evaluator:
        return Evaluator(self.seen, self.truth, np.diff(self.train.indptr), ks, World(device))

    def unscaled_weights(self, blend: BlendConfig) -> csr_array:
        return weights_toward(self.train, blend, np.arange(len(self.degree)))

    def facts(self, blend: BlendConfig, unscaled: csr_array | None = None) -> ItemFacts:
        recent = weights = None
        if self.ages is not None:
            recent = recent_counts(self.train.indices, self.ages, blend.half_life, len(self.degree))
        if blend.neighbours:
            weights = by_source(self.unscaled_weights(blend) if unscaled is None else unscaled, self.degree, blend)
        return ItemFacts(self.degree, recent, weights)


class Judge:
    """Gives a ranker one number for each validation user: the mean of the metrics `names`, which share their k."""

    def __init__(self, holdout: Holdout, names: Sequence[str], device: torch.device) -> None:
        self.holdout, self.names, self.k = holdout, names, int(names[0].partition("@")[2])
        self.evaluator = holdout.evaluator([self.k], device)

    def __call__(self, ranker: Ranker, vectors: torch.Tensor | None = None) -> np.ndarray:
        return self.evaluator.rank(ranker, vectors).values(self.names).mean(1)


def clearly_better(ours: np.ndarray, theirs: np.ndarray, standard_errors: float = 1) -> bool:
    """By the paired differences of the same users' results."""
    gain = ours - theirs
    return bool(gain.mean() > standard_errors * gain.std() / len(gain) ** 0.5)
