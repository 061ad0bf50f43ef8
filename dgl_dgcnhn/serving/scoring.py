"""The scores of given pairs, and what they are made of."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from dgl_dgcnhn.ranking.scorers import DotProduct, Scorer, Users
from dgl_dgcnhn.serving.audience import Audience
from dgl_dgcnhn.serving.served import Served

MOST_REASONS = 3
COLD = "cold"  # the share that is a cold user's whole score
_USERS_AT_A_TIME, _ITEMS_AT_A_TIME = 256, 2**14
_PARTS_AT_A_TIME = 2**22  # items of a history times the items that they explain


def _runs(rows: np.ndarray, width: int, most: int = _ITEMS_AT_A_TIME) -> Iterator[tuple[int, np.ndarray]]:
    """For each `width` consecutive rows that have pairs: the first of them, and their pairs' places."""
    order = np.argsort(rows, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(rows[order] // width)) + 1) if len(rows) else ():
        for start in range(0, len(places), most):
            yield rows[places[0]] // width * width, places[start : start + most]


def _scores(scorer: Scorer, users: Users, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(rows), np.float32)
    for first, places in _runs(rows, _USERS_AT_A_TIME):
        some, (block, columns) = users[first : first + _USERS_AT_A_TIME], np.unique(items[places], return_inverse=True)
        scorer.against(block)(some, out := some.vectors.new_zeros(len(some), len(block)), 1.0)
        scores[places] = out.cpu().numpy()[rows[places] - first, columns]
    return scores


def pair_scores(served: Served, audience: Audience, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Those by which lists are ranked. `rows` are the audience's."""
    ours, theirs = (_scores(x, audience.users, rows, items) for x in (served.ranker.scorer, served.ranker.fallback))
    return np.where(audience.cold[rows], theirs, ours)


def _by_source(served: Served, audience: Audience, row: int, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The user's history, and [history, items]: what each item of it adds to each score."""
    user = audience.users[row : row + 1]
    history = user.history.matrix.indices
    added = np.zeros((len(history), len(items)), np.float32)
    for weight, term in served.terms.values() if not audience.cold[row] else ():
        if isinstance(term, DotProduct):
            sources, parts = audience.vector_by_item(row)
            vectors = served.item_vectors[torch.from_numpy(items)].cpu().numpy()
            added[np.searchsorted(history, sources)] += weight * parts @ vectors.T
        else:
            added += weight * term.by_source(user, items)
    return history, added


def explanations(served: Served, audience: Audience, rows: np.ndarray, items: np.ndarray) -> dict[str, pa.Array]:
    """`shares`, which add up to each score, and `because`: the user's own items that added most, with how much."""
    cold, users = audience.cold[rows], audience.users
    shares = {name: weight * _scores(term, users, rows, items) * ~cold for name, (weight, term) in served.terms.items()}
    shares[COLD] = _scores(served.ranker.fallback, users, rows, items) * cold
    reasons, amounts = np.zeros((len(rows), MOST_REASONS), np.int64), np.zeros((len(rows), MOST_REASONS), np.float32)
    longest = int(users.history.sizes.max(initial=1))
    for row, places in _runs(rows, 1, max(1, _PARTS_AT_A_TIME // longest)):
        history, added = _by_source(served, audience, row, items[places])
        best = np.argsort(-added, 0, kind="stable")[:MOST_REASONS]
        reasons[places, : len(best)], amounts[places, : len(best)] = (
            history[best].T,
            np.take_along_axis(added, best, 0).T,
        )
    helped = amounts > 0
    because = pa.StructArray.from_arrays([served.ids["item"].take(reasons[helped]), amounts[helped]], ["item", "added"])
    return {
        "shares": pa.StructArray.from_arrays(list(shares.values()), list(shares)),
        "because": pa.ListArray.from_arrays(np.concatenate([[0], helped.sum(1).cumsum()]).astype(np.int32), because),
    }
