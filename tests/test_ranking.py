import math

import numpy as np
import pytest
import reference
import torch
from scipy.sparse import csr_array
from support import DEVICES

from dgl_dgcnhn.ranking import metrics, topk


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_lists_equal_a_full_sort_in_any_blocks_and_with_ties(seed, device, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(topk, "ITEM_BLOCK", int(rng.integers(3, 40)))
    monkeypatch.setitem(topk.SCORES_AT_A_TIME, device, 200)
    users, items = (rng.integers(-2, 3, (n, 3)).astype(np.float32) for n in (23, 60))
    hidden, k, owner = rng.random((23, 60)) < rng.random((23, 1)), int(rng.integers(1, 30)), rng.integers(3, size=60)
    top = topk.TopK(torch.tensor(users, device=device), k, csr_array(hidden))
    for rank in range(3):
        top.offer(np.flatnonzero(owner == rank), torch.tensor(items[owner == rank], device=device))
    assert [[i for i in row if i >= 0] for row in top.items.tolist()] == reference.top_k(users @ items.T, hidden, k)


def test_one_of_two_test_items_ranked_first():
    hit = metrics.hits(torch.tensor([[4, 1, 0]]), csr_array(np.array([[0, 0, 1, 0, 1]], bool)))
    scores = metrics.accuracy(hit, torch.tensor([2]), 3)
    assert scores["recall"].item() == 0.5 and scores["ndcg"].item() == pytest.approx(0.6131, abs=5e-5)


def test_a_short_lists_padding_is_no_hit():
    truth = csr_array(np.array([[0, 0, 1], [1, 0, 0]], bool))
    assert metrics.hits(torch.tensor([[2, -1], [1, -1]]), truth).tolist() == [[True, False], [False, False]]


def test_identical_lists_have_the_entropy_of_one_list():
    diversity = metrics.diversity(metrics.exposure(torch.arange(20).expand(7, -1), 80))
    assert diversity == pytest.approx({"coverage": 0.25, "entropy": math.log2(20)})
