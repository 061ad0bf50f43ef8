"""torch's own draws and scores, which a GPU takes under runtime.kernel=stock, on a CPU's tensors."""

import pytest
import torch
from kernel_checks import training_errors
from support import awkward_matrix, trainer_of

from dgl_dgcnhn.trainer.kernels import choice, cpu, stock


@pytest.mark.parametrize(
    "settings", [{}, {"train.negatives": 5, "train.seed": 2**63 - 1}, {"train.strength": 1}], ids=str
)
def test_the_draws_are_those_of_the_cpus_kernel(settings):
    sampler, batches = trainer_of(awkward_matrix(), {"train.batch_size": 5000} | settings)._sampler, []
    for sampler.kernels in (cpu, stock):
        batches.append([x.tolist() for x in vars(sampler.draw(torch.tensor(2**33))).values()])
    assert batches[0] == batches[1]


def test_training_steps_equal_dense_adam(monkeypatch):
    monkeypatch.setattr(choice, "kernels_for", lambda device: stock)
    loss_error, weight_error = training_errors({"runtime.kernel": "stock", "train.loss": "softmax"})
    assert loss_error < 1e-5 and weight_error < 1e-4
