"""Some users as a request sees them: as they were stored, and with what they have done since."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from dgl_dgcnhn.data.feedback import CHANGE, DISLIKE, LIKE
from dgl_dgcnhn.data.joins import SOME
from dgl_dgcnhn.recommend.fresh import read_pairs
from dgl_dgcnhn.recommend.lookup import as_text, listed
from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.recommend.request import Request
from dgl_dgcnhn.recommend.rules import check_known, known_items
from dgl_dgcnhn.store.order import last_places
from dgl_dgcnhn.store.pairs import COUNTS, PLACE, WEIGHTS, Pairs
from dgl_dgcnhn.terms.fold_in import FreshVectors
from dgl_dgcnhn.terms.scorers import Users


def _by_user(model: Model, users: pa.Array, data: Any, as_events: bool, allow_unknown: bool) -> Pairs:
    """Returns the pairs with a row for each of `users`, known or not.

    A pair that was disliked or returned has a count of at most 0: how many of its earlier events that takes away.
    """
    pairs = read_pairs(data, model, as_events)
    what = "history" if as_events else "list of exclusions"
    items = known_items(model, pairs["item"], what, allow_unknown)
    asked = users.cast(pa.string()).dictionary_encode()
    of_pairs = as_text(listed(pairs["user"])).dictionary_encode()
    spelled, numbers = model.index["user"].find(of_pairs.dictionary)
    rows = pc.index_in(spelled, asked.dictionary).fill_null(-1).to_numpy()
    if not allow_unknown and np.any(np.maximum(rows, numbers) < 0):
        expected = pa.concat_arrays([each.cast(pa.large_string()) for each in (asked.dictionary, model.ids["user"])])
        places = np.where((rows < 0) & (numbers >= 0), len(asked.dictionary) + numbers, rows)
        check_known(what, "user", 0, spelled, places, expected)
    rows = rows[of_pairs.indices.to_numpy()]
    kept = (rows >= 0) & (items >= 0)
    change = np.asarray(pairs[CHANGE], np.float32) if CHANGE in pairs else np.full(len(kept), LIKE, np.float32)
    marks = {COUNTS: np.where(change == DISLIKE, -np.inf, change)[kept]}
    if "weight" in pairs:
        marks[WEIGHTS] = np.asarray(pairs["weight"], np.float32)[kept]
    if as_events and model.config.data.wants_order:
        marks[PLACE] = last_places(int(kept.sum()))
    shape = len(asked.dictionary), len(model.all_items)
    return Pairs.of_events(rows[kept], items[kept].astype(np.int32), marks, shape)[asked.indices.to_numpy()]


def _weighed_as_usual(fresh: Pairs, history: Pairs) -> Pairs:
    """Returns the events, of which one without a weight gets the mean of its user's earlier ones."""
    if WEIGHTS in fresh.marks or WEIGHTS not in history.marks:
        return fresh
    weights = history.valued(history.mark(WEIGHTS)).sum(1)
    events = history.valued(history.mark(COUNTS)).sum(1)
    usual = np.divide(weights, events, out=np.ones_like(weights), where=events > 0)
    return replace(fresh, marks={**fresh.marks, WEIGHTS: fresh.mark(COUNTS) * usual[fresh.users]})


def _taken_away(fresh: Pairs, history: Pairs) -> csr_array | None:
    """Returns the disliked or returned pairs of which the history then has no event left."""
    if (fresh.mark(COUNTS) > 0).all():
        return None
    changes = fresh.where(fresh.mark(COUNTS) <= 0)
    had = history.valued(history.mark(COUNTS))[changes.users, changes.matrix.indices]
    return changes.where(had + changes.mark(COUNTS) <= 0).matrix


def with_fresh_events(model: Model, users: Users, numbers: np.ndarray, fresh: Pairs, new_only: bool = False) -> Users:
    """Returns the users of those numbers after the events, which have a row for each."""
    history = users.history
    hidden = users.hidden
    gone = _taken_away(fresh, history)
    if gone is not None:
        fresh = fresh.where(fresh.mark(COUNTS) > 0)
        history = history.where(~history.among(gone))
        hidden = hidden + gone
    vectors = FreshVectors(
        model.run.model, model.fold_in, model.items, model.item_vectors, numbers, model.degree(numbers), fresh, gone
    )
    if not fresh.matrix.nnz and gone is None:
        return replace(users, vector_parts=vectors.parts)
    if new_only or not model.config.blend.repeats:
        hidden = hidden + fresh.matrix if hidden.nnz else fresh.matrix
    history += _weighed_as_usual(fresh, history)
    moved = vectors.moved(users.vectors) if "embeddings" in model.blend.terms else users.vectors
    return Users(moved, history, hidden, vectors.cold, vectors.parts)


class QueryUsers:
    """A request's users, under the ids that its answer gives them."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model = model
        self._request = request
        if request.users is None:
            self.ids = model.ids["user"]
            self.numbers = np.arange(len(self.ids))
        else:
            text, self.numbers = model.index["user"].find(request.users)
            self.ids = model.index["user"].as_stored(text, self.numbers)
        allow = request.allow_unknown
        self.fresh = None if request.fresh is None else _by_user(model, self.ids, request.fresh, True, allow)
        self._excluded = None if request.exclude is None else _by_user(model, self.ids, request.exclude, False, allow)
        if request.users is not None and not allow:
            is_new = (self.numbers < 0) & (self.fresh.sizes > 0 if self.fresh else False)
            if not is_new.all():
                check_known("request", "user", SOME, text.filter(~is_new), self.numbers[~is_new], model.ids["user"])

    def __getitem__(self, rows: slice) -> Users:
        numbers = self.numbers[rows]
        users = self._model.users(numbers, self._request.new_only)
        fresh = self.fresh[rows] if self.fresh else None
        if self._request.explain or (fresh and fresh.matrix.nnz):
            users = with_fresh_events(
                self._model, users, numbers, fresh or Pairs.none(users.hidden.shape), self._request.new_only
            )
        return replace(users, hidden=users.hidden + self._excluded[rows].matrix) if self._excluded else users
