import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support import DEVICES, trainer_of

from dgl_dgcnhn import UserError
from dgl_dgcnhn.hashing import keyed_uniform, mix

MATRIX = np.array(
    [[1, 0, 0, 1, 0, 1], [1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0]], bool
)


def draw(step, device="cpu", seed=0):
    trainer = trainer_of(MATRIX, {"train.batch_size": 30_000, "train.seed": seed}, device)
    batch = trainer.sampler.draw(torch.tensor(step, device=device))
    return trainer.part.nodes["user"].ids[batch.users.cpu()], *trainer.part.nodes["item"].ids[batch.items.cpu()].T


@pytest.mark.parametrize("device", DEVICES)
def test_draws_are_uniform_over_what_is_allowed(device):
    users, positives, negatives = draw(3, device)
    assert set(users) == {0, 1, 4}  # user 2 has every item, and user 3 has none
    assert chisquare(np.bincount(users)[[0, 1, 4]]).pvalue > 0.001
    assert MATRIX[users, positives].all() and not MATRIX[users, negatives].any()
    pairs = np.bincount((6 * positives + negatives)[users == 0])
    assert np.count_nonzero(pairs) == 9 and chisquare(pairs[pairs > 0]).pvalue > 0.001


def test_a_batch_follows_from_the_seed_and_the_step():
    assert np.array_equal(draw(3), draw(3))
    assert not np.array_equal(draw(3), draw(4)) and not np.array_equal(draw(3), draw(3, seed=1))


def test_data_with_no_negative_at_all_is_refused():
    with pytest.raises(UserError, match="every item"):
        trainer_of(np.ones((2, 2), bool))


def test_the_hash_is_splitmix64():
    published_for_seed_zero = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert mix(np.uint64(0), np.arange(3, dtype=np.uint64)).tolist() == published_for_seed_zero


def test_initial_rows_are_uniform_and_keyed_by_id():
    rows = keyed_uniform(1, np.arange(3000), 50, 0.5)
    assert chisquare(np.histogram(rows, 20, (-0.5, 0.5))[0]).pvalue > 0.001 and np.abs(rows).max() <= 0.5
    assert np.array_equal(keyed_uniform(1, np.array([2999, 4]), 50, 0.5), rows[[2999, 4]])
