"""A few users' histories beside their lists, and a few items beside those like them."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from dgl_dgcnhn.recommender.lists.item_lists import likeness
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.validation.topk import best_of

_QUANTILES = (0.25, 0.6, 0.9)  # of the users' degrees
_ITEM_QUANTILES = (0.999, 0.98, 0.9, 0.7)
_SHOWN = 10


@dataclass(frozen=True)
class Example:
    """Ids are text."""

    user: str
    items: int
    history: list[str]  # a sample, if it is long
    listed: list[str]


def _as_text(model: StoredModel, ntype: str, numbers: np.ndarray) -> list[str]:
    return model.ids[ntype].take(numbers).cast(pa.large_string()).to_pylist()


def similar_items(run: FinishedRun) -> dict[str, list[str]]:
    """Returns the items that are most like a few, from popular to less so."""
    model = StoredModel(run, torch.device("cpu"))
    degree = model.items.degree
    by_degree = np.argsort(degree, kind="stable")[np.sum(degree == 0) :]
    found = {}
    for number in (by_degree[[int(share * len(by_degree))]] for share in _ITEM_QUANTILES):
        scores = np.where(model.items.untrained, -np.inf, likeness(model, number))
        found[_as_text(model, "item", number)[0]] = _as_text(model, "item", best_of(scores, _SHOWN // 2))
    return found


def examples(run: FinishedRun) -> list[Example]:
    model = StoredModel(run, torch.device("cpu"))
    degree = model.degree(np.arange(len(model.ids["user"])))
    by_degree = np.argsort(degree, kind="stable")[np.sum(degree == 0) :]
    numbers = np.array(list(dict.fromkeys(by_degree[int(share * len(by_degree))] for share in _QUANTILES)))
    users = model.users(numbers)
    rng = np.random.default_rng(0)
    lists = model.lists(users, _SHOWN).items.numpy()

    text = partial(_as_text, model)
    histories = np.split(users.history.matrix.indices, users.history.matrix.indptr[1:-1])
    return [
        Example(user, len(history), text("item", rng.permutation(history)[:_SHOWN]), text("item", listed[listed >= 0]))
        for user, history, listed in zip(text("user", numbers), histories, lists, strict=True)
    ]
