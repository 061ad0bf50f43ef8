"""torch's own draws and scores, which a GPU takes under runtime.kernel=stock, on a CPU's tensors."""

import pytest
from kernel_checks import batches_by, rival_gradients_error, training_errors
from support import AUTOMATIC, awkward_matrix, trainer_of

from dgl_dgcnhn.trainer.kernels import choice, cpu, stock


@pytest.mark.parametrize(
    "settings",
    [{}, {"train.negatives": 5, "train.seed": 2**63 - 1}, {"train.strength": 1}, AUTOMATIC | {"train.negatives": 2}],
    ids=str,
)
def test_the_draws_are_those_of_the_cpus_kernel(settings):
    sampler = trainer_of(awkward_matrix(), {"train.batch_size": 5000} | settings).sampler
    ours, theirs = batches_by((cpu, stock), sampler, 2**33)
    assert ours == theirs


@pytest.mark.parametrize("kernels", [cpu, stock])
def test_the_rivals_gradients_equal_autograds_however_far_apart_the_scores_are(kernels):
    assert rival_gradients_error(kernels) < 1e-6


def test_training_steps_equal_dense_adam(monkeypatch):
    monkeypatch.setattr(choice, "kernels_for", lambda device: stock)
    loss_error, weight_error = training_errors({"runtime.kernel": "stock", "train.loss": "softmax"})
    assert loss_error < 1e-5 and weight_error < 1e-4
    assert training_errors({"runtime.kernel": "stock"} | AUTOMATIC)[1] < 1e-4
