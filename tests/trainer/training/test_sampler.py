import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.stats import chisquare
from support import DEVICES, trainer_of

from dgl_dgcnhn import UserError
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe
from dgl_dgcnhn.trainer.training.sampler import Sampler

MATRIX = np.array(
    [[1, 0, 0, 1, 0, 1], [1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0]], bool
)


def draw(step, device="cpu", seed=0, settings=None):
    trainer = trainer_of(MATRIX, {"train.batch_size": 30_000, "train.seed": seed} | (settings or {}), device)
    batch = trainer.sampler.draw(torch.tensor(step, device=device))
    return trainer.model.part.nodes["user"].ids[batch.users.cpu()], *trainer.model.part.nodes["item"].ids[
        batch.items.cpu()
    ].T


@pytest.mark.parametrize("device", DEVICES)
def test_draws_are_uniform_over_what_is_allowed(device):
    users, positives, negatives = draw(3, device)
    assert set(users) == {0, 1, 4}  # user 2 has every item, and user 3 has none
    assert chisquare(np.bincount(users)[[0, 1, 4]]).pvalue > 0.001
    assert MATRIX[users, positives].all() and not MATRIX[users, negatives].any()
    pairs = np.bincount((6 * positives + negatives)[users == 0])
    assert np.count_nonzero(pairs) == 9 and chisquare(pairs[pairs > 0]).pvalue > 0.001


@pytest.mark.parametrize("device", DEVICES)
def test_a_slot_of_several_positives_draws_each_pair_as_often_as_independent_triples_would(device):
    trainer = trainer_of(MATRIX, {"train.positives": 4, "train.rivals": 3}, device)
    user_id, item_id = (trainer.model.part.nodes[ntype].ids for ntype in ("user", "item"))
    liked, others = np.zeros((2, *MATRIX.shape))
    for step in range(1000):
        batch = trainer.sampler.draw(torch.tensor(step, device=device))
        users, items = user_id[batch.users.cpu()], item_id[batch.items.cpu()]
        np.add.at(liked, (users[:, None], items[:, :4]), 1)
        np.add.at(others, (users[:, None], items[:, 4:]), 1)
    drawable = np.array([1, 1, 0, 0, 1])[:, None]
    for counts, allowed in ((liked, MATRIX * drawable), (others, ~MATRIX * drawable)):
        assert counts / counts.sum() == pytest.approx(allowed / allowed.sum(1, keepdims=True).clip(1) / 3, rel=0.1)


def test_a_batch_follows_from_the_seed_and_the_step():
    assert np.array_equal(draw(3), draw(3))
    assert not np.array_equal(draw(3), draw(4)) and not np.array_equal(draw(3), draw(3, seed=1))


def test_data_with_no_negative_at_all_is_refused():
    with pytest.raises(UserError, match="every item"):
        trainer_of(np.ones((2, 2), bool))


def test_users_can_be_drawn_by_a_power_of_their_degree():
    users = draw(3, settings={"train.user_power": 1})[0]
    assert chisquare(np.bincount(users)[[0, 1, 4]], np.array([3, 5, 1]) / 9 * len(users)).pvalue > 0.001


@pytest.mark.parametrize("device", DEVICES)
def test_positives_follow_their_strength_and_an_item_with_only_features_is_no_negative(device, tmp_path):
    (tmp_path / "items.csv").write_text("item,tags\n0,a\n2,a\n4,b\n")
    log = pa.table({"user": [0, 0, 0, 1, 1], "item": [0, 1, 3, 4, 5], "plays": [1, 2, 9, 0, 0]})
    settings = {"data.weight_column": "plays", "data.item_features": tmp_path / "items.csv", "train.strength": 1}
    config = make_config(settings | {"data.test": 0, "data.validation": 0, "train.batch_size": 30_000})
    part, world = Partitioner(read_dataset(log, config.data), 1).part(0), World(torch.empty(0, device=device).device)
    recipe = Recipe.of(config, LogSize(*part.shape, len(log)))
    batch = Sampler(part, config, recipe, world).draw(torch.tensor(0, device=device))
    users, (positives, negatives) = (
        part.nodes["user"].ids[batch.users.cpu()],
        part.nodes["item"].ids[batch.items.cpu()].T,
    )
    for user, items, shares, others in ((0, [0, 1, 3], [1, 2, 9], {4, 5}), (1, [4, 5], [1, 1], {0, 1, 3})):
        drawn = np.bincount(positives[users == user])[items]
        assert chisquare(drawn, np.array(shares) / sum(shares) * np.sum(users == user)).pvalue > 0.001
        assert set(negatives[users == user]) == others
