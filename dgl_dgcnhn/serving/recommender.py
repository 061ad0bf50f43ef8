"""A trained run, ready to answer under the user's own ids. Needs no DGL."""

import logging
from collections.abc import Iterator
from copy import copy, deepcopy
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import pyarrow as pa
import torch

from dgl_dgcnhn.distributed.devices import choose_device
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.scorers import DotProduct, Users
from dgl_dgcnhn.ranking.topk import Lists, Ranker, top_k_of_one
from dgl_dgcnhn.serving.audience import Audience, by_user, read_pairs
from dgl_dgcnhn.serving.export import export
from dgl_dgcnhn.serving.filters import Filters, Where, known_items
from dgl_dgcnhn.serving.lookup import Ids, listed
from dgl_dgcnhn.serving.scoring import explanations, pair_scores
from dgl_dgcnhn.serving.served import MODEL, POPULAR, SOURCES, UNKNOWN, Served
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun

log = logging.getLogger(__name__)

_LISTED_AT_A_TIME, _USERS_AT_A_TIME = 2**18, 2**14
_SHORT_ALLOW_LIST = 1 / 16  # of the items: it is quicker to gather those than to score all
_LARGEST_COPY = 2**28  # bytes of a file that `preload` holds in memory, and doesn't map


class Filtering(TypedDict, total=False):
    """Applied before the top k."""

    items: Ids | None  # an allow-list
    exclude_items: Ids | None  # a block-list
    where: Where | None


class Listing(Filtering, total=False):
    new_only: bool  # under blend.repeats, leave out what the user has
    explain: bool  # add the columns `shares` and `because`


class Asking(Listing, total=False):
    """Each is anything that `train` takes as raw data, or a dict of each user's items."""

    fresh: Any  # events since training
    exclude: Any  # pairs that no list may hold


def _check(options: Any, kind: Any) -> None:
    if unknown := options.keys() - kind.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")


class Recommender:
    """Ids may be given in any form that training accepts. They come back in the type that the training data had.

    Lists are Arrow tables, best first, and shorter than k if too few items are eligible. Threads may share one.
    """

    def __init__(self, run: str | Path, device: str = "auto", preload: bool = False) -> None:
        """With `preload`, it checks and readies all now, so that no later call waits for that or meets damage."""
        self._run = FinishedRun(run, _LARGEST_COPY * preload)
        self._adopt(Served(self._run, choose_device(device)))
        if preload:
            self._run.model.verify()
            self._run.metrics()
            self.recommend(self._served.ids["user"][:1], 1, explain=True)

    def _adopt(self, served: Served) -> None:
        self._served, self._filters = served, Filters(served)

    def with_items(self, features: Any) -> "Recommender":
        """One that also has the new items in that file, table or DataFrame, laid out like `data.item_features`."""
        (wider := copy(self))._adopt(self._served.with_items(features))  # noqa: SLF001
        return wider

    @property
    def version(self) -> str:
        """Tells this model from any other."""
        return self._run.version

    @property
    def users(self) -> pa.Array:
        return self._served.ids["user"]

    @property
    def items(self) -> pa.Array:
        return self._served.ids["item"]

    @property
    def has_features(self) -> bool:
        return self._run.model.vocabulary is not None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return deepcopy(dict(self._run.metrics()))

    def _eligible(self, k: int, options: Filtering) -> np.ndarray:
        return self._filters.eligible(k, options.get("items"), options.get("exclude_items"), options.get("where"))

    def _users(self, users: Ids | None) -> tuple[pa.Array, np.ndarray]:
        if users is None:
            return self.users, np.arange(len(self.users))
        text, numbers = (lookup := self._served.lookup["user"]).find(users)
        return lookup.as_stored(text, numbers), numbers

    def _by_user(self, users: pa.Array, data: Any, as_events: bool) -> Pairs | None:
        if data is None:
            return None
        pairs = read_pairs(data, self._run, as_events)
        items = known_items(self._served, pairs["item"], "history" if as_events else "exclusions")
        return by_user(self._served, users, pairs, items)

    def _ranked(self, ranker: Ranker, users: Users, cold: np.ndarray, k: int, eligible: np.ndarray) -> Lists:
        if len(users) == 1 and len(eligible) > _SHORT_ALLOW_LIST * len(self.items):
            return top_k_of_one(ranker.fallback if cold[0] else ranker.scorer, users, k, eligible)
        return ranker.lists(users, cold, k, eligible)

    def _columns(self, top: Lists) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """The query row and the number of each listed item, and the columns rank, item and score."""
        row, place = np.nonzero((items := top.items.cpu().numpy()) >= 0)
        items, scores = items[row, place], top.scores.cpu().numpy()[row, place]
        return row, items, {"rank": (place + 1).astype(np.int32), "item": self.items.take(items), "score": scores}

    def _lists(self, ids: pa.Array, audience: Audience, k: int, eligible: np.ndarray, explain: bool) -> pa.Table:
        served = self._served
        row, items, columns = self._columns(self._ranked(served.ranker, audience.users, audience.cold, k, eligible))
        sources = np.where(audience.cold[row], POPULAR, served.sources[items] if self.has_features else MODEL)
        columns = {"user": ids.take(row), **columns, "source": SOURCES.take(sources)}
        return pa.table(columns | (explanations(served, audience, row, items) if explain else {}))

    def cold_users(self, users: Ids | None = None) -> pa.Array:
        """Those of `users`, or of all, that had no training interactions and so get popular items."""
        ids, numbers = self._users(users)
        return ids.filter(self._served.degree(numbers) == 0)

    def recommend_batches(self, users: Ids | None = None, k: int = 20, **options: Unpack[Asking]) -> Iterator[pa.Table]:
        """As `recommend`, in tables of bounded size. A user's list is never split."""
        _check(options, Asking)
        (ids, numbers), eligible = self._users(users), self._eligible(k, options)
        fresh, excluded = (
            self._by_user(ids, options.get("fresh"), True),
            self._by_user(ids, options.get("exclude"), False),
        )
        step = max(1, min(_LISTED_AT_A_TIME // max(1, min(k, len(eligible))), _USERS_AT_A_TIME))

        def lists(some: slice) -> pa.Table:
            theirs = fresh and fresh[some], excluded and excluded[some]
            audience = Audience(self._served, numbers[some], *theirs, options.get("new_only", False))
            return self._lists(ids[some], audience, k, eligible, options.get("explain", False))

        return (lists(slice(start, start + step)) for start in range(0, max(len(ids), 1), step))

    def recommend(self, users: Ids | None = None, k: int = 20, **options: Unpack[Asking]) -> pa.Table:
        """user, rank, item, score, source; for all users if none is given.

        No list holds a dislike, nor without `blend.repeats` an item that its user has. A user of whom nothing is
        known gets source "popular": the items with the most interactions, and their count as score.
        """
        return pa.concat_tables(self.recommend_batches(users, k, **options))

    def fold_in(self, history: Ids, k: int = 20, **options: Unpack[Listing]) -> pa.Table:
        """rank, item, score: a list for a new user who has interacted with `history`, without retraining."""
        _check(options, Listing)
        nobody = pa.array([""])
        fresh = self._by_user(nobody, {"": history}, True)
        if not (fresh and fresh.matrix.nnz):
            raise UserError("The run knows no item of that history. Check the ids, or ask for any unknown user's list.")
        audience = Audience(self._served, np.array([-1]), fresh, None, options.get("new_only", False))
        table = self._lists(nobody, audience, k, self._eligible(k, options), options.get("explain", False))
        return table.drop_columns(["user", *["source"] * (not self.has_features and not audience.cold[0])])

    def score(self, users: Any, items: Ids | None = None, *, fresh: Any = None, explain: bool = False) -> pa.Table:
        """user, item, score, source, for each pair in turn.

        One user stands for all of `items`. Without `items`, the first argument holds the pairs, as `exclude` does.
        A score is the one that ranks lists, also for an item that the user has. An unknown item's is missing.
        """
        if items is None:
            users, items = itemgetter("user", "item")(read_pairs(users, self._run, False))
        served, users, (text, numbers) = self._served, listed(users), self._served.lookup["item"].find(items)
        if len(users) not in (1, len(numbers)):
            raise UserError(f"{len(users):,} users don't pair with {len(numbers):,} items. Give one, or one for each.")
        encoded = self._users(users * len(numbers) if len(users) == 1 else users)[0].dictionary_encode()
        (ids, of_users), known = self._users(encoded.dictionary), np.flatnonzero(numbers >= 0)
        audience = Audience(served, of_users, self._by_user(ids, fresh, True))
        rows, found = encoded.indices.to_numpy()[known], numbers[known]
        sources = np.full(len(numbers), UNKNOWN)
        sources[known] = np.where(audience.cold[rows], POPULAR, served.sources[found])
        places = pa.array(np.cumsum(numbers >= 0) - 1, mask=numbers < 0)
        columns = {"user": encoded.dictionary_decode(), "item": served.lookup["item"].as_stored(text, numbers)}
        columns |= {
            "score": pa.array(pair_scores(served, audience, rows, found)).take(places),
            "source": SOURCES.take(sources),
        }
        reasons = explanations(served, audience, rows, found) if explain else {}
        return pa.table(columns | {name: column.take(places) for name, column in reasons.items()})

    def similar(self, to: Ids, k: int = 20, **options: Unpack[Filtering]) -> pa.Table:
        """query, rank, item, score: the other items nearest to each of `to`, by cosine. Untrained items have none."""
        _check(options, Filtering)
        served, (text, numbers) = self._served, self._served.lookup["item"].find(to)
        if np.any(numbers < 0):
            raise UserError(
                f"The run has no item {text[int(np.argmin(numbers))].as_py()!r}. Give its id as in the data."
            )
        untrained, eligible = served.facts.untrained, self._eligible(k, options)
        if len(empty := text.filter(untrained[numbers])):
            log.warning("Warning: nothing is similar to %d untrained items, such as %r.", len(empty), empty[0].as_py())
        numbers, nearness = numbers[~untrained[numbers]], DotProduct.of(served.directions)
        themselves = Pairs.of_rows(np.arange(len(numbers) + 1), numbers, len(self.items))
        queries, none = Users.of(served.directions[torch.from_numpy(numbers)], themselves), np.zeros(len(numbers), bool)
        row, items, columns = self._columns(
            self._ranked(Ranker(nearness, nearness), queries, none, k, eligible[~untrained[eligible]])
        )
        marks = {"source": SOURCES.take(served.sources[items])} if self.has_features else {}
        return pa.table({"query": self.items.take(numbers[row]), **columns, **marks})

    def export(self, out: str | Path, *, force: bool = False) -> None:
        """Writes users.parquet and items.parquet, and for a blend all else that is needed to repeat its ranking."""
        export(self._served, Path(out), force)
