import math

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.trainer.validation import metrics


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
