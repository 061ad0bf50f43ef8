import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from support import QUICK

import dgl_dgcnhn
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.evaluation.compare import Result, Rival, compare, in_words
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.term import Items
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.validation.holdout import Holdout


def test_intervals_are_paired_and_agree_with_the_standard_error():
    """Each user wants one of two items, and each rival lists one of them to all."""
    rng = np.random.default_rng(0)
    theirs, gain = rng.random(3000) < 0.7, rng.normal(0.05, 0.1, 3000)
    holdout = Holdout.of(
        World(torch.device("cpu")), [1], Pairs.none((3000, 2)), csr_array(np.c_[theirs, ~theirs]), degree=np.ones(3000)
    )
    popular = make_config({"blend.embeddings": 0, "blend.popularity": 1})
    rivals = [Rival(name, {}, Model(popular, Items(np.array(x)))) for name, x in (("weak", [1, 2]), ("strong", [2, 1]))]
    ours = Result(dict.fromkeys(["recall@1", "ndcg@1"], (theirs + gain).mean()), np.c_[theirs + gain, theirs + gain])
    (found,) = compare([ours], rivals, holdout, 1)
    strong = found["baselines"]["strong"]
    for (low, high), values in ((strong["gain"]["ndcg@1"], gain), (strong["interval"]["ndcg@1"], theirs)):
        assert (low + high) / 2 == pytest.approx(values.mean(), rel=0.02)
        assert (high - low) / 2 == pytest.approx(1.96 * values.std() / 3000**0.5, rel=0.1)
    assert found["verdict"].startswith(
        f"Recall@1 is {gain.mean() / theirs.mean():.1%} better than the best baseline, strong"
    )


def test_the_words_say_worse_and_admit_a_tie():
    assert in_words({"ndcg@5": 0.19}, {"ndcg@5": 0.2}, {"ndcg@5": [-0.03, 0.01]}, "EASE") == (
        "NDCG@5 is 5.0% worse than EASE (95% interval -15.0% to +5.0%, so it may be a tie)."
    )


@pytest.mark.baselines
def test_a_verdict_says_which_question_it_answers(shop, shop_run, tmp_path):
    new_only = dgl_dgcnhn.train(shop.log, tmp_path, settings=QUICK | {"train.epochs": 1}).metrics["comparison"][
        "verdict"
    ]
    with_repeats = dgl_dgcnhn.load(shop_run).metrics["comparison"]["verdict"]
    share = pd.read_csv(shop.log).duplicated(["user", "item"]).mean()
    assert "among those new to the user" in new_only and with_repeats.endswith("new to the user or repeated.")
    assert int(re.search(r"Repeats, (\d+)% .* blend.repeats=true", new_only)[1]) == pytest.approx(100 * share, abs=3)
