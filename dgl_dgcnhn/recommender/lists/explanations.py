"""The scores of given pairs, and what they are made of. A pair is a row of the users, and an item."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.data.event_types import Kind, kind_of
from dgl_dgcnhn.data.pairs import CART, SAVE, TARGET, VIEW, Pairs, picked
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.trainer.validation.scorers import Users, summed
from dgl_dgcnhn.trainer.validation.topk import WeightedSum

MOST_REASONS = 3
COLD = "cold"  # the share that is a cold user's whole score
_USERS_AT_A_TIME = 256
_ITEMS_AT_A_TIME = 2**14
_PARTS_AT_A_TIME = 2**22  # items of a history times the items that they explain


def _blocks(rows: np.ndarray, users: int, pairs: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields blocks of at most that many consecutive users and pairs: the first row, and the pairs' places."""
    if not len(rows):
        return
    order = np.argsort(rows, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(rows[order] // users)) + 1):
        for start in range(0, len(places), pairs):
            yield rows[places[0]] // users * users, places[start : start + pairs]


def _scores(terms: WeightedSum, users: Users, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(rows), np.float32)
    for first, places in _blocks(rows, _USERS_AT_A_TIME, _ITEMS_AT_A_TIME):
        some = users[first : first + _USERS_AT_A_TIME]
        block, columns = np.unique(items[places], return_inverse=True)
        out = summed(((weight, scorer.against(block)) for weight, scorer in terms), some, len(block))
        scores[places] = out.cpu().numpy()[rows[places] - first, columns]
    return scores


def _of_the_cold(model: Model, users: Users, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    cold = users.cold[rows]
    scores = np.zeros(len(rows), np.float32)
    scores[cold] = _scores(model.for_the_cold, users, rows[cold], items[cold])
    return scores


def _of_the_ranker(model: Model, users: Users, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    return picked(model.reranked(users).shifts(users.hidden.shape[1]), rows, items)


def pair_scores(model: Model, users: Users, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Returns the scores by which lists are ranked."""
    scores = _scores(model.personal, users, rows, items) * ~users.cold[rows] + _of_the_cold(model, users, rows, items)
    return scores + _of_the_ranker(model, users, rows, items) if model.ranker else scores


def _reasons(model: Model, users: Users, rows: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two of [pairs, MOST_REASONS]: the user's own items that added most to a score, and how much."""
    reasons = np.zeros((len(rows), MOST_REASONS), np.int64)
    amounts = np.zeros((len(rows), MOST_REASONS), np.float32)
    longest = int(users.history.sizes.max(initial=1))
    for row, places in _blocks(rows, 1, max(1, _PARTS_AT_A_TIME // longest)):
        if users.cold[row]:
            continue
        history = users.history.items_of(row)
        block, columns = np.unique(items[places], return_inverse=True)
        added = np.zeros((len(history), len(block)), np.float32)
        for weight, scorer in model.terms.values():
            added += weight * scorer.by_source(users, row, block)
        best = np.argsort(-added, 0, kind="stable")[:MOST_REASONS]
        reasons[places, : len(best)] = history[best].T[columns]
        amounts[places, : len(best)] = np.take_along_axis(added, best, 0).T[columns]
    return reasons, amounts


def _states(history: Pairs, target: str, rows: np.ndarray, items: np.ndarray) -> pa.Array:
    """Returns in words how far the user has gone with each of its items."""
    masks = {
        "in your cart": history.is_open(CART),
        "saved": history.is_open(SAVE),
        "bought" if kind_of(target) == Kind.ORDER else target: history.has(TARGET),
        "viewed": history.has(VIEW),
        "in your history": np.ones(history.matrix.nnz, bool),
    }
    return pa.array(list(masks)).take(np.argmax(list(masks.values()), 0)[history.entries(rows, items)])


def explanations(
    model: Model,
    users: Users,
    rows: np.ndarray,
    items: np.ndarray,
    item_ids: pa.Array,
    boosts: np.ndarray | None = None,
) -> dict[str, pa.Array]:
    """Returns `shares`, which add up to each score, and `because`: the user's own items that added most."""
    cold = users.cold[rows]
    shares = {name: _scores([term], users, rows, items) * ~cold for name, term in model.terms.items()}
    shares[COLD] = _of_the_cold(model, users, rows, items)
    if model.ranker:
        shares["ranker"] = _of_the_ranker(model, users, rows, items)
    if boosts is not None:
        shares["boost"] = boosts
    reasons, amounts = _reasons(model, users, rows, items)
    helped = amounts > 0
    fields = {"item": item_ids.take(reasons[helped]), "added": amounts[helped]}
    if target := model.config.data.target_event:
        fields["state"] = _states(users.history, target, rows.repeat(helped.sum(1)), reasons[helped])
    because = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return {
        "shares": pa.StructArray.from_arrays(list(shares.values()), list(shares)),
        "because": pa.ListArray.from_arrays(np.concatenate([[0], helped.sum(1).cumsum()]).astype(np.int32), because),
    }
