"""Run by test_triton.py in a process with TRITON_INTERPRET=1: the GPU's kernels on CPU tensors."""

import pytest
import torch
from kernel_checks import batches_by, network_errors, rival_gradients_error, training_errors
from scorer_checks import blend, check_lists, dot_product, item_item
from support import AUTOMATIC, awkward_matrix, trainer_of

from dgl_dgcnhn.trainer.kernels import choice, cpu, cuda, fused
from dgl_dgcnhn.trainer.settings import RuntimeConfig
from dgl_dgcnhn.trainer.validation import topk

WITH_HUBS = awkward_matrix(70, 140)  # a user of three chunks, and an item of two


@pytest.fixture(autouse=True)
def _triton_everywhere(monkeypatch):
    for module in (fused, choice, topk):
        monkeypatch.setattr(module, "kernels_for", lambda device: cuda)


@pytest.mark.parametrize(
    "model",
    [{"dim": 7, "layers": 2}, {"dim": 16, "residual": False, "left_bias": 0.7}, {"dim": 3, "mixing": "average"}],
    ids=str,
)
def test_output_and_gradient_equal_dense_algebra(model):
    assert max(network_errors({"layers": 1} | model, matrix=WITH_HUBS)) < 1e-5


@pytest.mark.parametrize("held", [False, True])
def test_the_kernels_in_halves_equal_dense_algebra(held):
    assert max(network_errors({"layers": 3, "dim": 5}, matrix=awkward_matrix(8, 12), held=held, in_halves=True)) < 1e-5


def test_rows_in_the_order_of_length_and_smaller_tiles_equal_dense_algebra(monkeypatch):
    monkeypatch.setattr(cuda.tiles, "runtime", RuntimeConfig(gpu_row_order="length", gpu_tile=256))
    assert max(network_errors({"layers": 1, "dim": 9}, matrix=awkward_matrix(9, 70))) < 1e-5


def test_the_held_attention_equals_dense_algebra():
    assert max(network_errors({"layers": 1, "dim": 5}, matrix=WITH_HUBS, held=True)) < 1e-5
    assert max(network_errors({"layers": 3}, matrix=awkward_matrix(8, 12), held=True)) < 1e-5


@pytest.mark.parametrize("held", [False, True])
def test_bfloat16_messages(held):
    errors = network_errors({"layers": 2}, {"precision": "bfloat16"}, matrix=awkward_matrix(12, 20), held=held)
    assert min(errors) > 1e-5 and max(errors) < 8e-3


@pytest.mark.parametrize(("seed", "make"), [(0, blend), (1, dot_product), (2, item_item)])
def test_lists_equal_a_full_sort(seed, make, monkeypatch):
    check_lists(seed, make, True, monkeypatch)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_training_step_equals_dense_adam(deterministic):
    torch.use_deterministic_algorithms(deterministic)
    settings = {"train.negatives": 2, "train.loss": "softmax"}
    loss_error, weight_error = training_errors(settings, steps=2, matrix=awkward_matrix(8, 12))
    torch.use_deterministic_algorithms(False)
    assert loss_error < 1e-5 and weight_error < 1e-4


def test_steps_with_several_positives_in_a_slot_equal_dense_adam():
    assert training_errors(AUTOMATIC | {"train.negatives": 2}, steps=2, matrix=awkward_matrix(8, 12))[1] < 1e-4
    assert rival_gradients_error(cuda) < 1e-6


@pytest.mark.parametrize("settings", [{"train.batch_size": 300}, {"train.positives": 3, "train.rivals": 2}], ids=str)
def test_the_draws_are_those_of_the_cpu(settings):
    ours, theirs = batches_by((cpu, cuda), trainer_of(WITH_HUBS, settings | {"train.negatives": 3}).sampler, 5)
    assert ours == theirs


def test_offsets_hold_past_2_to_the_31(tmp_path):
    """The table is a sparse file of 8 GiB, of which one page is touched."""
    rows, dim = 2**25 + 8, 64
    table = torch.from_file(str(tmp_path / "table"), shared=True, size=rows * dim).view(rows, dim)
    table[-1] = torch.arange(dim)
    last = torch.tensor([rows - 1], dtype=torch.int32)
    edge = type(trainer_of(WITH_HUBS).sampler.liked)(torch.tensor([0, 1]), last)
    for kernels in (cpu, cuda):
        assert kernels.weighted_sum(edge, torch.tensor([2.0]), table, None).tolist() == [list(range(0, 2 * dim, 2))]
    (tmp_path / "table").unlink()
