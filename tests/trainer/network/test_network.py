import itertools

import pytest
import reference
import torch
from kernel_checks import network_errors
from support import DEVICES, awkward_matrix, by_id, model_of

from dgl_dgcnhn import dgl
from dgl_dgcnhn.trainer.kernels.stock import csr_sum
from dgl_dgcnhn.trainer.network import network
from dgl_dgcnhn.trainer.network.losses import Batch, batch_loss

KERNELS = ["fused", "stock"]
SUBSETS = [s for n in (1, 2, 3) for s in itertools.combinations(("left", "symmetric", "right"), n)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dim", [1, 7, 32, 64, 97])
def test_the_papers_model_equals_dense_algebra(dim, kernel, device):
    assert max(network_errors({"dim": dim, "layers": 8}, {"kernel": kernel}, device)) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("mixing", ["attention", "average", "learned"])
@pytest.mark.parametrize("norms", SUBSETS, ids="+".join)
def test_every_variant_equals_dense_algebra(norms, mixing, kernel, device):
    for residual, holistic in itertools.product([True, False], repeat=2):
        model = {"norms": norms, "mixing": mixing, "residual": residual, "holistic": holistic, "layers": 2}
        assert max(network_errors(model, {"kernel": kernel}, device)) < 1e-5


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "model", [{"layers": 0}, {"layers": 1}, {"left_bias": 1.5}, {"left_bias": -1, "norms": SUBSETS[-1]}], ids=str
)
def test_depth_zero_and_the_bias_equal_dense_algebra(model, kernel):
    assert max(network_errors(model, {"kernel": kernel})) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("runtime", [{}, {"precision": "bfloat16"}, {"kernel": "stock"}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("held", [False, True], ids=["exact", "held"])
@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "by layer"])
def test_both_gradients_equal_dense_algebra_at_every_depth(stacked, held, runtime, device, monkeypatch):
    if not stacked:
        monkeypatch.setattr(network, "is_stacked", lambda config: False)
    for layers, residual, holistic in itertools.product([1, 2, 3, 4, 5], [True, False], [True, False]):
        model = {"layers": layers, "residual": residual, "holistic": holistic, "left_bias": 0.4, "dim": 17 * layers}
        matrix = awkward_matrix(*((30, 20) if layers % 2 else (20, 30)))
        assert max(network_errors(model, runtime, device, matrix, held)) < (8e-3 if "precision" in runtime else 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_halves", [False, True])
@pytest.mark.parametrize("dim", [5, 16, 70])
def test_every_tile_width_whole_and_in_halves(dim, in_halves, device):
    for held, precision in itertools.product([False, True], ["float32", "bfloat16"]):
        errors = network_errors({"dim": dim, "layers": 4}, {"precision": precision}, device, None, held, in_halves)
        assert max(errors) < (1e-5 if precision == "float32" else 8e-3)


def test_the_two_gradients_differ_and_any_attention_can_be_held(monkeypatch):
    assert max(network_errors({"norms": SUBSETS[-1]}, held=True)) < 1e-5
    monkeypatch.setattr(reference, "layer", lambda *a, layer=reference.layer, **k: layer(*a, **k | {"held": False}))
    output, gradient = network_errors({}, held=True)
    assert output < 1e-5 and gradient > 1e-2


def test_every_stacked_layer_is_an_update_all_for_each_relation(monkeypatch):
    calls, update_all = [], dgl.DGLGraph.update_all
    monkeypatch.setattr(dgl.DGLGraph, "update_all", lambda *a, **k: calls.append(a[1].name) or update_all(*a, **k))
    network_errors({"layers": 5}, held=True)
    assert calls == ["u_hybrid_v"] * 10


@pytest.mark.parametrize("model", [{"layers": 7}, {"layers": 5, "holistic": False}, {"mixing": "learned"}], ids=str)
def test_recomputed_activations_equal_dense_algebra(model):
    assert max(network_errors(model, {"recompute": True})) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", [{}, {"norms": ("symmetric",)}], ids=str)
def test_bfloat16_rounds_messages_but_not_sums(model, device):
    errors = network_errors(model | {"dim": 40}, {"precision": "bfloat16"}, device)
    assert min(errors) > 1e-5 and max(errors) < 4e-3


def test_the_csr_stand_in_equals_a_dense_product():
    matrix = awkward_matrix()
    model = model_of(matrix)
    dense = torch.tensor(matrix[model.part.nodes["user"].ids][:, model.part.nodes["item"].ids]).double()
    x, upstream = torch.randn(150, 5, requires_grad=True), torch.randn(90, 5)
    out = csr_sum(model.shard.relations["item", "liked_by", "user"], x)
    out.backward(upstream)
    assert reference.relative_error(out, dense @ x.double()) < 1e-6
    assert reference.relative_error(x.grad, dense.T @ upstream.double()) < 1e-6


def test_a_negative_that_wins_by_200_costs_200():
    final = {"user": torch.tensor([[10.0]], requires_grad=True), "item": torch.tensor([[0.0], [20.0]])}
    batch = Batch(torch.tensor([0], dtype=torch.int32), torch.tensor([[0, 1]], dtype=torch.int32))
    loss = batch_loss(final, {"user": torch.zeros(1, 1), "item": torch.zeros(2, 1)}, [batch], l2=0)
    loss.backward()
    assert loss.item() == 200 and final["user"].grad.item() == 20


@pytest.mark.parametrize("settings", [{}, {"runtime.kernel": "stock"}, {"model.mixing": "average"}], ids=str)
def test_the_traced_layers_and_weights_equal_dense_algebra(settings):
    matrix = awkward_matrix()
    model, links = model_of(matrix, {"model.layers": 1, "model.dim": 5} | settings), reference.square(matrix)
    base = {ntype: 20 * rows for ntype, rows in model.layer_zero().items()}
    ((out, weights),), h = model.network.trace(model.shard, base), by_id(model, base).double()
    expected = reference.layer(links, h, mixing=model.config.model.mixing)
    left, symmetric = (reference.layer(links, h, [norm], residual=False) for norm in ("left", "symmetric"))
    weights = by_id(model, weights)
    assert reference.relative_error(by_id(model, out), expected) < 1e-6
    assert reference.relative_error(h + weights[:, :1] * left + weights[:, 1:] * symmetric, expected) < 1e-6
