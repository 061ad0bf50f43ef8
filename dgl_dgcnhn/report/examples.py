"""A few users' histories beside their lists."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.store.published import FinishedRun

_QUANTILES = (0.25, 0.6, 0.9)  # of the users' degrees
_SHOWN = 10


@dataclass(frozen=True)
class Example:
    """Ids are text."""

    user: str
    items: int
    history: list[str]  # a sample, if it is long
    listed: list[str]


def examples(run: FinishedRun) -> list[Example]:
    model = Model(run, torch.device("cpu"))
    degree = model.degree(np.arange(len(model.ids["user"])))
    by_degree = np.argsort(degree, kind="stable")[np.sum(degree == 0) :]
    numbers = np.array(list(dict.fromkeys(by_degree[int(share * len(by_degree))] for share in _QUANTILES)))
    users = model.users(numbers)
    rng = np.random.default_rng(0)
    lists = model.blend.lists(users, _SHOWN).items.numpy()

    def text(ntype: str, some: np.ndarray) -> list[str]:
        return model.ids[ntype].take(some).cast(pa.large_string()).to_pylist()

    histories = np.split(users.history.matrix.indices, users.history.matrix.indptr[1:-1])
    return [
        Example(user, len(history), text("item", rng.permutation(history)[:_SHOWN]), text("item", listed[listed >= 0]))
        for user, history, listed in zip(text("user", numbers), histories, lists, strict=True)
    ]
