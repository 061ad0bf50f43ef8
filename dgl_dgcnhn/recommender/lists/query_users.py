"""Some users as a request sees them: as they were stored, and with what they have done since."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import encode
from dgl_dgcnhn.data.feedback import CHANGE, DISLIKE, LIKE
from dgl_dgcnhn.data.joins import SOME
from dgl_dgcnhn.data.order import PLACES
from dgl_dgcnhn.data.pairs import COUNTS, COUNTS_OF, PLACE, SECONDS, TARGET, TYPE, WEIGHTS, Pairs
from dgl_dgcnhn.data.seen import is_covered
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.lists.fresh import EventColumns, read_pairs
from dgl_dgcnhn.recommender.lists.request import Request
from dgl_dgcnhn.recommender.lists.rules import check_known, known_items
from dgl_dgcnhn.recommender.model.fresh_vectors import FreshVectors
from dgl_dgcnhn.recommender.model.lookup import as_text, listed
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.trainer.validation.scorers import Users

_PLACES_OF_A_REQUEST = 2**28
_USUAL_IDS = 1000  # that show what an id looks like


def _as_pairs(
    read: EventColumns, rows: np.ndarray, items: np.ndarray, shape: tuple[int, int], end: int | None
) -> Pairs:
    """Returns the events whose row and item are not -1. They are in turn up to the place `end`, if there is one.

    A pair that was disliked or returned has a count of at most 0: how many of its earlier events that takes away.
    """
    kept = (rows >= 0) & (items >= 0)
    change = np.asarray(read[CHANGE], np.float32) if CHANGE in read else np.full(len(kept), LIKE, np.float32)
    edge_data = {COUNTS: np.where(change == DISLIKE, -np.inf, change)[kept]}
    if "weight" in read:
        edge_data[WEIGHTS] = np.asarray(read["weight"], np.float32)[kept]
    if TYPE in read:
        edge_data[TYPE] = np.asarray(read[TYPE])[kept]
    if end:
        edge_data[PLACE] = np.arange(end - kept.sum(), end)
    return Pairs.of_events(rows[kept], items[kept].astype(np.int32), edge_data, shape)


def _by_user(model: StoredModel, users: pa.Array, data: Any, as_events: bool, allow_unknown: bool) -> Pairs:
    """Returns the pairs with a row for each of `users`, known or not."""
    pairs = read_pairs(data, model, as_events)
    what = "history" if as_events else "list of exclusions"
    items = known_items(model, pairs["item"], what, allow_unknown)
    end = PLACES if as_events and model.config.data.wants_order else None
    if len(users) == 1 and isinstance(pairs["user"], list) and set(map(str, pairs["user"])) == {str(users[0])}:
        return _as_pairs(
            pairs, np.zeros(len(items), np.int32), items, (1, len(model.all_items)), end
        )  # no join is needed
    asked = users.cast(pa.string()).dictionary_encode()
    of_pairs = as_text(listed(pairs["user"])).dictionary_encode()
    spelled, numbers = model.lookup["user"].find(of_pairs.dictionary)
    rows = pc.index_in(spelled, asked.dictionary).fill_null(-1).to_numpy()
    if not allow_unknown and np.any(np.maximum(rows, numbers) < 0):
        expected = pa.concat_arrays([each.cast(pa.large_string()) for each in (asked.dictionary, model.ids["user"])])
        places = np.where((rows < 0) & (numbers >= 0), len(asked.dictionary) + numbers, rows)
        check_known(what, "user", 0, spelled, places, expected)
    rows = rows[of_pairs.indices.to_numpy()]
    shape = len(asked.dictionary), len(model.all_items)
    return _as_pairs(pairs, rows, items, shape, end)[asked.indices.to_numpy()]


class FreshLog:
    """The events of a log that the model has not seen, for any of its requests."""

    def __init__(self, model: StoredModel, data: Any) -> None:
        has_a_clock = "last_second" in model.run.summary
        pairs = read_pairs(data, model, as_events=True, with_seconds=has_a_clock)
        users = as_text(listed(pairs["user"])).dictionary_encode()
        spelled, numbers = model.lookup["user"].find(users.dictionary)
        rows = users.indices.to_numpy()
        items = model.lookup["item"].find(pairs["item"])[1]
        is_old = np.zeros(len(rows), bool)
        if len(rows) and (SECONDS in pairs or not model.config.blend.repeats):
            history = model.history(numbers)
            types = np.asarray(pairs.get(TYPE, TARGET))
            for each in np.unique(types):
                counts = history.valued(history.edge_values(COUNTS_OF[each]))
                is_old |= (types == each) & (counts[rows, items.clip(min=0)] > 0)
            if has_a_clock and SECONDS in pairs:
                is_old &= is_covered(np.asarray(pairs[SECONDS]), model.run.summary)
            else:
                is_old &= np.asarray(pairs.get(CHANGE, LIKE)) == LIKE
        self._rows = dict(zip(spelled.to_pylist(), range(len(spelled)), strict=True))
        shape = len(spelled) + 1, len(model.all_items)  # the last row is for a user without events
        end = PLACES - _PLACES_OF_A_REQUEST if model.config.data.wants_order else None
        self._pairs = _as_pairs(pairs, np.where(is_old, -1, rows), items, shape, end)

    def of(self, users: pa.Array) -> Pairs | None:
        rows = np.array([self._rows.get(str(user), len(self._rows)) for user in users.to_pylist()], int)
        return self._pairs[rows] if np.any(rows < len(self._rows)) else None


def _weighed_as_usual(fresh: Pairs, history: Pairs) -> Pairs:
    """Returns the events, of which one without a weight gets the mean of its user's earlier ones."""
    if WEIGHTS in fresh.edge_data or WEIGHTS not in history.edge_data:
        return fresh
    weights = history.valued(history.edge_values(WEIGHTS)).sum(1)
    events = history.valued(history.edge_values(COUNTS)).sum(1)
    usual = np.divide(weights, events, out=np.ones_like(weights), where=events > 0)
    return replace(fresh, edge_data={**fresh.edge_data, WEIGHTS: fresh.edge_values(COUNTS) * usual[fresh.users]})


def _taken_away(fresh: Pairs, history: Pairs) -> csr_array | None:
    """Returns the disliked or returned pairs of which the history then has no event left."""
    if (fresh.edge_values(COUNTS) > 0).all():
        return None
    changes = fresh.where(fresh.edge_values(COUNTS) <= 0)
    counts_before = history.valued(history.edge_values(COUNTS))[changes.users, changes.matrix.indices]
    return changes.where(counts_before + changes.edge_values(COUNTS) <= 0).matrix


def with_fresh_events(
    model: StoredModel, users: Users, numbers: np.ndarray, fresh: Pairs, new_only: bool = False
) -> Users:
    """Returns the users of those numbers after the events, which have a row for each."""
    history = users.history
    hidden = users.hidden
    gone = _taken_away(fresh, history)
    if gone is not None:
        fresh = fresh.where(fresh.edge_values(COUNTS) > 0)
        history = history.where(~history.among(gone))
        hidden = hidden + gone
    vectors = FreshVectors(model.items, numbers, model.degree(numbers), fresh, gone)
    if not fresh.matrix.nnz and gone is None:
        return replace(users, vector_parts=vectors.parts)
    hides_only_its_history = hidden is history.matrix
    history += _weighed_as_usual(fresh, history)
    if new_only or not model.config.blend.repeats:
        had = fresh.matrix if new_only else fresh.targets
        hidden = history.matrix if hides_only_its_history and had is fresh.matrix else hidden + had
    moved = vectors.moved(users.vectors) if model.for_lists(new_only).reads_vectors else users.vectors
    return Users(moved, history, hidden, vectors.cold, vectors.parts, users.attributes, is_new=users.cold)


class _GivenAttributes:
    """Those that come with a request. They take the place of a user's stored ones."""

    def __init__(self, model: StoredModel, source: Any) -> None:
        vocabulary = model.run.model.user_vocabulary
        if vocabulary is None:
            raise UserError(f"{model.run.path} has learned nothing of attributes. Train with data.user_features.")
        table = read_catalogue(source, model.config.data, model.ids["user"][:_USUAL_IDS], run=vocabulary, ntype="user")
        distinct = table.ids.unique()
        self.ids = model.lookup["user"].find(distinct)[0]
        self.rows = encode(table, pc.index_in(table.ids, distinct).to_numpy(), len(distinct), vocabulary).rows

    def places(self, users: pa.Array) -> np.ndarray:
        """Returns the row of each user, or -1. A session, which has the empty id, takes the only row."""
        if len(users) == 1 == len(self.ids) and users[0].as_py() == "":
            return np.zeros(1, int)
        places = pc.index_in(users.cast(self.ids.type), self.ids).fill_null(-1).to_numpy()
        if len(users) and places.max() < 0:
            raise UserError(
                f"The attributes are of none of the users that are asked for, but of {self.ids[0].as_py()[:80]!r}. "
                "Give both the same ids, or for a history without a user just one row."
            )
        return places


class QueryUsers:
    """A request's users, under the ids that its answer gives them."""

    def __init__(self, model: StoredModel, request: Request, log: FreshLog | None = None) -> None:
        self._model = model
        self._request = request
        self._given = None if request.attributes is None else _GivenAttributes(model, request.attributes)
        asked = self._given.ids if request.users is None and self._given else request.users
        if asked is None:
            self.ids = model.ids["user"]
            self.numbers = np.arange(len(self.ids))
        else:
            text, self.numbers = model.lookup["user"].find(asked)
            self.ids = model.lookup["user"].as_stored(text, self.numbers)
        self._places = self._given.places(self.ids) if self._given else np.full(len(self.ids), -1)
        allow = request.allow_unknown
        self.fresh = None if request.fresh is None else _by_user(model, self.ids, request.fresh, True, allow)
        if log and (earlier := log.of(self.ids)):
            self.fresh = earlier + self.fresh if self.fresh else earlier
        self._excluded = None if request.exclude is None else _by_user(model, self.ids, request.exclude, False, allow)
        if request.users is not None and not allow:
            is_new = (self.numbers < 0) & ((self.fresh.sizes > 0 if self.fresh else False) | (self._places >= 0))
            if not is_new.all():
                check_known("request", "user", SOME, text.filter(~is_new), self.numbers[~is_new], model.ids["user"])

    def __getitem__(self, rows: slice) -> Users:
        numbers = self.numbers[rows]
        users = self._model.users(numbers, self._request.new_only)
        if self._given:
            places = self._places[rows]
            both = vstack([users.attributes, self._given.rows[places.clip(min=0)]], format="csr")
            users = replace(users, attributes=both[np.arange(len(places)) + len(places) * (places >= 0)])
        fresh = self.fresh[rows] if self.fresh else None
        if self._request.explain or (fresh and fresh.matrix.nnz):
            users = with_fresh_events(
                self._model, users, numbers, fresh or Pairs.none(users.hidden.shape), self._request.new_only
            )
        return users.excluding(self._excluded[rows].matrix) if self._excluded else users
