import numpy as np
import pytest
import reference
import torch
from scipy.sparse import csr_array
from scorer_checks import ITEMS, SCORERS, check_lists
from support import DEVICES

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.terms.ease import Ease
from dgl_dgcnhn.recommender.terms.profile import Cosine
from dgl_dgcnhn.recommender.terms.term import FeatureRows
from dgl_dgcnhn.trainer.validation import topk
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct, ItemItem, Users, summed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [False, True], ids=["by matrix", "fused"])
@pytest.mark.parametrize("make", SCORERS)
def test_lists_equal_a_full_sort_in_any_blocks_and_with_ties(make, fused, device, monkeypatch):
    for seed in range(16):
        with monkeypatch.context() as patch:
            check_lists(seed, make, fused, patch, device)


@pytest.mark.parametrize("blended", [False, True])
def test_the_cut_off_by_norms_loses_no_item(blended, monkeypatch):
    """Most panels are skipped here. In the blend, the shortest vectors win by their other terms."""
    rng = np.random.default_rng(0)
    length = np.geomspace(0.01, 1, 3000)
    items, vectors = (rng.normal(size=(3000, 5)) * length[:, None]).astype("f"), rng.normal(size=(70, 5)).astype("f")
    seen, bias = rng.random((70, 3000)) < 0.01, 9.0 * (np.arange(3000) % 400 == 0)
    weights = ((rng.random((3000, 3000)) < 2e-4) * rng.normal(0, 9, (3000, 3000))).astype("f")
    terms = [(2, DotProduct.of(torch.tensor(items))), (1, ItemItem(csr_array(weights))), (1, Bias(bias))]
    scores = 2 * vectors.astype(float) @ items.T + blended * (seen @ weights + bias)
    monkeypatch.setitem(topk.SCORES_AT_A_TIME, "cpu", 1)
    monkeypatch.setattr(topk, "_offer", None)
    lists = topk.top_k(terms if blended else terms[:1], Users.of(torch.tensor(vectors), Pairs(csr_array(seen))), 20)
    assert lists.items.tolist() == reference.top_k(scores, seen, 20)
    assert (lists.items < 1000).any() == blended


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("users", [ITEMS // 2, ITEMS * 2], ids=["inverting users", "inverting items"])
def test_ease_lists_equal_its_closed_form(users, device, monkeypatch):
    """Its scores can't be whole numbers, so the lists are compared by their scores."""
    monkeypatch.setattr(topk, "ITEM_BLOCK", 17)
    seen = np.random.default_rng(0).random((users, ITEMS)) < 0.2
    lists = topk.top_k(
        [(1, Ease(csr_array(seen), 5))],
        Users.of(torch.empty(users, 0, device=device), Pairs(csr_array(seen)), repeats=True),
        9,
    )
    scores = seen @ reference.ease(seen, 5)
    assert lists.scores.cpu().numpy() == pytest.approx(-np.sort(-scores)[:, :9], abs=1e-5)
    assert lists.scores.cpu().numpy() == pytest.approx(
        np.take_along_axis(scores, lists.items.cpu().numpy(), 1), abs=1e-5
    )


def test_the_cosine_is_the_same_where_most_items_have_most_tokens():
    """As a column of vectors gives them. Those are multiplied as a dense table."""
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(50, 40)) * (rng.random((50, 40)) < np.linspace(0.1, 2, 40))).astype("f")
    had = rng.random((6, 50)) < 0.2
    factors = np.arange(50) % 3 > 0
    sums = had @ features.astype(float)
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True) @ features.T * factors
    scorer = Cosine(csr_array(features), lambda: FeatureRows.of(csr_array(features)), factors)
    users = Users.of(torch.zeros(6, 0), Pairs(csr_array(had)))
    assert 16 < len(scorer.rows().dense_tokens) < 40
    assert summed([(1, scorer.against(np.arange(50)))], users, 50).numpy() == pytest.approx(expected, abs=1e-5)
    assert scorer.of_one(users[2:3]) == pytest.approx(expected[2], abs=1e-5)
    others = rng.integers(50, size=(2, 7))
    like = np.take_along_axis(features[[4, 9]] @ features.T * factors, others, 1)
    assert scorer.between(np.array([4, 9]), others)["like"] == pytest.approx(like, abs=1e-5)
