"""The forms that scores can take. Validation, the test and serving rank through them alike."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dgl_dgcnhn.data.pairs import Pairs, entries_of, picked
from dgl_dgcnhn.trainer.kernels.links import Links, columns_of

_CANDIDATES = 300  # that a scorer names

VectorParts = tuple[np.ndarray, np.ndarray]  # some items of a history, and [items, dim]: what each adds to a vector


def tensor(array: np.ndarray, beside: Tensor) -> Tensor:
    """Returns the array on the device of another tensor."""
    return torch.from_numpy(array).to(beside.device)


@dataclass(frozen=True)
class Users:
    """All that a scorer may know of the users to rank for."""

    vectors: Tensor  # [users, dim], on the device that ranks
    history: Pairs  # users x all items
    hidden: csr_array  # users x all items: what no list may hold
    cold: np.ndarray  # whether no event tells of a user's taste
    vector_parts: Callable[[int], VectorParts] | None = None  # for a row
    attributes: csr_array | None = None  # users x tokens
    always_hidden: csr_array | None = None  # that part of `hidden`, if a request has added its own exclusions
    is_new: np.ndarray | None = None  # whether each is known by fresh events alone, as a session is
    queries: dict[str, Tensor] = field(default_factory=dict, init=False)  # the costly ones that were made of them

    @staticmethod
    def of(
        vectors: Tensor,
        history: Pairs,
        repeats: bool = False,
        barred: csr_array | None = None,
        cold: np.ndarray | None = None,
        attributes: csr_array | None = None,
    ) -> "Users":
        """Returns users from whom the `barred` pairs are hidden, and without `repeats` what they have had too."""
        hidden = csr_array(history.matrix.shape, dtype=bool) if repeats else history.targets
        if barred is not None and barred.nnz:
            hidden = hidden + barred
        cold = np.zeros(len(vectors), bool) if cold is None else cold
        return Users(vectors, history, hidden, cold, attributes=attributes)

    @property
    def described(self) -> np.ndarray:
        """Whether each has attributes."""
        return np.zeros(len(self), bool) if self.attributes is None else np.diff(self.attributes.indptr) > 0

    def excluding(self, pairs: csr_array) -> "Users":
        return replace(self, hidden=self.hidden + pairs, always_hidden=self.hidden)

    def without_exclusions(self) -> "Users":
        return self if self.always_hidden is None else replace(self, hidden=self.always_hidden, always_hidden=None)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice | np.ndarray) -> "Users":
        if len(self) == 1 and isinstance(rows, slice) and rows.indices(1)[:2] == (0, 1):
            return self
        vectors = self.vectors[rows if isinstance(rows, slice) else tensor(rows, self.vectors)]
        optional = (None if each is None else each[rows] for each in (self.attributes, self.always_hidden, self.is_new))
        return Users(vectors, self.history[rows], self.hidden[rows], self.cold[rows], None, *optional)


Weigh = Callable[[Pairs], csr_array]  # how much each item of a history counts, in float32
AddScores = Callable[[Users, Tensor, float], object]  # (users, out, weight): out += weight * scores
Near = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]
NO_ITEMS = np.zeros(0, np.int64)


def evenly(history: Pairs) -> csr_array:
    return history.matrix.astype(np.float32)


def summed(ready: Iterable[tuple[float, AddScores]], users: Users, items: int) -> Tensor:
    """Returns [users, items]: the weighted sum of some scorers that were readied for that many items."""
    scores = users.vectors.new_zeros(len(users), items)
    for weight, add_scores in ready:
        add_scores(users, scores, weight)
    return scores


class Scorer(ABC):
    """Only `against` is needed. `items` are global ids, ascending."""

    @property
    def scores_whole_rows(self) -> bool:
        """Whether `of_one` is quick, and no collective."""
        return True

    @abstractmethod
    def against(self, items: np.ndarray) -> AddScores:
        """Readies a block of items, to be scored for any number of users."""

    def of_one(self, user: Users) -> np.ndarray:
        """Returns one user's scores of all items, on the host. The caller doesn't write to them."""
        return self._of_some(user, np.arange(user.hidden.shape[1]))[0]

    def _of_some(self, users: Users, items: np.ndarray) -> np.ndarray:
        return summed([(1.0, self.against(items))], users, len(items)).cpu().numpy()

    def near(self, user: Users) -> Near:
        """Returns the items that it names as one user's candidates, and what scores any few items for that user."""
        return NO_ITEMS, lambda items: self._of_some(user, items)[0]

    def at(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        """Returns each user's scores of its own row of items, on the host."""
        items, columns = np.unique(candidates, return_inverse=True)
        scores = summed([(1.0, self.against(items))], users, len(items))
        return scores.gather(1, tensor(columns.reshape(candidates.shape), scores)).cpu().numpy()

    def between(self, sources: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        """Returns, by its kind, how closely it relates each of some items to that item's row of others."""
        return {}

    def by_source(self, users: Users, row: int, items: np.ndarray) -> np.ndarray | float:
        """Returns [history, items]: what each item of one user's history adds to the scores."""
        return 0.0

    def shortlist(self, items: np.ndarray, length: int) -> np.ndarray:
        """Returns those of `items` that can be among any user's best `length`."""
        return items

    def largest_block(self) -> int:
        """Returns the most items that it can ready at a time."""
        return sys.maxsize


@dataclass(frozen=True)
class DotProduct(Scorer):
    """The user's vector times the item's. `vectors_of` may be a collective: every rank asks it for the same blocks."""

    vectors_of: Callable[[np.ndarray], Tensor]
    table: Tensor | None = None  # of all items, where one process has that
    fetch: Callable[[np.ndarray], Tensor] | None = None  # or else this, for items that differ from rank to rank

    @staticmethod
    def of(table: Tensor) -> "DotProduct":
        """Returns the scorer of all items' vectors, by global id."""

        def rows(items: np.ndarray) -> Tensor:
            unbroken = len(items) and items[-1] - items[0] + 1 == len(items)
            return table[items[0] : items[-1] + 1] if unbroken else table[tensor(items, table)]

        return DotProduct(rows, table)

    @property
    def scores_whole_rows(self) -> bool:
        return self.table is not None

    def queries(self, users: Users) -> Tensor:
        return users.vectors

    def query_parts(self, users: Users, row: int) -> VectorParts | None:
        return users.vector_parts(row) if users.vector_parts else None

    def against(self, items: np.ndarray) -> AddScores:
        columns = self.vectors_of(items).T
        return lambda users, out, weight: out.addmm_(self.queries(users), columns, alpha=weight)

    def of_one(self, user: Users) -> np.ndarray:
        table = self.vectors_of(np.arange(user.hidden.shape[1])) if self.table is None else self.table
        queries = self.queries(user)
        if table.is_cpu:
            return table.numpy() @ queries.numpy()[0]
        return (table @ queries[0]).cpu().numpy()

    def near(self, user: Users) -> Near:
        if self.table is None or not self.table.is_cpu:
            return super().near(user)
        table = self.table.numpy()
        return NO_ITEMS, lambda items: table[items] @ self.queries(user).numpy()[0]

    def _rows(self, items: np.ndarray) -> np.ndarray:
        if self.fetch:
            return self.fetch(items.ravel()).cpu().numpy().reshape(*items.shape, -1)
        assert self.table is not None
        return self.table.numpy()[items] if self.table.is_cpu else self.table[tensor(items, self.table)].cpu().numpy()

    def at(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        if self.table is not None and not self.table.is_cpu:
            return super().at(users, candidates)
        return (self._rows(candidates) @ self.queries(users).cpu().numpy()[..., None])[..., 0]

    def between(self, sources: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        theirs = self._rows(candidates)
        own = self._rows(sources)
        squares = np.einsum("ucd,ucd->uc", theirs, theirs) * np.square(own).sum(1, keepdims=True)
        return {"like": (theirs @ own[..., None])[..., 0] / np.sqrt(squares).clip(min=1e-30)}

    def by_source(self, users: Users, row: int, items: np.ndarray) -> np.ndarray | float:
        found = self.query_parts(users, row)
        if found is None:
            return 0.0
        sources, parts = found
        history = users.history.items_of(row)
        added = np.zeros((len(history), len(items)), np.float32)
        added[np.searchsorted(history, sources)] = parts @ self.vectors_of(items).cpu().numpy().T
        return added


@dataclass(frozen=True)
class Bias(Scorer):
    """The same score for every user."""

    scores: np.ndarray  # by global id

    def against(self, items: np.ndarray) -> AddScores:
        scores = self.scores[items].astype(np.float32)
        return lambda _, out, weight: out.add_(tensor(scores, out), alpha=weight)

    def of_one(self, user: Users) -> np.ndarray:
        return self.scores.astype(np.float32, copy=False)

    @cached_property
    def _best(self) -> np.ndarray:
        least = np.partition(self.scores, -min(_CANDIDATES, len(self.scores)))[-min(_CANDIDATES, len(self.scores))]
        return self.shortlist(np.flatnonzero(self.scores >= least), _CANDIDATES)

    def near(self, user: Users) -> Near:
        return self._best, self.scores.__getitem__

    def at(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        return self.scores[candidates]

    def shortlist(self, items: np.ndarray, length: int) -> np.ndarray:
        return items[np.sort(np.argsort(-self.scores[items], kind="stable")[:length])]


@dataclass(frozen=True)
class ItemItem(Scorer):
    """The sum, over the items that the user has, of how much each counts times its weight toward the scored item."""

    weights: csr_array  # source item x target item, in float32
    weigh: Weigh = evenly

    @cached_property
    def _links(self) -> Links:
        return Links(self.weights)

    def toward(self, items: np.ndarray) -> Links:
        """Returns weights that include all those toward `items`."""
        return self._links

    def against(self, items: np.ndarray, power: float = 1) -> AddScores:
        links = self.toward(items)
        columns = columns_of(torch.tensor(items), self.weights.shape[1])
        column = columns.numpy()

        def add(users: Users, out: Tensor, weight: float) -> None:
            sources = self.weigh(users.history)
            if out.is_cpu:
                touched = (sources @ links.weights).tocoo()
                kept = np.flatnonzero(column[touched.col] >= 0)
                places = tensor(touched.row[kept] * np.int64(len(items)) + column[touched.col[kept]], out)
                out.view(-1).index_add_(0, places, tensor(touched.data[kept] ** np.float32(power), out), alpha=weight)
            else:
                links.add_to(sums := torch.zeros_like(out), sources, columns.to(out.device))
                out.add_(sums.pow_(power), alpha=weight)

        return add

    def _reached(self, user: Users) -> tuple[np.ndarray, np.ndarray]:
        """Returns the item and the amount of each weight from one user's items."""
        weighted = self.weigh(user.history)
        starts = self.weights.indptr[weighted.indices]
        counts = self.weights.indptr[weighted.indices + 1] - starts
        entries = entries_of(starts, counts)
        return self.weights.indices[entries], weighted.data.repeat(counts) * self.weights.data[entries]

    def of_one(self, user: Users) -> np.ndarray:
        scores = np.zeros(self.weights.shape[1], np.float32)
        np.add.at(scores, *self._reached(user))
        return scores

    def near(self, user: Users) -> Near:
        targets, amounts = self._reached(user)
        reached, places = np.unique(targets, return_inverse=True)
        sums = np.append(np.bincount(places, amounts), 0).astype(np.float32)
        most = _CANDIDATES + user.hidden.nnz
        named = reached if len(reached) <= most else reached[np.argpartition(-sums[:-1], most)[:most]]
        keys = np.append(reached, -1)

        def scores_of(items: np.ndarray) -> np.ndarray:
            at = np.searchsorted(reached, items)
            return sums[at] * (keys[at] == items)

        return named, scores_of

    def at(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        if len(users) == 1:
            return self.near(users)[1](candidates)
        if not users.vectors.is_cpu:
            return super().at(users, candidates)
        rows = np.arange(len(users))[:, None]
        wanted = csr_array(
            (np.ones(candidates.size, bool), (rows.repeat(candidates.shape[1]), candidates.ravel())), users.hidden.shape
        )
        # The product's rows are long and unsorted, so they are cut down first.
        return picked((self.weigh(users.history) @ self.weights).multiply(wanted), rows, candidates)

    def between(self, sources: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        sources = sources[:, None]
        return {"from": picked(self.weights, sources, candidates), "to": picked(self.weights, candidates, sources)}

    def by_source(self, users: Users, row: int, items: np.ndarray) -> np.ndarray:
        weighted = self.weigh(users.history[row : row + 1])
        return weighted.data[:, None] * self.weights[weighted.indices][:, items].toarray()


@dataclass(frozen=True)
class Tempered(Scorer):
    """A power of such a sum, which is never below 0. Each of the user's items has the same share in both."""

    sums: ItemItem
    power: float

    def against(self, items: np.ndarray) -> AddScores:
        return self.sums.against(items, self.power)

    def of_one(self, user: Users) -> np.ndarray:
        return self.sums.of_one(user) ** self.power

    def near(self, user: Users) -> Near:
        named, sums_of = self.sums.near(user)
        return named, lambda items: sums_of(items) ** self.power

    def at(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        return self.sums.at(users, candidates) ** self.power

    def between(self, sources: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        return self.sums.between(sources, candidates)

    def by_source(self, users: Users, row: int, items: np.ndarray) -> np.ndarray:
        parts = self.sums.by_source(users, row, items)
        return parts * parts.sum(0).clip(min=1e-30) ** (self.power - 1)
