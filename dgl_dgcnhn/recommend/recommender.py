"""A trained run, ready to answer under the user's own ids."""

import logging
from collections.abc import Iterator
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dgl_dgcnhn.distributed.devices import choose_device
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommend.explanations import explanations, pair_scores
from dgl_dgcnhn.recommend.export import export
from dgl_dgcnhn.recommend.fresh import read_pairs
from dgl_dgcnhn.recommend.lookup import listed
from dgl_dgcnhn.recommend.model import MODEL, POPULAR, SOURCES, UNKNOWN, Model
from dgl_dgcnhn.recommend.query_users import QueryUsers
from dgl_dgcnhn.recommend.request import Ids, Request, Rules
from dgl_dgcnhn.recommend.rules import EligibleItems
from dgl_dgcnhn.recommend.topk import Lists, suits_one_pass, top_k, top_k_of_one
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun
from dgl_dgcnhn.terms.scorers import DotProduct, Users

log = logging.getLogger(__name__)

_LISTED_AT_A_TIME = 2**18
_USERS_AT_A_TIME = 2**14
_LARGEST_COPY = 2**28  # bytes of a file that `preload` holds in memory, and doesn't map


class Recommender:
    """Ids may be given in any form that training accepts. They come back in the type that the training data had.

    Lists are Arrow tables, best first, and shorter than k if too few items are eligible. Threads may share one.
    The `options` of a method are the fields of `Request`, or for `similar` those of `Rules`.
    """

    def __init__(self, run: str | Path, device: str = "auto", preload: bool = False) -> None:
        """With `preload`, it checks and readies all now, so that no later call waits for that or meets damage."""
        self._run = FinishedRun(run, _LARGEST_COPY * preload)
        self._adopt(Model(self._run, choose_device(device)))
        if preload:
            self._run.model.verify()
            self._run.metrics()
            self.recommend(self.users[:1], 1, explain=True)

    def _adopt(self, model: Model) -> None:
        self._model = model
        self._eligible = EligibleItems(model)

    def with_items(self, features: Any) -> "Recommender":
        """Returns one that also has the new items in that file or table, laid out like `data.item_features`."""
        wider = copy(self)
        wider._adopt(self._model.with_items(features))  # noqa: SLF001
        return wider

    @property
    def version(self) -> str:
        """Tells this model from any other."""
        return self._run.version

    @property
    def users(self) -> pa.Array:
        return self._model.ids["user"]

    @property
    def items(self) -> pa.Array:
        return self._model.ids["item"]

    @property
    def has_features(self) -> bool:
        return self._run.model.vocabulary is not None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return deepcopy(dict(self._run.metrics()))

    def _columns(self, lists: Lists) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Returns the query's row and the number of each listed item, and the columns rank, item and score."""
        items = lists.items.cpu().numpy()
        rows, places = np.nonzero(items >= 0)
        items = items[rows, places]
        scores = lists.scores.cpu().numpy()[rows, places]
        return rows, items, {"rank": (places + 1).astype(np.int32), "item": self.items.take(items), "score": scores}

    def _lists(self, ids: pa.Array, users: Users, request: Request, eligible: np.ndarray) -> pa.Table:
        blend = self._model.blend
        if suits_one_pass(users, eligible):
            terms = [(1.0, blend.fallback)] if users.cold[0] else blend.personal
            lists = top_k_of_one(terms, users, request.k, eligible)
        else:
            lists = blend.lists(users, request.k, eligible)
        rows, items, columns = self._columns(lists)
        sources = np.where(users.cold[rows], POPULAR, self._model.sources[items] if self.has_features else MODEL)
        reasons = explanations(blend, users, rows, items, self.items) if request.explain else {}
        return pa.table({"user": ids.take(rows), **columns, "source": SOURCES.take(sources), **reasons})

    def cold_users(self, users: Ids | None = None) -> pa.Array:
        """Returns those of `users`, or of all, that had no training interactions and so get popular items."""
        asked = QueryUsers(self._model, Request(users=users, allow_unknown=True))
        return asked.ids.filter(self._model.degree(asked.numbers) == 0)

    def recommend_batches(self, users: Ids | None = None, k: int = 20, **options: Any) -> Iterator[pa.Table]:
        """Returns the lists of `recommend` in tables of bounded size. A user's list is never split."""
        request = Request(users=users, k=k, **options)
        eligible = self._eligible(request)
        asked = QueryUsers(self._model, request)
        step = max(1, min(_LISTED_AT_A_TIME // max(1, min(k, len(eligible))), _USERS_AT_A_TIME))
        blocks = (slice(start, start + step) for start in range(0, max(len(asked.ids), 1), step))
        return (self._lists(asked.ids[rows], asked[rows], request, eligible) for rows in blocks)

    def recommend(self, users: Ids | None = None, k: int = 20, **options: Any) -> pa.Table:
        """Returns user, rank, item, score and source, for all users if none is given.

        No list holds a dislike, nor without `blend.repeats` an item that its user has. A user of whom nothing is
        known gets source "popular": the items with the most interactions, and their count as score.
        """
        return pa.concat_tables(self.recommend_batches(users, k, **options))

    def fold_in(self, history: Ids, k: int = 20, **options: Any) -> pa.Table:
        """Returns rank, item, score and source: a list for a new user who has had `history`, oldest first."""
        request = Request(users="", fresh={"": history}, k=k, **options)  # no user has the empty id
        asked = QueryUsers(self._model, request)
        if not (asked.fresh and asked.fresh.matrix.nnz):
            raise UserError("The run knows no item of that history. Check the ids, or ask for any unknown user's list.")
        return self._lists(asked.ids, asked[:], request, self._eligible(request)).drop_columns("user")

    def score(
        self,
        users: Any,
        items: Ids | None = None,
        *,
        fresh: Any = None,
        explain: bool = False,
        allow_unknown: bool = False,
    ) -> pa.Table:
        """Returns user, item, score and source, for each pair in turn.

        One user stands for all of `items`. Without `items`, the first argument holds the pairs, as `exclude` does.
        A score is the one that ranks lists, also for an item that the user has. An unknown item's is missing.
        """
        model = self._model
        if items is None:
            pairs = read_pairs(users, model, as_events=False)
            users = pairs["user"]
            items = pairs["item"]
        users = listed(users)
        text, numbers = model.index["item"].find(items)
        if len(users) not in (1, len(numbers)):
            raise UserError(f"{len(users):,} users don't pair with {len(numbers):,} items. Give one, or one for each.")
        users = users * len(numbers) if len(users) == 1 else users
        of_pairs = QueryUsers(model, Request(users=users, allow_unknown=True)).ids
        distinct = of_pairs.dictionary_encode()
        scored = QueryUsers(
            model, Request(users=distinct.dictionary, fresh=fresh, explain=explain, allow_unknown=allow_unknown)
        )[:]

        known = numbers >= 0
        rows = distinct.indices.to_numpy()[known]
        scores = pa.array(pair_scores(model.blend, scored, rows, numbers[known]))
        reasons = explanations(model.blend, scored, rows, numbers[known], self.items) if explain else {}
        sources = np.full(len(numbers), UNKNOWN)
        sources[known] = np.where(scored.cold[rows], POPULAR, model.sources[numbers[known]])
        places = pa.array(np.cumsum(known) - 1, mask=~known)
        columns = {"user": of_pairs, "item": model.index["item"].as_stored(text, numbers)}
        columns |= {"score": scores.take(places), "source": SOURCES.take(sources)}
        return pa.table(columns | {name: column.take(places) for name, column in reasons.items()})

    def similar(self, to: Ids, k: int = 20, **options: Any) -> pa.Table:
        """Returns query, rank, item, score and source: the other items nearest to each of `to`, by cosine."""
        model = self._model
        eligible = self._eligible(Rules(k=k, **options))
        text, numbers = model.index["item"].find(to)
        if np.any(numbers < 0):
            unknown = text[int(np.argmin(numbers))].as_py()
            raise UserError(f"The run has no item {unknown!r}. Give its id as in the data.")
        untrained = model.items.untrained
        if len(empty := text.filter(untrained[numbers])):
            log.warning("Warning: nothing is similar to %d untrained items, such as %r.", len(empty), empty[0].as_py())
        numbers = numbers[~untrained[numbers]]
        eligible = eligible[~untrained[eligible]]
        themselves = Pairs.of_rows(np.arange(len(numbers) + 1), numbers, len(self.items))
        queries = Users.of(model.directions[torch.from_numpy(numbers)], themselves)
        rank = top_k_of_one if suits_one_pass(queries, eligible) else top_k
        rows, items, columns = self._columns(rank([(1.0, DotProduct.of(model.directions))], queries, k, eligible))
        return pa.table(
            {"query": self.items.take(numbers[rows]), **columns, "source": SOURCES.take(model.sources[items])}
        )

    def export(self, out: str | Path, *, force: bool = False) -> None:
        """Writes Parquet files from which the lists can be made."""
        export(self._model, Path(out), force)
