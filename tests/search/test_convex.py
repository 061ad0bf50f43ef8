import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from dgl_dgcnhn.search.convex import likeliest_weights


@pytest.fixture(scope="module")
def choices():
    """Users choose two of 30 candidates by a softmax, of which the third term is noise and the fourth harms."""
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(4, 1500, 30)) * np.array([1, 100, 1, 1])[:, None, None]
    usable = rng.random((1500, 30)) < 0.9
    utility = np.tensordot([1, 0.005, 0, -0.7], scores, 1) + rng.gumbel(size=usable.shape) - 99 * ~usable
    hit = utility >= np.sort(utility)[:, -2, None]
    hit[:100] = False
    return scores * usable, usable, hit


@pytest.mark.parametrize(("signed", "kept"), [(True, [0, 1, 3]), (False, [0, 1])])
def test_the_weights_are_those_of_a_general_optimizer_on_the_terms_that_clearly_help(choices, signed, kept):
    scores, usable, hit = choices
    scale = np.array([1, 0.01, 1, 1])[kept]

    def loss(weights):
        return -log_softmax(np.tensordot(weights * scale, scores[kept], 1) - 1e3 * ~usable, 1)[hit].mean()

    expected = np.zeros(4)
    expected[kept] = minimize(loss, np.zeros(len(kept))).x * scale
    found = likeliest_weights(torch.tensor(scores).float(), torch.tensor(usable), torch.tensor(hit), [signed] * 4)
    assert found == pytest.approx(expected, rel=0.01)


def test_no_hit_a_constant_term_and_one_that_tells_all_give_finite_weights(choices):
    _, usable, hit = map(torch.tensor, choices)
    assert likeliest_weights([usable.float()], usable, hit & False, [False]).tolist() == [0]
    constant, perfect = likeliest_weights([usable.float(), hit.float()], usable, hit, [False, False])
    assert constant == 0 and 5 < perfect < 100
