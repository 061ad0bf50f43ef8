"""A blend's weights, from users' results."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.evaluation.compare import Validator
from dgl_dgcnhn.recommender.search.weights import best_weights
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.validation.holdout import Holdout
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct


def finding_the_best_five(liked, names):
    truth = csr_array(liked >= np.sort(liked)[:, -5:-4])
    return Validator(Holdout.of(World(torch.device("cpu")), [5], Pairs.none(liked.shape), truth), names, 5)


def test_the_weights_recover_a_planted_blend_and_leave_noise_out():
    rng = np.random.default_rng(0)
    first, second, noise = (rng.normal(size=(400, 100)).astype(np.float32) for _ in range(3))
    judge = finding_the_best_five(first + 0.5 * second, ["recall@5", "ndcg@5"])
    terms = {"embeddings": first, "neighbours": second / 100, "trend": noise}
    scorers = {name: DotProduct.of(torch.tensor(scores.T)) for name, scores in terms.items()}
    weights = best_weights(scorers, {"embeddings": 1}, judge, judge.holdout.users(vectors=torch.eye(400)))
    assert weights == {"embeddings": 1, "neighbours": pytest.approx(50, rel=0.25), "trend": 0}


def test_a_trend_that_helps_only_against_popularity_is_found_and_holds_over_all_items():
    rng = np.random.default_rng(0)
    taste, popularity = rng.normal(size=(400, 500)).astype("f"), 10 * rng.normal(size=500).astype("f")
    trend = 0.6 * popularity + (rise := rng.normal(size=500).astype("f"))
    judge = finding_the_best_five(taste + rise, ["recall@5"])
    scorers = {"embeddings": DotProduct.of(torch.tensor(taste.T)), "popularity": Bias(popularity)}
    weights = best_weights(
        scorers | {"trend": Bias(trend)}, {"embeddings": 1}, judge, judge.holdout.users(vectors=torch.eye(400))
    )
    assert weights == pytest.approx({"embeddings": 1, "trend": 1, "popularity": -0.6}, rel=0.25)
