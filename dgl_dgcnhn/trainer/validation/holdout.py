"""Held-out items, and how well lists find them. All items are ranked, and each rank ranks its own users."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.trainer.distributed.rows import all_pairs, all_rows, all_values
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.run_folder import Scores
from dgl_dgcnhn.trainer.validation import metrics
from dgl_dgcnhn.trainer.validation.scorers import Users
from dgl_dgcnhn.trainer.validation.topk import Lists


class Ranking(Protocol):
    def vectors_of(self, users: np.ndarray, history: Pairs | None) -> torch.Tensor:
        """Returns the vectors of the users of those global ids, or of new ones who have had that `history`."""

    def lists(self, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
        """Returns each user's best k of `items`, which ascend and are all items by default."""


@dataclass(frozen=True)
class Outcome:
    """With a row for each of a holdout's users."""

    lists: torch.Tensor
    per_user: dict[str, torch.Tensor]  # recall and NDCG at each k

    def values(self, names: Iterable[str]) -> np.ndarray:
        """Returns [users, names]."""
        return torch.stack([self.per_user[name] for name in names], 1).cpu().numpy()


@dataclass(frozen=True)
class Holdout:
    """It has a row for each of this rank's users that has something to find. Its methods are collectives."""

    world: World
    ks: tuple[int, ...]  # the lengths of list that are scored
    repeats: bool  # whether a list may hold what its user has had a target event with
    rows: np.ndarray  # the users' places among all of this rank's
    ids: np.ndarray  # their global ids
    degree: np.ndarray  # in training
    history: Pairs
    truth: csr_array  # it may have more columns than `history`, for items that no list can hold
    barred: csr_array | None = None
    are_new: bool = False  # whether training never saw these users, so that their vectors follow from their histories
    attributes: csr_array | None = None
    is_next_event: bool = False  # whether the truth is each user's one next event

    @staticmethod
    def of(
        world: World,
        ks: Iterable[int],
        history: Pairs,
        truth: csr_array,
        *,
        repeats: bool = False,
        degree: np.ndarray | None = None,
        barred: csr_array | None = None,
        ids: np.ndarray | None = None,
        attributes: csr_array | None = None,
    ) -> "Holdout":
        """Returns the holdout of the users that have some `truth`. By default, all of `history` was trained on."""
        rows = np.arange(truth.shape[0])
        ids = rows if ids is None else ids
        degree = history.sizes if degree is None else degree
        everyone = Holdout(
            world, tuple(sorted(set(ks))), repeats, rows, ids, degree, history, truth, barred, attributes=attributes
        )
        return everyone.only(np.diff(truth.indptr) > 0)

    @staticmethod
    def of_dataset(dataset: Dataset, truth: csr_array, ks: Iterable[int], device: torch.device) -> "Holdout":
        """Returns the holdout of one process, for a model of the data set's training pairs."""
        barred = dataset.dislikes.known_before(1) if dataset.dislikes else None
        attributes = dataset.attributes.rows if dataset.attributes else None
        return Holdout.of(
            World(device), ks, dataset.aged(), truth, repeats=dataset.repeats, barred=barred, attributes=attributes
        )

    @staticmethod
    def of_part(part: Part, split: str, ks: Iterable[int], world: World, repeats: bool) -> "Holdout":
        users = part.nodes["user"]
        return Holdout.of(
            world,
            ks,
            part.history_before(split),
            part.truth(split, repeats),
            repeats=repeats,
            degree=users.owned_degree,
            barred=part.dislikes_before(split),
            ids=users.owned_ids,
            attributes=part.own_attributes(),
        )

    @cached_property
    def size(self) -> int:
        """The users on all ranks."""
        return sum(self.world.gather(len(self.rows)))

    def only(self, mask: np.ndarray) -> "Holdout":
        kept = np.flatnonzero(mask)
        names = "rows", "ids", "degree", "history", "truth", "barred", "attributes"
        return replace(self, **{name: getattr(self, name)[kept] for name in names if getattr(self, name) is not None})

    def trained(self) -> "Holdout":
        """Returns it without the cold users, who tell no two models apart."""
        return self.only(self.degree > 0)

    def _touched(self) -> csr_array:
        """Returns the history, as wide as the truth."""
        touched = self.history.matrix.copy()
        touched.resize(self.truth.shape)
        return touched

    def of_new_items(self) -> "Holdout":
        """Returns it for lists that leave out all of a user's history, and so must find what is new to it."""
        truth = self.truth > self._touched()
        barred = self.history.matrix if self.barred is None else self.history.matrix + self.barred
        return replace(self, truth=truth, barred=barred, repeats=False).only(np.diff(truth.indptr) > 0)

    def sampled(self, most: int) -> "Holdout":
        """Returns it with at most that many users, chosen by their ids alone."""
        draws = mix(np.uint64(stream_key(0, Stream.JUDGED_USERS)), self.ids.astype(np.uint64))
        lowest = np.sort(self.world.concatenate(np.sort(draws)[:most].view(np.int64)).view(np.uint64))[:most]
        return self.only(draws <= lowest.max(initial=0))

    def gathered(self) -> "Holdout":
        """Returns all ranks' users in the order of their ids, for one process to rank alone."""
        ids = all_values(self.ids, self.ids, self.world)
        return replace(
            self,
            world=World(self.world.device),
            rows=ids,
            ids=ids,
            degree=all_values(self.ids, self.degree, self.world),
            history=all_pairs(self.ids, self.history, self.world),
            truth=all_rows(self.ids, self.truth, self.world),
            barred=None if self.barred is None else all_rows(self.ids, self.barred, self.world),
            attributes=None if self.attributes is None else all_rows(self.ids, self.attributes, self.world),
        )

    def users(self, ranking: Ranking | None = None, vectors: torch.Tensor | None = None) -> Users:
        """Returns them with those `vectors`, or else with the ones that the `ranking` gives them, or with none."""
        if vectors is None and ranking:
            vectors = ranking.vectors_of(self.ids, self.history if self.are_new else None)
        vectors = torch.empty(len(self.rows), 0, device=self.world.device) if vectors is None else vectors
        return Users.of(vectors, self.history, self.repeats, self.barred, self.degree == 0, self.attributes)

    def rank(self, ranking: Ranking, vectors: torch.Tensor | None = None, items: np.ndarray | None = None) -> Outcome:
        """Returns the lists of all items or of some, and how each of them does."""
        return self.outcome(ranking.lists(self.users(ranking, vectors), self.ks[-1], items).items)

    def outcome(self, lists: torch.Tensor, truth: csr_array | None = None) -> Outcome:
        truth = self.truth if truth is None else truth
        hit = metrics.hits(lists, truth)
        relevant = torch.from_numpy(np.diff(truth.indptr)).to(lists.device)
        return Outcome(lists, {f"{n}@{k}": x for k in self.ks for n, x in metrics.accuracy(hit, relevant, k).items()})

    def score(self, outcome: Outcome, among: np.ndarray | None = None) -> Scores:
        """Returns the metrics over all ranks' users, or over those that the mask picks; none without users."""
        lists = outcome.lists
        chosen = torch.from_numpy(np.ones(len(lists), bool) if among is None else among).to(lists.device)
        sums = torch.stack([chosen.sum().double(), *(values[chosen].sum() for values in outcome.per_user.values())])
        users, *totals = self.world.sum(sums).tolist()
        if not users:
            return {}
        result = {name: total / users for name, total in zip(outcome.per_user, totals, strict=True)}
        for k in self.ks:
            counts = self.world.sum(metrics.exposure(lists[chosen, :k], self.history.matrix.shape[1]))
            result |= {f"{name}@{k}": value for name, value in metrics.diversity(counts).items()}
        return result

    def by_degree(self, outcome: Outcome) -> dict[str, dict[str, int | float]]:
        """Returns the metrics of each of the paper's groups of users."""
        groups = metrics.in_groups(self.degree).items()
        return {name: {"users": sum(self.world.gather(int(x.sum())))} | self.score(outcome, x) for name, x in groups}

    def by_kind(self, outcome: Outcome) -> dict[str, dict[str, int | float]]:
        """Returns how well the same lists find the items that are new to their user, and those in its history."""
        seen = self._touched()
        known = "reminded" if self.history.has_types else "repeated"
        kinds: dict[str, dict[str, int | float]] = {}
        for kind, truth in (("new", self.truth > seen), (known, self.truth.multiply(seen).tocsr())):
            among = np.diff(truth.indptr) > 0
            scores = self.score(self.outcome(outcome.lists, truth), among)
            users, pairs = np.sum(self.world.gather((among.sum(), truth.nnz)), 0).tolist()
            kinds[kind] = {"users": users, "pairs": pairs} | {n: x for n, x in scores.items() if n in outcome.per_user}
        return kinds
