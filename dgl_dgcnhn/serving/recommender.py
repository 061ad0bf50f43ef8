"""A trained run, ready to answer under the user's own ids. Needs no DGL."""

import logging
from collections.abc import Iterator
from copy import copy, deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F

from dgl_dgcnhn.data.ids import WHOLE_NUMBER
from dgl_dgcnhn.distributed.world import choose_device
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.scorers import DotProduct, Users
from dgl_dgcnhn.ranking.topk import Lists, top_k
from dgl_dgcnhn.serving.export import export
from dgl_dgcnhn.serving.fold_in import FoldIn
from dgl_dgcnhn.serving.served import Ids, Served
from dgl_dgcnhn.store.pairs import COUNTS, Pairs
from dgl_dgcnhn.store.published import FinishedRun

log = logging.getLogger(__name__)

_LISTED_AT_A_TIME = 2**18


class Recommender:
    """Ids may be given in any form that training accepts. They come back in the type that the training data had.

    `items` and `exclude_items` are an allow-list and a block-list, applied before the top k. Lists are Arrow tables,
    best first, and shorter than k if too few items are eligible.
    """

    def __init__(self, run: str | Path, device: str = "auto") -> None:
        self._run = FinishedRun(run)
        self._served = Served(self._run, choose_device(device))

    def with_items(self, features: Any) -> "Recommender":
        """One that also has the new items in that file, table or DataFrame, laid out like `data.item_features`."""
        wider = copy(self)
        wider._served = self._served.with_items(features)  # noqa: SLF001
        return wider

    @property
    def has_features(self) -> bool:
        """Whether it can list items from their features alone."""
        return self._run.model.vocabulary is not None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return deepcopy(dict(self._run.metrics()))

    @cached_property
    def _folder_in(self) -> FoldIn:
        return FoldIn(self._run.model)

    def _known_items(self, ids: Ids, what: str) -> np.ndarray:
        text, numbers = self._served.find("item", ids)
        if unknown := int(np.sum(numbers < 0)):
            example = text[int(np.argmin(numbers))].as_py()
            log.warning(
                "Warning: %d of %d ids in the %s are not in the run, such as %r.", unknown, len(text), what, example
            )
        return np.sort(numbers[numbers >= 0])

    def _eligible(self, k: int, items: Ids | None, exclude_items: Ids | None) -> np.ndarray:
        """The numbers of the items that may be in a list."""
        if k < 1:
            raise UserError(f"k can't be {k}. Ask for at least 1 item.")
        numbers = self._served.all_items if items is None else np.unique(self._known_items(items, "allow-list"))
        if exclude_items is not None:
            numbers = numbers[~np.isin(numbers, self._known_items(exclude_items, "block-list"))]
        if not len(numbers):
            raise UserError("The allow-list and block-list leave no item of this run. Check their ids, one a line.")
        return numbers

    def _columns(self, top: Lists) -> tuple[np.ndarray, dict[str, Any]]:
        """The query row of each listed item, and the columns rank, item, score and, given features, source."""
        items = top.items.cpu().numpy()
        row, place = np.nonzero(items >= 0)
        scores = top.scores.cpu().numpy()[row, place]
        listed = items[row, place]
        columns = {"rank": (place + 1).astype(np.int32), "item": self._served.ids["item"].take(listed), "score": scores}
        return row, columns | ({"source": self._served.sources(listed)} if self.has_features else {})

    def _users(self, users: Ids | None) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Their ids and numbers, and which of them training learned nothing about."""
        known = self._served.ids["user"]
        if users is None:
            ids, numbers = known, np.arange(len(known))
        else:
            ids, numbers = self._served.find("user", users)
            if pa.types.is_integer(known.type) and all(
                pc.match_substring_regex(ids, WHOLE_NUMBER).to_numpy(False) | (numbers >= 0)
            ):
                ids = ids.cast(known.type)
        return ids, numbers, self._served.degree(numbers) == 0

    def _batches(
        self, ids: pa.Array, numbers: np.ndarray, cold: np.ndarray, k: int, eligible: np.ndarray, new_only: bool
    ) -> Iterator[pa.Table]:
        step = max(1, min(_LISTED_AT_A_TIME // min(k, len(eligible)), 2**14))
        for start in range(0, max(len(ids), 1), step):
            batch, is_cold = numbers[start : start + step], cold[start : start + step]
            users = self._served.users(batch, new_only)
            row, columns = self._columns(self._served.ranker.lists(users, is_cold, k, eligible))
            source = pc.if_else(pa.array(is_cold[row]), "popular", columns.pop("source", "model"))
            yield pa.table({"user": ids.take(start + row), **columns, "source": source})

    def cold_users(self, users: Ids | None = None) -> pa.Array:
        """Those of `users`, or of all, that had no training interactions and so get popular items."""
        ids, _, cold = self._users(users)
        return ids.filter(cold)

    def recommend_batches(
        self,
        users: Ids | None = None,
        k: int = 20,
        *,
        items: Ids | None = None,
        exclude_items: Ids | None = None,
        new_only: bool = False,
    ) -> Iterator[pa.Table]:
        """As `recommend`, in tables of bounded size. A user's list is never split."""
        return self._batches(*self._users(users), k, self._eligible(k, items, exclude_items), new_only)

    def recommend(
        self,
        users: Ids | None = None,
        k: int = 20,
        *,
        items: Ids | None = None,
        exclude_items: Ids | None = None,
        new_only: bool = False,
    ) -> pa.Table:
        """user, rank, item, score, source; for all users if none is given.

        No list holds a train or validation item, unless the run has `blend.repeats` and `new_only` is false.
        A user without training interactions gets source "popular": the items with the most, and their count as score.
        """
        return pa.concat_tables(
            self.recommend_batches(users, k, items=items, exclude_items=exclude_items, new_only=new_only)
        )

    def similar(self, to: Ids, k: int = 20, *, items: Ids | None = None, exclude_items: Ids | None = None) -> pa.Table:
        """query, rank, item, score: the other items nearest to each of `to`, by cosine."""
        text, numbers = self._served.find("item", to)
        if np.any(numbers < 0):
            raise UserError(
                f"The run has no item {text[int(np.argmin(numbers))].as_py()!r}. Give its id as in the data."
            )
        eligible, directions = self._eligible(k, items, exclude_items), F.normalize(self._served.item_vectors)
        themselves = Pairs.of_rows(np.arange(len(numbers) + 1), numbers, len(directions))
        queries = Users.of(directions[torch.from_numpy(numbers)], themselves)
        row, columns = self._columns(top_k(DotProduct.of(directions), queries, k, eligible))
        return pa.table({"query": self._served.ids["item"].take(numbers[row]), **columns})

    def fold_in(
        self,
        history: Ids,
        k: int = 20,
        *,
        items: Ids | None = None,
        exclude_items: Ids | None = None,
        new_only: bool = False,
    ) -> pa.Table:
        """rank, item, score: a list for a new user who has interacted with `history`, without retraining."""
        liked, counts = np.unique(self._known_items(history, "history"), return_counts=True)
        if not len(liked):
            raise UserError("The run knows no item of that history. Check the ids, or ask for any unknown user's list.")
        eligible = self._eligible(k, items, exclude_items)
        served = self._served
        if len(trained := liked[~served.facts.new[liked]]):
            vector = self._folder_in.embed(trained).to(served.device)
        else:
            vector = served.item_vectors[torch.from_numpy(liked)].mean(0, keepdim=True)
        had = Pairs.of_rows(np.array([0, len(liked)]), liked, len(served.all_items), {COUNTS: counts})
        user = Users.of(vector, had, self._run.config.blend.repeats and not new_only)
        return pa.table(self._columns(top_k(self._served.ranker.scorer, user, k, eligible))[1])

    def export(self, out: str | Path, *, force: bool = False) -> None:
        """Writes users.parquet and items.parquet, and for a blend all else that is needed to repeat its ranking."""
        export(self._served, Path(out), force)
