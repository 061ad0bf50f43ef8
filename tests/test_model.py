import itertools
import math

import numpy as np
import pytest
import reference
import torch
from kernel_checks import network_errors, training_errors
from support import DEVICES, awkward_matrix, trainer_of

from dgl_dgcnhn import HybridConv, dgl
from dgl_dgcnhn.kernels.stock import csr_sum
from dgl_dgcnhn.model.losses import Batch, batch_loss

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


@pytest.mark.parametrize("model", [{"layers": 7}, {"layers": 5, "holistic": False}, {"mixing": "learned"}], ids=str)
def test_recomputed_activations_equal_dense_algebra(model):
    assert max(network_errors(model, {"recompute": True})) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", [{}, {"norms": ("symmetric",)}], ids=str)
def test_bfloat16_rounds_messages_but_not_sums(model, device):
    errors = network_errors(model | {"dim": 40}, {"precision": "bfloat16"}, device)
    assert min(errors) > 1e-5 and max(errors) < 4e-3


def test_threads_and_reused_buffers_change_no_bit():
    matrix, results = awkward_matrix(1100, 1200), []
    for threads, pooled in ((1, False), (2, True)):
        torch.set_num_threads(threads)
        trainer = trainer_of(matrix, {"model.layers": 3, "train.batch_size": 2000})
        if not pooled:
            trainer.pool.lend = lambda shape, dtype: torch.empty(shape, dtype=dtype)
        for step in range(3):
            trainer.step(step)
        results.append(trainer.tables.weight["item"].detach())
    torch.set_num_threads(1)
    assert torch.equal(*results)


def test_the_csr_stand_in_equals_a_dense_product():
    matrix = awkward_matrix()
    trainer = trainer_of(matrix)
    dense = torch.tensor(matrix[trainer.part.nodes["user"].ids][:, trainer.part.nodes["item"].ids]).double()
    x, upstream = torch.randn(150, 5, requires_grad=True), torch.randn(90, 5)
    out = csr_sum(trainer.shard.relations["item", "liked_by", "user"], x)
    out.backward(upstream)
    assert reference.relative_error(out, dense @ x.double()) < 1e-6
    assert reference.relative_error(x.grad, dense.T @ upstream.double()) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"runtime.kernel": "stock"},
        {"train.negatives": 4},
        {"train.damping": 0.9},
        {"train.loss": "softmax", "train.negatives": 9},
        {"train.loss": "softmax", "train.negatives": 1},
    ],
    ids=str,
)
def test_training_steps_equal_dense_adam(settings, device):
    """On a GPU, the later steps are replays of a CUDA graph."""
    loss_error, weight_error = training_errors(settings, device, steps=7)
    assert loss_error < 1e-5 and weight_error < 1e-4


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_zero_embeddings_give_ln_2(batch_size):
    trainer = trainer_of(awkward_matrix(), {"train.batch_size": batch_size})
    for table in trainer.tables.parameters():
        table.data.zero_()
    trainer.step(0)
    assert trainer.loss_sum.item() == pytest.approx(math.log(2), rel=1e-6)


def test_a_negative_that_wins_by_200_costs_200():
    final = {"user": torch.tensor([[10.0]], requires_grad=True), "item": torch.tensor([[0.0], [20.0]])}
    batch = Batch(torch.tensor([0], dtype=torch.int32), torch.tensor([[0, 1]], dtype=torch.int32))
    loss = batch_loss(final, {"user": torch.zeros(1, 1), "item": torch.zeros(2, 1)}, batch, l2=0)
    loss.backward()
    assert loss.item() == 200 and final["user"].grad.item() == 20


class TestTheLayerOnUsersGraphs:
    matrix = awkward_matrix(20, 30)
    links = reference.square(matrix)
    h = torch.randn(50, 5, generator=torch.Generator().manual_seed(1))
    expected = reference.layer(links, h.double())

    def homogeneous(self):
        return dgl.graph(self.links.nonzero().unbind(1), num_nodes=50)

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_a_heterograph_goes_through_update_all(self, kernel, monkeypatch):
        calls, update_all = [], dgl.DGLGraph.update_all
        monkeypatch.setattr(dgl.DGLGraph, "update_all", lambda *a, **k: calls.append(a[1].name) or update_all(*a, **k))
        users, items = map(torch.tensor, np.nonzero(self.matrix))
        edges = {("person", "buys", "book"): (users, items), ("book", "bought", "person"): (items, users)}
        graph = dgl.heterograph(edges, {"person": 20, "book": 30})
        out = HybridConv(kernel=kernel)(graph, {"person": self.h[:20], "book": self.h[20:]})
        assert reference.relative_error(torch.cat([out["person"], out["book"]]), self.expected) < 1e-6
        assert calls == [{"fused": "u_hybrid_v", "stock": "copy_u"}[kernel]] * 2
        assert not graph.nodes["person"].data

    def test_a_homogeneous_graph_that_changes(self):
        graph, layer = self.homogeneous(), HybridConv()
        assert reference.relative_error(layer(graph, self.h), self.expected) < 1e-6
        graph.add_edges([19, 49], [49, 19])
        links = self.links.clone()
        links[19, 49] = links[49, 19] = 1
        assert reference.relative_error(layer(graph, self.h), reference.layer(links, self.h.double())) < 1e-6

    def test_a_block_uses_the_whole_graphs_degrees(self):
        graph, seeds = self.homogeneous(), torch.tensor([3, 25])
        block = dgl.to_block(dgl.in_subgraph(graph, seeds), seeds)
        with pytest.raises(ValueError, match="degree"):
            HybridConv()(block, self.h[block.srcdata[dgl.NID]])
        graph.ndata["degree"] = graph.in_degrees()
        block = dgl.to_block(dgl.in_subgraph(graph, seeds), seeds)
        assert (
            reference.relative_error(HybridConv()(block, self.h[block.srcdata[dgl.NID]]), self.expected[seeds]) < 1e-6
        )
