"""A trained run, ready to answer under the user's own ids."""

import html
import time
from collections.abc import Iterable, Iterator
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.summary import NODE_TYPES
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.lists import item_lists
from dgl_dgcnhn.recommender.lists.explanations import explanations, pair_scores
from dgl_dgcnhn.recommender.lists.export import export
from dgl_dgcnhn.recommender.lists.fresh import read_pairs
from dgl_dgcnhn.recommender.lists.item_lists import ITEMS_AT_A_TIME, Audiences
from dgl_dgcnhn.recommender.lists.query_users import FreshLog, QueryUsers
from dgl_dgcnhn.recommender.lists.request import ForUsers, Request, Rules
from dgl_dgcnhn.recommender.lists.rules import Rulebook, known_items
from dgl_dgcnhn.recommender.lists.shaping import Page, Shape
from dgl_dgcnhn.recommender.model.lookup import Ids, listed
from dgl_dgcnhn.recommender.model.stored import MODEL, POPULAR, SOURCES, UNKNOWN, StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.storage.locations import Location, location
from dgl_dgcnhn.trainer.distributed.devices import choose_device
from dgl_dgcnhn.trainer.validation.scorers import DotProduct, Users
from dgl_dgcnhn.trainer.validation.topk import top_k

_LISTED_AT_A_TIME = 2**18
_USERS_AT_A_TIME = 2**14
_LARGEST_COPY = 2**28  # bytes of a file that `preload` holds in memory, and doesn't map


class Recommender:
    """Ids may be given in any form that training accepts. They come back in the type that the training data had.

    Lists are Arrow tables, best first, and shorter than k if too few items are eligible. Threads may share one.
    The `options` of a method are the fields of `Request`, or for lists that have no user those of `Rules`.
    """

    def __init__(
        self, run: str | Location, device: str = "auto", preload: bool = False, shared: Path | None = None
    ) -> None:
        """With `preload`, it checks and readies all now, so that no later call waits for that or meets damage.

        Processes that name the same `shared` folder hold the model's large tables once.
        """
        self._run = FinishedRun(run, _LARGEST_COPY * (preload and not shared))
        self._catalogue: Any = None
        self._fresh_source: Any = None
        self._adopt(StoredModel(self._run, choose_device(device), shared=shared))
        if preload:
            self._run.model.verify()
            self._run.metrics()
            self.recommend(self.users[:1], 1, explain=True)

    def _adopt(self, model: StoredModel) -> None:
        self._model = model
        self._rulebook = Rulebook(model, self._catalogue)
        self._audiences = {new_only: Audiences(model, new_only) for new_only in (False, True)}
        self._fresh_log = None if self._fresh_source is None else FreshLog(model, self._fresh_source)

    def with_items(self, features: Any) -> "Recommender":
        """Returns one that also has the new items in that file or table, laid out like `data.item_features`."""
        wider = copy(self)
        wider._adopt(self._model.with_items(features))  # noqa: SLF001
        return wider

    def with_catalogue(self, catalogue: Any) -> "Recommender":
        """Returns one whose every list has that `catalogue`, which is read once, now."""
        other = copy(self)
        vars(other).update(_catalogue=catalogue, _rulebook=Rulebook(self._model, catalogue))
        return other

    def with_fresh(self, log: Any) -> "Recommender":
        """Returns one that knows the events of that log, which is read once, now. A request's own come after them."""
        other = copy(self)
        vars(other).update(_fresh_source=log, _fresh_log=FreshLog(self._model, log))
        return other

    def __repr__(self) -> str:
        verdict = self._run.metrics().get("comparison", {"verdict": "It has no verdict."})["verdict"]
        return f"Recommender {self.version} of {len(self.users):,} users and {len(self.items):,} items.\n{verdict}"

    def _repr_html_(self) -> str:
        title, verdict = map(html.escape, repr(self).split("\n", 1))
        return f"<p><b>{title}</b><br>{verdict}</p>"

    @property
    def version(self) -> str:
        """Tells this model from any other."""
        return self._run.version

    @property
    def age_seconds(self) -> float:
        """Since its training ended."""
        return time.time() - self._run.trained_at

    @property
    def users(self) -> pa.Array:
        return self._model.ids["user"]

    @property
    def items(self) -> pa.Array:
        return self._model.ids["item"]

    @property
    def embeddings(self) -> dict[str, torch.Tensor]:
        """The final vectors by node type, on the CPU.

        After a training on a DGL graph, the types and the order of the rows are the graph's. Otherwise the types are
        "user" and "item", and the rows follow `users` and `items`.
        """
        tables = {}
        for ntype in NODE_TYPES:
            ids = self._run.ids(ntype)
            rows = torch.from_numpy(self._run.model.embeddings.nodes(ntype).embedding.take(np.arange(len(ids))))
            name, count = self._run.summary.get("graph", {}).get(ntype, (ntype, None))
            if count:  # a forgotten user has left a gap, and a table of features may have added ids
                places = self._model.lookup[ntype].numbers(pa.array(np.arange(count)))
                rows = rows[places] * torch.from_numpy(places >= 0)[:, None]
            tables[name] = rows
        return tables

    @property
    def has_features(self) -> bool:
        return self._run.model.vocabulary is not None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return deepcopy(dict(self._run.metrics()))

    def _shape(self, rules: Rules) -> Shape:
        return (self._rulebook if rules.catalogue is None else Rulebook(self._model, rules.catalogue)).shape(rules)

    def _columns(self, page: Page, ntype: str = "item") -> dict[str, Any]:
        return {
            "rank": page.ranks.astype(np.int32),
            ntype: self._model.ids[ntype].take(page.items),
            "score": page.scores,
        }

    def _lists(self, ids: pa.Array, users: Users, request: Request, shape: Shape) -> pa.Table:
        model = self._model.for_lists(request.new_only)
        model = (
            model.exact
            if request.exact or shape.needs_all_scores or not model.ranks_by_index(shape.eligible)
            else model
        )
        if shape.needs_all_scores:
            page = shape.of_scores(model.all_scores(users))
        else:
            page = shape.of_lists(model.lists(users, shape.depth, shape.eligible))
        rows = page.rows
        sources = self._model.sources_of(users, rows, page.items)
        sources = sources if self.has_features else np.where(users.cold[rows], sources, MODEL)
        reasons = explanations(model, users, rows, page.items, self.items, page.boosts) if request.explain else {}
        return pa.table({"user": ids.take(rows), **self._columns(page), "source": SOURCES.take(sources), **reasons})

    def cold_users(self, users: Ids | None = None) -> pa.Array:
        """Returns those of `users`, or of all, that have neither training interactions nor attributes."""
        asked = QueryUsers(self._model, Request(users=users, allow_unknown=True))
        cold = np.flatnonzero(self._model.degree(asked.numbers) == 0)
        attributes = self._model.attributes(asked.numbers[cold])
        return asked.ids.take(cold if attributes is None else cold[np.diff(attributes.indptr) == 0])

    def recommend_batches(self, users: Ids | None = None, k: int = 20, **options: Any) -> Iterator[pa.Table]:
        """Returns the lists of `recommend` in tables of bounded size. A user's list is never split."""
        request = Request(users=users, k=k, **options)
        shape = self._shape(request)
        asked = QueryUsers(self._model, request, self._fresh_log)
        step = max(1, min(_LISTED_AT_A_TIME // max(1, min(shape.depth, len(shape.eligible))), _USERS_AT_A_TIME))
        blocks = (slice(start, start + step) for start in range(0, max(len(asked.ids), 1), step))
        return (self._lists(asked.ids[rows], asked[rows], request, shape) for rows in blocks)

    def recommend(self, users: Ids | None = None, k: int = 20, **options: Any) -> pa.Table:
        """Returns user, rank, item, score and source, for all users if none is given.

        No list holds a dislike, nor without `blend.repeats` an item that its user has, or with a target has bought.
        A user of whom nothing is known gets source "popular": the items with the most users, and their count as score.
        """
        return pa.concat_tables(self.recommend_batches(users, k, **options))

    def fold_in(self, history: Ids, k: int = 20, **options: Any) -> pa.Table:
        """Returns rank, item, score and source: a list for a new user who has had `history`, oldest first."""
        request = Request(users="", fresh={"": history}, k=k, **options)  # no user has the empty id
        asked = QueryUsers(self._model, request)
        if not (asked.fresh and asked.fresh.matrix.nnz):
            raise UserError("The run knows no item of that history. Check the ids, or ask for any unknown user's list.")
        return self._lists(asked.ids, asked[:], request, self._shape(request)).drop_columns("user")

    def score(
        self,
        users: Any,
        items: Ids | None = None,
        *,
        fresh: Any = None,
        attributes: Any = None,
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
        text, numbers = model.lookup["item"].find(items)
        if len(users) not in (1, len(numbers)):
            raise UserError(f"{len(users):,} users don't pair with {len(numbers):,} items. Give one, or one for each.")
        users = users * len(numbers) if len(users) == 1 else users
        of_pairs = QueryUsers(model, Request(users=users, allow_unknown=True)).ids
        distinct = of_pairs.dictionary_encode()
        scored = QueryUsers(
            model,
            Request(
                users=distinct.dictionary,
                fresh=fresh,
                attributes=attributes,
                explain=explain,
                allow_unknown=allow_unknown,
            ),
            self._fresh_log,
        )[:]

        known = numbers >= 0
        rows = distinct.indices.to_numpy()[known]
        scores = pa.array(pair_scores(model, scored, rows, numbers[known]))
        reasons = explanations(model, scored, rows, numbers[known], self.items) if explain else {}
        sources = np.full(len(numbers), UNKNOWN)
        sources[known] = model.sources_of(scored, rows, numbers[known])
        places = pa.array(np.cumsum(known) - 1, mask=~known)
        columns = {"user": of_pairs, "item": model.lookup["item"].as_stored(text, numbers)}
        columns |= {"score": scores.take(places), "source": SOURCES.take(sources)}
        return pa.table(columns | {name: column.take(places) for name, column in reasons.items()})

    def _known(self, items: Ids) -> np.ndarray:
        text, numbers = self._model.lookup["item"].find(items)
        if np.any(numbers < 0):
            unknown = text[int(np.argmin(numbers))].as_py()
            raise UserError(f"The run has no item {unknown!r}. Give its id as in the data.")
        return numbers

    def _of_trained_items(self, rules: Rules) -> Shape:
        shape = self._shape(rules)
        untrained = self._model.items.untrained
        return replace(shape, eligible=shape.eligible[~untrained[shape.eligible]]) if untrained.any() else shape

    def _popular(self, shape: Shape, without: Iterable[np.ndarray]) -> Page:
        """Returns the list of an unknown user, once for each array of items that it must not hold."""
        scores = self._model.fallback.scores
        return shape.of_scores(np.where(np.isin(self._model.all_items, some), -np.inf, scores) for some in without)

    def _is_trained(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= 0) & ~self._model.items.untrained[numbers]

    def _most_like(self, numbers: np.ndarray, shape: Shape) -> Page:
        model = self._model
        if len(numbers) > 1 and item_lists.knows_only_vectors(model) and not shape.needs_all_scores:
            themselves = Pairs.of_rows(np.arange(len(numbers) + 1), numbers, len(self.items))
            queries = Users.of(model.items.directions[torch.from_numpy(numbers)], themselves)
            return shape.of_lists(
                top_k([(1.0, DotProduct.of(model.items.directions))], queries, shape.depth, shape.eligible)
            )
        return shape.of_scores(item_lists.likeness(model, number) for number in numbers[:, None])

    def _of_items(self, page: Page, is_popular: bool) -> pa.Table:
        sources = np.full(len(page.items), POPULAR) if is_popular else self._model.sources[page.items]
        return pa.table(self._columns(page) | {"source": SOURCES.take(sources)})

    def similar(self, to: Ids, k: int = 20, **options: Any) -> pa.Table:
        """Returns query, rank, item, score and source: the other items most like each of `to`, by all terms.

        An item of which the model knows nothing gets the list of an unknown user, with the source "popular".
        """
        rules = Rules(k=k, **options)
        shape = self._of_trained_items(rules)
        index = self._model.lookup["item"]
        to = listed(to)
        numbers = known_items(self._model, to, "request", rules.allow_unknown)
        trained, new = (np.flatnonzero(self._is_trained(numbers) == is_trained) for is_trained in (True, False))
        alike = self._most_like(numbers[trained], shape)
        table = self._of_items(alike, is_popular=False)
        rows = trained[alike.rows]
        if len(new):
            popular = self._popular(shape, numbers[new, None])
            rows = np.concatenate([rows, new[popular.rows]])
            table = pa.concat_tables([table, self._of_items(popular, is_popular=True)]).take(
                rows.argsort(kind="stable")
            )
        return table.add_column(0, "query", index.as_stored(*index.find(to)).take(np.sort(rows)))

    def together(self, basket: Ids, k: int = 20, **options: Any) -> pa.Table:
        """Returns rank, item, score and source: one list of what is bought with those items, and none of themselves.

        If the model knows nothing of any of them, it is the list of an unknown user, with the source "popular".
        """
        rules = Rules(k=k, **options)
        shape = self._of_trained_items(rules)
        numbers = known_items(self._model, basket, "basket", rules.allow_unknown)
        if not len(trained := np.unique(numbers[self._is_trained(numbers)])):
            return self._of_items(self._popular(shape, [numbers]), is_popular=True)
        return self._of_items(shape.of_scores([item_lists.bought_with(self._model, trained)]), is_popular=False)

    def trending(self, k: int = 20, **options: Any) -> pa.Table:
        """Returns rank, item, score and source: the items by their recent count, or without times by their users."""
        page = self._shape(Rules(k=k, **options)).of_scores([self._model.recent_counts.copy()])
        return self._of_items(page, is_popular=True)

    def audience(self, items: Ids, k: int = 20, **options: Any) -> pa.Table:
        """Returns query, rank, user and score: for each of `items`, the users to tell about it."""
        asked = ForUsers(k=k, **options)
        numbers = self._known(items)
        blocks = (numbers[start : start + ITEMS_AT_A_TIME] for start in range(0, len(numbers), ITEMS_AT_A_TIME))
        rows = (row for block in blocks for row in self._audiences[asked.new_only].scores(block))
        page = Shape(asked.k, asked.offset, np.arange(len(self.users))).of_scores(rows)
        return pa.table({"query": self.items.take(numbers[page.rows]), **self._columns(page, "user")})

    def export(self, out: str | Location, *, force: bool = False) -> None:
        """Writes Parquet files from which the lists can be made."""
        export(self._model, location(out), force)
