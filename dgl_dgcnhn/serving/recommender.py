"""A trained run, ready to answer under the user's own ids. Needs no DGL."""

import logging
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array

from dgl_dgcnhn.distributed.world import choose_device
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.ranking.scorers import DotProduct, Users
from dgl_dgcnhn.ranking.topk import Lists, top_k
from dgl_dgcnhn.serving.export import export
from dgl_dgcnhn.serving.fold_in import FoldIn
from dgl_dgcnhn.serving.served import Ids, Served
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
        return np.unique(numbers[numbers >= 0])

    def _eligible(self, k: int, items: Ids | None, exclude_items: Ids | None) -> np.ndarray:
        """The numbers of the items that may be in a list."""
        if k < 1:
            raise UserError(f"k can't be {k}. Ask for at least 1 item.")
        numbers = np.arange(len(self._served.ids["item"])) if items is None else self._known_items(items, "allow-list")
        if exclude_items is not None:
            numbers = np.setdiff1d(numbers, self._known_items(exclude_items, "block-list"), assume_unique=True)
        if not len(numbers):
            raise UserError("The allow-list and block-list leave no item of this run. Check their ids, one a line.")
        return numbers

    def _columns(self, top: Lists) -> tuple[np.ndarray, dict[str, Any]]:
        """The query row of each listed item, and the columns rank, item and score."""
        items = top.items.cpu().numpy()
        row, place = np.nonzero(items >= 0)
        scores = top.scores.cpu().numpy()[row, place]
        return row, {
            "rank": (place + 1).astype(np.int32),
            "item": self._served.ids["item"].take(items[row, place]),
            "score": scores,
        }

    def _only(self, rows: np.ndarray, items: np.ndarray, count: int) -> csr_array:
        return csr_array((np.ones(len(items), bool), (rows, items)), shape=(count, len(self._served.ids["item"])))

    def _users(self, users: Ids | None) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Their ids and numbers, and which of them training learned nothing about."""
        known = self._served.ids["user"]
        if users is None:
            ids, numbers = known, np.arange(len(known))
        else:
            ids, numbers = self._served.find("user", users)
            if pa.types.is_integer(known.type) and all(
                pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,17})$").to_numpy(False) | (numbers >= 0)
            ):
                ids = ids.cast(known.type)
        return ids, numbers, self._served.degree(numbers) == 0

    def _batches(
        self, ids: pa.Array, numbers: np.ndarray, cold: np.ndarray, k: int, items: Ids | None, exclude_items: Ids | None
    ) -> Iterator[pa.Table]:
        eligible = self._eligible(k, items, exclude_items)
        step = max(1, min(_LISTED_AT_A_TIME // min(k, len(eligible)), 2**14))
        for start in range(0, max(len(ids), 1), step):
            batch, is_cold = numbers[start : start + step], cold[start : start + step]
            users = self._served.users(batch)
            row, columns = self._columns(self._served.ranker.lists(users, is_cold, k, eligible))
            source = pc.if_else(pa.array(is_cold[row]), "popular", "model")
            yield pa.table({"user": ids.take(start + row), **columns, "source": source})

    def cold_users(self, users: Ids | None = None) -> pa.Array:
        """Those of `users`, or of all, that had no training interactions and so get popular items."""
        ids, _, cold = self._users(users)
        return ids.filter(cold)

    def recommend_batches(
        self, users: Ids | None = None, k: int = 20, *, items: Ids | None = None, exclude_items: Ids | None = None
    ) -> Iterator[pa.Table]:
        """As `recommend`, in tables of bounded size. A user's list is never split."""
        return self._batches(*self._users(users), k, items, exclude_items)

    def recommend(
        self, users: Ids | None = None, k: int = 20, *, items: Ids | None = None, exclude_items: Ids | None = None
    ) -> pa.Table:
        """user, rank, item, score, source; for all users if none is given. No list holds a train or validation item.

        A user without training interactions gets source "popular": the items with the most, and their count as score.
        """
        return pa.concat_tables(self.recommend_batches(users, k, items=items, exclude_items=exclude_items))

    def similar(self, to: Ids, k: int = 20, *, items: Ids | None = None, exclude_items: Ids | None = None) -> pa.Table:
        """query, rank, item, score: the other items nearest to each of `to`, by cosine."""
        text, numbers = self._served.find("item", to)
        if np.any(numbers < 0):
            raise UserError(
                f"The run has no item {text[int(np.argmin(numbers))].as_py()!r}. Give its id as in the data."
            )
        eligible, directions = self._eligible(k, items, exclude_items), F.normalize(self._served.item_vectors)
        themselves = self._only(np.arange(len(numbers)), numbers, len(numbers))
        queries = Users(directions[torch.from_numpy(numbers)], themselves)
        row, columns = self._columns(top_k(DotProduct.of(directions), queries, k, eligible))
        return pa.table({"query": self._served.ids["item"].take(numbers[row]), **columns})

    def fold_in(
        self, history: Ids, k: int = 20, *, items: Ids | None = None, exclude_items: Ids | None = None
    ) -> pa.Table:
        """rank, item, score: a list for a new user who has interacted with `history`, without retraining."""
        liked = self._known_items(history, "history")
        if not len(liked):
            raise UserError("The run knows no item of that history. Check the ids, or ask for any unknown user's list.")
        eligible = self._eligible(k, items, exclude_items)
        user = Users(self._folder_in.embed(liked).to(self._served.device), self._only(np.zeros_like(liked), liked, 1))
        return pa.table(self._columns(top_k(self._served.ranker.scorer, user, k, eligible))[1])

    def export(self, out: str | Path, *, force: bool = False) -> None:
        """Writes users.parquet and items.parquet, and for a blend all else that is needed to repeat its ranking."""
        export(self._served, Path(out), force)
