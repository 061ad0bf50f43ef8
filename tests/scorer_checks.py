"""The contract that every scorer passes: its lists are those of a full sort of its scores, worked out densely."""

import numpy as np
import reference
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.lists.shaping import Shape
from dgl_dgcnhn.trainer.validation import topk
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct, ItemItem, Users

USERS, ITEMS = 53, 150


def dot_product(rng, vectors, seen, device):
    items = rng.integers(-2, 3, (ITEMS, 3)).astype(np.float32)
    return DotProduct.of(torch.tensor(items, device=device)), vectors @ items.T


def popularity(rng, vectors, seen, device):
    counts = rng.integers(9, size=ITEMS)
    return Bias(counts), np.tile(counts, (USERS, 1))


def item_item(rng, vectors, seen, device):
    weights = (rng.integers(-1, 4, (ITEMS, ITEMS)) * (rng.random((ITEMS, ITEMS)) < 0.1)).astype(np.float32)
    return ItemItem(csr_array(weights)), seen @ weights


def own_items(rng, vectors, seen, device):
    worth = rng.integers(1, 5, ITEMS).astype(np.float32)
    return ItemItem(
        csr_array(np.eye(ITEMS, dtype="f")), lambda had: had.valued(worth[had.matrix.indices])
    ), seen * worth


def blend(*arguments):
    makers = (0.5, dot_product), (2, item_item), (-1, popularity), (3, own_items)
    terms = [(weight, *make(*arguments)) for weight, make in makers]
    return [(w, scorer) for w, scorer, _ in terms], sum(w * scores for w, _, scores in terms)


SCORERS = [dot_product, popularity, item_item, blend]


def check_lists(seed, make, fused, monkeypatch, device="cpu"):
    """Small whole numbers make every sum exact, and ties common."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(topk, "ITEM_BLOCK", int(rng.integers(30, 200)))
    monkeypatch.setitem(topk.SCORES_AT_A_TIME, device, 50 if fused else 600)
    monkeypatch.setattr(topk, "FEWEST_FUSED_USERS", 1 if fused else 99)
    monkeypatch.setattr(topk, "_offer" if fused else "_offer_fused", None)
    vectors = rng.integers(-2, 3, (USERS, 3)).astype(np.float32)
    seen = rng.random((USERS, ITEMS)) < rng.random((USERS, 1)) * rng.choice([0.2, 1])
    hidden = seen if seed % 2 else rng.random(seen.shape) < 0.1 * (seed % 4 > 0)
    allowed, k = rng.random(ITEMS) < rng.choice([0.5, 1]), int(rng.choice([1, 7, 29, 99]))
    scorer, scores = make(rng, vectors, seen, device)
    scorer = scorer if make is blend else [(1, scorer)]
    users = Users(
        torch.tensor(vectors, device=device), Pairs(csr_array(seen)), csr_array(hidden), np.zeros(USERS, bool)
    )
    lists = topk.top_k(scorer, users, k, np.flatnonzero(allowed))
    expected = reference.top_k(scores, hidden | ~allowed, k)
    assert [[item for item in row if item >= 0] for row in lists.items.tolist()] == expected
    if device == "cpu":
        for row in range(0, USERS, 9):
            alone = Shape(k, 0, np.flatnonzero(allowed)).of_scores([topk.scores_of_one(scorer, users[row : row + 1])])
            assert (alone.items.tolist(), alone.scores.tolist()) == (expected[row], scores[row, expected[row]].tolist())
    assert all(
        got[: len(items)] == row[items].tolist()
        for got, row, items in zip(lists.scores.tolist(), scores, expected, strict=True)
    )
