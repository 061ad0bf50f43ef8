"""Full ranking of held-out items, with each rank ranking its own users."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.ranking import metrics
from dgl_dgcnhn.ranking.owned import held_out, seen_before
from dgl_dgcnhn.ranking.scorers import Users
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.parts import Part


@dataclass(frozen=True)
class Outcome:
    """With a row for each of the evaluator's users."""

    lists: torch.Tensor
    per_user: dict[str, torch.Tensor]  # recall and NDCG at each k


class Evaluator:
    """Scores one split. Making one and every method are collectives."""

    def __init__(self, part: Part, split: str, ks: Iterable[int], world: World) -> None:
        self._part, self._split, self._world, self._ks = part, split, world, sorted(set(ks))
        truth = held_out(part, split)
        self.users = np.flatnonzero(np.diff(truth.indptr))  # the owned rows that have something to find
        self._truth: csr_array = truth[self.users]
        self.degree = part.nodes["user"].degree[self.users]
        self.has_users = any(world.gather(len(self.users)))  # on any rank

    def rank(self, ranker: Ranker, owned_vectors: torch.Tensor) -> Outcome:
        """The lists are those that `recommend` would give."""
        users = Users(owned_vectors, seen_before(self._part, self._split))[self.users]
        lists = ranker.lists(users, self.degree == 0, self._ks[-1]).items
        hit, relevant = metrics.hits(lists, self._truth), torch.from_numpy(np.diff(self._truth.indptr)).to(lists.device)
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
            counts = self._world.sum(metrics.exposure(lists[chosen, :k], self._truth.shape[1]))
            result |= {f"{name}@{k}": value for name, value in metrics.diversity(counts).items()}
        return result
