import numpy as np
import pandas as pd
import pytest
import torch

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms import followers
from dgl_dgcnhn.recommender.terms.log import TrainingLog

PLAIN = {"follower_power": 1, "follower_source_power": 0, "follower_decay": 0.5, "follower_reverse": 0.25}


def log_of(histories):
    return pd.DataFrame(
        [(user, item) for user, items in enumerate(histories) for item in items], columns=["user", "item"]
    )


def weights_of(histories, **settings):
    config = make_config({"blend.followers": 1, "data.validation": 0, "data.test": 0})
    log = TrainingLog.of(read_dataset(log_of(histories), config.data), torch.device("cpu"))
    return (
        followers.Followers(followers.Followers.Settings(**{"followers": 1} | PLAIN | settings))
        .fit(log, None)["followers"]
        .toarray()
    )


def test_a_count_by_hand():
    assert weights_of([[0, 1, 2], [0, 2]]).tolist() == [[0, 1, 1.5], [0.25, 0, 1], [0.375, 0.25, 0]]


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("at_a_time", [40, 10**6])
def test_the_weights_are_those_of_plain_loops(repeats, at_a_time, monkeypatch):
    monkeypatch.setattr(followers, "_PAIRS_AT_A_TIME", at_a_time)
    rng = np.random.default_rng(0)
    histories = [rng.integers(25, size=size).tolist() for size in rng.integers(1, 30, 40)]
    counts = np.zeros((25, 25))
    for items in histories:
        for at, source in enumerate(items):
            for other, target in enumerate(items):
                if source != target and abs(other - at) <= 10 and (repeats or items.index(target) == other):
                    counts[source, target] += 0.5 ** (abs(other - at) - 1) * (1 if other > at else 0.25)
    degree = np.array([sum(item in items for items in histories) for item in range(25)])
    relative = degree / np.exp(np.average(np.log(degree), weights=degree))
    kept = counts > np.sort(counts)[:, -8, None]
    powers = {"follower_source_power": -1, "follower_target_power": 0.5}
    found = weights_of(histories, repeats=repeats, follower_count=7, **powers)
    assert found == pytest.approx(kept * counts / relative[:, None] * relative**0.5, rel=1e-5)


def test_followers_that_tie_at_the_cut_all_go():
    assert weights_of([[0, 1], [0, 1], [0, 2], [0, 3]], follower_count=2)[0].tolist() == [0, 2, 0, 0]


def test_a_history_is_read_from_its_own_end_with_its_repeats(tmp_path):
    settings = {f"blend.{key}": value for key, value in PLAIN.items()} | {"data.validation": 0, "data.test": 0}
    settings |= {"blend.followers": 1, "blend.embeddings": 0, "blend.follower_recency": 0.5, "train.epochs": 1}
    model = dgl_dgcnhn.train(log_of([[0, 2], [1, 3], [0], [4]]), tmp_path / "sum", settings=settings)

    def scores(user, fresh):
        return model.score(user, [2, 3], fresh={user: fresh})["score"].to_pylist()

    assert scores("new", [0, 1]) == [0.5, 1] and scores("new", [1, 0]) == [1, 0.5]
    assert scores("new", [0, 0, 0, 1]) == [0.875, 1]
    assert scores(2, []) == [1, 0] and scores(2, [4, 1]) == [0.25, 1]
    (row,) = model.fold_in([0, 1], 1, explain=True).to_pylist()
    assert (row["item"], row["because"]) == (3, [{"item": 1, "added": 1}])

    rooted = dgl_dgcnhn.train(
        log_of([[0, 2], [1, 2]]), tmp_path / "root", settings=settings | {"blend.follower_power": 0.5}
    )
    (row,) = rooted.fold_in([0, 1], explain=True).to_pylist()
    assert row["score"] == pytest.approx(1.5**0.5)
    assert [each["added"] for each in row["because"]] == pytest.approx([1.5**0.5 * 2 / 3, 1.5**0.5 / 3])
