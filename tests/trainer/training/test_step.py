import math

import pytest
import torch
from kernel_checks import training_errors
from support import AUTOMATIC, DEVICES, HELD, awkward_matrix, trainer_of

from dgl_dgcnhn.trainer.training import sampler


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"runtime.kernel": "stock"},
        {"train.negatives": 4},
        {"train.damping": 0.9},
        HELD,
        {"train.loss": "softmax", "train.negatives": 9},
        {"train.loss": "softmax", "train.negatives": 1},
    ],
    ids=str,
)
def test_training_steps_equal_dense_adam(settings, device):
    """On a GPU, the later steps are replays of a CUDA graph."""
    loss_error, weight_error = training_errors(settings, device, steps=7)
    assert loss_error < 1e-5 and weight_error < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("piece", [sampler.ITEMS_IN_A_PIECE, 100], ids=["whole", "in pieces"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"train.negatives": 4}, {"train.loss": "softmax", "train.negatives": 5, "train.rivals": 2}],
    ids=str,
)
def test_automatic_steps_equal_dense_adam(settings, piece, device, monkeypatch):
    monkeypatch.setattr(sampler, "ITEMS_IN_A_PIECE", piece)
    loss_error, weight_error = training_errors(AUTOMATIC | settings, device, steps=5)
    assert loss_error < 1e-5 and weight_error < 1e-4


@pytest.mark.parametrize("batch_size", [1, 7, 1000, None])
def test_zero_embeddings_give_ln_2(batch_size):
    trainer = trainer_of(awkward_matrix(), {"train.batch_size": batch_size})
    for table in trainer.model.parameters.values():
        table.data.zero_()
    trainer.step(0)
    assert trainer.take_loss() == pytest.approx(math.log(2), rel=1e-6)


def test_with_the_attention_held_a_layer_keeps_no_table():
    def most_tables(layers, settings):
        trainer, lent = trainer_of(awkward_matrix(1100, 1100), {"model.layers": layers} | settings), []
        lend = trainer._pool.lend
        trainer._pool.lend = lambda *given: lent.append((table := lend(*given)).data_ptr()) or table
        trainer.step(0)
        return len(set(lent))

    assert most_tables(12, HELD) == most_tables(4, HELD) and most_tables(12, {}) == most_tables(4, {}) + 8 * 4


@pytest.mark.parametrize("batch_size", [2000, None])
def test_threads_and_reused_buffers_change_no_bit(batch_size):
    matrix, results = awkward_matrix(1100, 1200), []
    for threads, pooled in ((1, False), (2, True)):
        torch.set_num_threads(threads)
        trainer = trainer_of(matrix, {"model.layers": 3, "train.batch_size": batch_size})
        if not pooled:
            trainer._pool.lend = lambda shape, dtype: torch.empty(shape, dtype=dtype)
        for step in range(3):
            trainer.step(step)
        results.append(trainer.model.parameters["item"].detach())
    torch.set_num_threads(1)
    assert torch.equal(*results)
