"""Full ranking over all ranks. Each ranks its own users against item blocks that the owners send in turn."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.graph.parts import Part
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.ranking import metrics
from dgl_dgcnhn.ranking.topk import ITEM_BLOCK, TopK, popular_candidates


def _matrix(part: Part, indptr: np.ndarray, items: np.ndarray) -> csr_array:
    shape = part.nodes["user"].owned, part.nodes["item"].total
    return csr_array((np.ones(len(items), bool), items, indptr.astype(np.int32)), shape=shape)


def held_out(part: Part, split: str) -> csr_array:
    return _matrix(part, part.held_out[split].indptr, part.held_out[split].indices)


def seen_before(part: Part, split: str) -> csr_array:
    """What the owned users' lists leave out: train items, and for the test split validation items too."""
    train = _matrix(part, part.nodes["user"].indptr, part.train_items())
    return train + held_out(part, "valid") if split == "test" else train


class Evaluator:
    """Scores one split. Every public method is a collective."""

    def __init__(self, part: Part, split: str, ks: Iterable[int], world: World) -> None:
        self.part, self.split, self.world, self.ks = part, split, world, sorted(set(ks))
        truth = held_out(part, split)
        self.users = np.flatnonzero(np.diff(truth.indptr))  # the owned rows that have something to find
        self.truth, self.degree = truth[self.users], part.nodes["user"].degree[self.users]
        self.has_users = any(world.gather(len(self.users)))  # on any rank
        self._items_by_id = np.argsort(part.nodes["item"].owned_ids)
        self._any_cold = any(world.gather(bool(np.any(self.degree == 0))))

    def _rank(self, queries: torch.Tensor, item_rows: np.ndarray, vectors: torch.Tensor) -> torch.Tensor:
        world, items = self.world, self.part.nodes["item"]
        top = TopK(queries, min(self.ks[-1], items.total), seen_before(self.part, self.split)[self.users])
        for owner, count in enumerate(world.gather(len(item_rows))):
            for start in range(0, count, ITEM_BLOCK):
                if owner == world.rank:
                    rows = item_rows[start : start + ITEM_BLOCK]
                    ids, block = torch.from_numpy(items.ids[rows]), vectors[torch.from_numpy(rows)]
                else:
                    ids = torch.empty(min(ITEM_BLOCK, count - start), dtype=torch.int32)
                    block = vectors.new_empty(len(ids), vectors.shape[1])
                top.offer(world.broadcast(ids, owner).numpy(), world.broadcast(block, owner))
        return top.items

    @cached_property
    def popular_lists(self) -> torch.Tensor:
        degree, device = self.part.nodes["item"].owned_degree, self.world.device
        longest = max(self.world.gather(int(np.diff(seen_before(self.part, self.split).indptr).max(initial=0))))
        rows = self._items_by_id[popular_candidates(degree[self._items_by_id], self.ks[-1], longest)]
        ones = torch.ones(len(self.users), 1, device=device)
        return self._rank(ones, rows, torch.from_numpy(degree).to(device).float()[:, None])

    def lists(self, final: Embeddings) -> torch.Tensor:
        """[users, k] item ids, as `recommend` would give them: popular ones for a user without training edges."""
        lists = self._rank(final["user"][torch.from_numpy(self.users)], self._items_by_id, final["item"])
        if self._any_cold:
            cold = torch.from_numpy(self.degree == 0).to(lists.device)
            lists[cold] = self.popular_lists[cold]
        return lists

    def per_user(self, lists: torch.Tensor) -> dict[str, torch.Tensor]:
        hit, relevant = metrics.hits(lists, self.truth), torch.from_numpy(np.diff(self.truth.indptr)).to(lists.device)
        return {f"{name}@{k}": x for k in self.ks for name, x in metrics.accuracy(hit, relevant, k).items()}

    def score(self, lists: torch.Tensor, among: np.ndarray | None = None) -> dict[str, float]:
        """The metrics over all ranks' users, or over those that the mask `among` picks. Empty if there are none."""
        chosen = torch.from_numpy(np.ones(len(lists), bool) if among is None else among).to(lists.device)
        per_user = self.per_user(lists)
        sums = torch.stack([chosen.sum().double(), *(values[chosen].sum() for values in per_user.values())])
        users, *totals = self.world.sum(sums).tolist()
        if not users:
            return {}
        result = {name: total / users for name, total in zip(per_user, totals, strict=True)}
        for k in self.ks:
            counts = self.world.sum(metrics.exposure(lists[chosen, :k], self.part.nodes["item"].total))
            result |= {f"{name}@{k}": value for name, value in metrics.diversity(counts).items()}
        return result
