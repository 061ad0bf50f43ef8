"""What is decided from users' results: a blend's weights, and the verdict."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.ranking import verdict
from dgl_dgcnhn.ranking.holdout import Holdout, Judge
from dgl_dgcnhn.ranking.scorers import DotProduct, Popularity
from dgl_dgcnhn.ranking.weighing import choose_weights
from dgl_dgcnhn.store.pairs import Pairs


def test_the_weights_recover_a_planted_blend_and_leave_noise_out():
    rng = np.random.default_rng(0)
    first, second, noise = (rng.normal(size=(400, 100)).astype(np.float32) for _ in range(3))
    liked = first + 0.5 * second
    nothing, truth = csr_array((400, 100), dtype=bool), csr_array(liked >= np.sort(liked)[:, -5:-4])
    judge = Judge(Holdout(Pairs(nothing), Pairs(nothing), truth), ["recall@5", "ndcg@5"], torch.device("cpu"))
    terms = {"embeddings": first, "neighbours": second / 100, "trend": noise}
    scorers = {name: DotProduct.of(torch.tensor(scores.T)) for name, scores in terms.items()}
    weights = choose_weights(scorers, {"embeddings": 1}, judge, torch.eye(400))
    assert weights == {"embeddings": 1, "neighbours": pytest.approx(50, rel=0.25), "trend": 0}


def result(values):
    return verdict.Result(dict.fromkeys(["recall@20", "ndcg@20"], values.mean()), np.stack([values, values], 1))


def test_intervals_are_paired_and_agree_with_the_standard_error():
    rng = np.random.default_rng(0)
    theirs, gain = rng.random(3000), rng.normal(0.05, 0.1, 3000)
    rivals = {"weak": result(theirs / 2), "strong": result(theirs)}
    found = verdict.compare(result(theirs + gain), rivals, {"weak": {}, "strong": {}}, 20)
    for (low, high), values in (
        (found["baselines"]["strong"]["gain"]["ndcg@20"], gain),
        (found["baselines"]["strong"]["interval"]["ndcg@20"], theirs),
    ):
        assert (low + high) / 2 == pytest.approx(values.mean(), rel=0.02)
        assert (high - low) / 2 == pytest.approx(1.96 * values.std() / 3000**0.5, rel=0.1)
    assert found["verdict"].startswith(
        f"Recall@20 is {gain.mean() / theirs.mean():.1%} better than the best baseline, strong"
    )


def test_the_words_say_worse_and_admit_a_tie():
    assert verdict.in_words({"ndcg@5": 0.19}, {"ndcg@5": 0.2}, {"ndcg@5": [-0.03, 0.01]}, "EASE") == (
        "NDCG@5 is 5.0% worse than EASE (95% interval -15.0% to +5.0%, so it may be a tie)."
    )


def test_a_trend_that_helps_only_against_popularity_is_found_and_holds_over_all_items():
    rng = np.random.default_rng(0)
    taste, popularity = rng.normal(size=(400, 500)).astype("f"), 10 * rng.normal(size=500).astype("f")
    trend = 0.6 * popularity + (rise := rng.normal(size=500).astype("f"))
    liked, nothing = taste + rise, Pairs(csr_array((400, 500), dtype=bool))
    judge = Judge(
        Holdout(nothing, nothing, csr_array(liked >= np.sort(liked)[:, -5:-4])), ["recall@5"], torch.device("cpu")
    )
    scorers = {"embeddings": DotProduct.of(torch.tensor(taste.T)), "popularity": Popularity(popularity)}
    weights = choose_weights(scorers | {"trend": Popularity(trend)}, {"embeddings": 1}, judge, torch.eye(400))
    assert weights == pytest.approx({"embeddings": 1, "trend": 1, "popularity": -0.6}, rel=0.25)
