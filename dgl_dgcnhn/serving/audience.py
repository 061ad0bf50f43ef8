"""Some users as a request sees them: as they were stored, and with what they have done since."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.feedback import CHANGE, DISLIKE, LIKE
from dgl_dgcnhn.data.later import read_like
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.sources import read_events
from dgl_dgcnhn.errors import NoEvents
from dgl_dgcnhn.ranking.scorers import Users
from dgl_dgcnhn.serving.lookup import listed
from dgl_dgcnhn.serving.served import Served
from dgl_dgcnhn.store.pairs import COUNTS, WEIGHTS, Pairs
from dgl_dgcnhn.store.published import FinishedRun

_UNFILTERED = {
    "data.min_rating": None,
    "data.weight_column": None,
    "data.event_weights": None,
    "data.negative_feedback": False,
}


def read_pairs(data: Any, run: FinishedRun, as_events: bool) -> Mapping[str, Any]:
    """The columns `user` and `item`, from anything that is DATA, or from a dict of each user's items.

    Events pass the run's own filters, and may have a `weight` and a CHANGE.
    """
    if isinstance(data, Mapping):
        items = {user: listed(some) for user, some in data.items()}
        return {"user": [u for u, some in items.items() for _ in some], "item": [i for x in items.values() for i in x]}

    def read(config: DataConfig) -> pa.Table:
        table = read_events(data, config, reading := Reading())
        reading.warn()
        return table

    try:
        table = read_like(run, {} if as_events else _UNFILTERED, read)
    except NoEvents:
        return {"user": [], "item": []}
    return dict(zip(table.column_names, table.columns, strict=True))


def by_user(served: Served, users: pa.Array, pairs: Mapping[str, Any], items: np.ndarray) -> Pairs:
    """With a row for each of `users`, known or not. `items` has the number of each pair's item.

    A pair that was disliked or returned has a count of at most 0: how many of its earlier events that takes away.
    """
    asked = users.cast(pa.string()).dictionary_encode()
    rows = pc.index_in(served.lookup["user"].find(pairs["user"])[0], asked.dictionary).fill_null(-1).to_numpy()
    kept, shape = (rows >= 0) & (items >= 0), (len(asked.dictionary), len(served.all_items))
    change = np.asarray(pairs[CHANGE], np.float32) if CHANGE in pairs else np.full(len(kept), LIKE, np.float32)
    marks = {COUNTS: np.where(change == DISLIKE, -np.inf, change)[kept]}
    marks |= {WEIGHTS: np.asarray(pairs["weight"], np.float32)[kept]} if "weight" in pairs else {}
    return Pairs.of_events(rows[kept], items[kept].astype(np.int32), marks, shape)[asked.indices.to_numpy()]


def _weighed_as_usual(fresh: Pairs, history: Pairs) -> Pairs:
    """An event without a weight gets the mean of its user's earlier ones."""
    if WEIGHTS in fresh.marks or WEIGHTS not in history.marks:
        return fresh
    weights, events = (history.valued(history.mark(name)).sum(1) for name in (WEIGHTS, COUNTS))
    usual = np.divide(weights, events, out=np.ones_like(weights), where=events > 0)
    return replace(fresh, marks={**fresh.marks, WEIGHTS: fresh.mark(COUNTS) * usual[fresh.users]})


def _taken_away(changes: Pairs, history: Pairs) -> csr_array:
    """Returns those of the disliked or returned pairs of which the history then has no event left."""
    had = history.valued(history.mark(COUNTS))[changes.users, changes.matrix.indices]
    return changes.where(had + changes.mark(COUNTS) <= 0).matrix


class Audience:
    """`fresh` and `excluded` have a row for each of `numbers`."""

    def __init__(
        self, served: Served, numbers: np.ndarray, fresh: Pairs | None = None, excluded: Pairs | None = None,
        new_only: bool = False,
    ) -> None:  # fmt: skip
        self._served, self._numbers, self._degree = served, numbers, served.degree(numbers)
        self._fresh, users = fresh if fresh and fresh.matrix.nnz else None, served.users(numbers, new_only)
        self.cold = self._degree == 0  # whether nothing is known of a user's taste
        self._gone: csr_array | None = None  # what the fresh events disliked or returned
        if self._fresh:
            history = users.history
            repeats = served.run.config.blend.repeats and not new_only
            barred = served.barred(numbers, repeats)
            if not (liked := self._fresh.mark(COUNTS) > 0).all():
                self._gone = _taken_away(self._fresh.where(~liked), history)
                self._fresh = self._fresh.where(liked)
                history = history.where(~history.among(self._gone))
                barred = self._gone if barred is None else barred + self._gone
            self.cold &= self._since(~served.facts.untrained).sizes == 0
            history += _weighed_as_usual(self._fresh, history)
            users = Users.of(self._moved(users.vectors), history, repeats, barred)
        self.users = replace(users, hidden=users.hidden + excluded.matrix) if excluded else users

    def _since(self, usable: np.ndarray) -> Pairs:
        """The fresh items that the mask picks, of which the user's stored vector knows nothing."""
        fresh = self._fresh or Pairs(csr_array(self._links.shape, dtype=bool))
        return fresh.where(usable[fresh.matrix.indices] & ~fresh.among(self._links))

    @cached_property
    def _links(self) -> csr_array:
        """The users' edges in training. Version 1 can't tell them from the validation items."""
        stored = self._served.run.model.users
        column = next(column for column in (stored.linked, stored.learned, stored.seen) if column.exists())
        links = column.take_pairs(self._numbers.clip(min=0), len(self._served.all_items))
        return links.where(self._degree[links.users] > 0).matrix

    @cached_property
    def _base(self) -> torch.Tensor:
        stored = self._served.run.model.users.weight.take(self._numbers.clip(min=0))
        return torch.from_numpy(stored * (self._degree > 0)[:, None])

    @cached_property
    def _added(self) -> tuple[csr_array, csr_array]:
        """The fresh items that pass through the layers, and the shares of those whose vectors are averaged in.

        The second is for a model without layers, and for a user who has only items that training never saw.
        """
        facts, layers = self._served.facts, self._served.run.config.model.layers
        heard, known = self._since((facts.degree > 0) & (layers > 0)), self._since(~facts.untrained)
        known = known.where(((heard.sizes == 0) & ((self._degree == 0) | (layers == 0)))[known.users])
        return heard.matrix, known.valued((1 / (self._degree + known.sizes)[known.users]).astype(np.float32))

    def _links_now(self, heard: csr_array) -> csr_array:
        return (self._links if self._gone is None else self._links > self._gone) + heard

    def _moved(self, stored: torch.Tensor) -> torch.Tensor:
        """By as much as the fresh items change the layers' output, so that without them nothing moves at all."""
        (heard, shares), fold_in = self._added, self._served.fold_in
        vectors = stored.cpu() * torch.from_numpy((self._degree > 0) * (1 - shares.sum(1)))[:, None]
        now = self._links_now(heard)
        if self._served.run.config.model.layers and len(rows := np.flatnonzero(np.diff((now != self._links).indptr))):
            links, base = vstack([now[rows], self._links[rows]], format="csr"), self._base[rows]
            after, before = fold_in.embed(base.repeat(2, 1), links).chunk(2)
            vectors[rows] += after - before
        if shares.nnz:
            items = np.unique(shares.indices)
            vectors += torch.from_numpy(
                shares[:, items] @ self._served.item_vectors[torch.from_numpy(items)].cpu().numpy()
            )
        return vectors.to(stored.device)

    def vector_by_item(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Some of one user's items, and what each adds to its vector. The rest of it is the user's own layer 0."""
        served, (heard, shares), links = self._served, (each[[row]] for each in self._added), self._links[[row]]
        if shares.nnz or not served.run.config.model.layers or links.nnz != self._degree[row]:
            vectors = served.item_vectors[torch.from_numpy(shares.indices)].cpu().numpy()
            return shares.indices, shares.data[:, None] * vectors
        now = (links if self._gone is None else links > self._gone[[row]]) + heard
        return now.indices, served.fold_in.by_item(self._base[[row]], now)
