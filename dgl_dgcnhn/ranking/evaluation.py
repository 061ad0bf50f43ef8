"""Full ranking of held-out items, with each rank ranking its own users."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.ranking import metrics
from dgl_dgcnhn.ranking.scorers import Users
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.pairs import Pairs


@dataclass(frozen=True)
class Outcome:
    """With a row for each of the evaluator's users."""

    lists: torch.Tensor
    per_user: dict[str, torch.Tensor]  # recall and NDCG at each k

    def values(self, names: Iterable[str]) -> np.ndarray:
        """[users, names]"""
        return torch.stack([self.per_user[name] for name in names], 1).cpu().numpy()


class Evaluator:
    """Scores one split. Making one and every method are collectives."""

    def __init__(
        self,
        history: Pairs,
        truth: csr_array,
        degree: np.ndarray,
        ks: Iterable[int],
        world: World,
        repeats: bool,
        barred: csr_array | None = None,
    ) -> None:
        """Of this rank's users. `truth` may have more columns than `history`, for items that no list can hold."""
        self._world, self._ks = world, sorted(set(ks))
        self.users = np.flatnonzero(np.diff(truth.indptr))  # the rows that have something to find
        self.history, self.truth, self.degree = history[self.users], truth[self.users], degree[self.users]
        self.repeats = repeats
        self._barred = None if barred is None else barred[self.users]
        self.has_users = any(world.gather(len(self.users)))  # on any rank

    def with_vectors(self, vectors: torch.Tensor | None) -> Users:
        """`vectors` has a row for each of `users`."""
        vectors = torch.empty(len(self.users), 0, device=self._world.device) if vectors is None else vectors
        return Users.of(vectors, self.history, self.repeats, self._barred)

    def rank(self, ranker: Ranker, vectors: torch.Tensor | None = None, items: np.ndarray | None = None) -> Outcome:
        """The lists are those that `recommend` would give."""
        return self.outcome(ranker.lists(self.with_vectors(vectors), self.degree == 0, self._ks[-1], items).items)

    def outcome(self, lists: torch.Tensor, truth: csr_array | None = None) -> Outcome:
        truth = self.truth if truth is None else truth
        hit, relevant = metrics.hits(lists, truth), torch.from_numpy(np.diff(truth.indptr)).to(lists.device)
        return Outcome(lists, {f"{n}@{k}": x for k in self._ks for n, x in metrics.accuracy(hit, relevant, k).items()})

    def score(self, outcome: Outcome, among: np.ndarray | None = None) -> dict[str, float]:
        """The metrics over all ranks' users, or over those that the mask `among` picks. Empty if there are none."""
        lists = outcome.lists
        chosen = torch.from_numpy(np.ones(len(lists), bool) if among is None else among).to(lists.device)
        sums = torch.stack([chosen.sum().double(), *(values[chosen].sum() for values in outcome.per_user.values())])
        users, *totals = self._world.sum(sums).tolist()
        if not users:
            return {}
        result = {name: total / users for name, total in zip(outcome.per_user, totals, strict=True)}
        for k in self._ks:
            counts = self._world.sum(metrics.exposure(lists[chosen, :k], self.history.matrix.shape[1]))
            result |= {f"{name}@{k}": value for name, value in metrics.diversity(counts).items()}
        return result

    def by_kind(self, outcome: Outcome) -> dict[str, dict[str, int | float]]:
        """How well the same lists find the items that are new to their user, and those that it has again."""
        had = self.history.matrix.copy()
        had.resize(self.truth.shape)
        kinds: dict[str, dict[str, int | float]] = {}
        for kind, truth in (("new", self.truth > had), ("repeated", self.truth.multiply(had).tocsr())):
            among = np.diff(truth.indptr) > 0
            scores = self.score(self.outcome(outcome.lists, truth), among)
            users, pairs = np.sum(self._world.gather((among.sum(), truth.nnz)), 0).tolist()
            kinds[kind] = {"users": users, "pairs": pairs} | {n: x for n, x in scores.items() if n in outcome.per_user}
        return kinds
