import gc
import weakref

import numpy as np
import pytest
import reference
import torch
from support import awkward_matrix

from dgl_dgcnhn import HybridConv, dgl
from dgl_dgcnhn.trainer.graph.shard import Shard

KERNELS = ["fused", "stock"]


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

    @pytest.mark.parametrize(("ours", "dgls"), [("left", "right"), ("symmetric", "both"), ("right", "left")])
    def test_edge_weights_and_their_gradient_are_those_of_graph_conv(self, ours, dgls):
        edges = self.links.nonzero()
        graph = dgl.graph(edges[torch.randperm(len(edges))].unbind(1), num_nodes=50)
        peer = dgl.nn.GraphConv(5, 5, dgls, weight=False, bias=False, allow_zero_in_degree=True)
        inputs = self.h.clone().requires_grad_(), torch.rand(len(edges), requires_grad=True)
        results = []
        for layer in (HybridConv(norms=[ours], residual=False), peer):
            out = layer(graph, inputs[0], edge_weight=inputs[1])
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

    def test_edge_weights_by_relation(self):
        users, items = map(torch.tensor, np.nonzero(self.matrix))
        edges = {("person", "buys", "book"): (users, items), ("book", "bought", "person"): (items, users)}
        graph = dgl.heterograph(edges, {"person": 20, "book": 30})
        x = {"person": self.h[:20], "book": self.h[20:]}
        out = HybridConv()(graph, x, {"buys": torch.zeros(len(users), 1), "bought": torch.ones(len(users))})
        assert torch.equal(out["book"], x["book"])
        assert reference.relative_error(out["person"], self.expected[:20]) < 1e-6
        for weights in (torch.ones(len(users)), {"sells": torch.ones(len(users))}, {"buys": torch.ones(3)}):
            with pytest.raises(ValueError, match="edge_weight"):
                HybridConv()(graph, x, weights)

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_under_autocast_it_computes_in_float32(self, kernel):
        before = torch.nn.Linear(5, 5)
        with torch.autocast("cpu", torch.bfloat16):
            out = HybridConv(kernel=kernel)(self.homogeneous(), h := before(self.h))
        assert h.dtype == torch.bfloat16
        assert reference.relative_error(out, reference.layer(self.links, h.double())) < 1e-6
        (expected,) = torch.autograd.grad(reference.layer(self.links, h.double()).sum(), before.bias, retain_graph=True)
        assert torch.autograd.grad(out.sum(), before.bias)[0] == pytest.approx(expected, rel=0.02)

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

    @pytest.mark.parametrize("kernel", KERNELS)
    @pytest.mark.parametrize("norms", [("left", "symmetric"), ("left",), ("symmetric", "right")])
    def test_sampled_edges_count_for_those_that_were_left_out(self, kernel, norms):
        graph, layer = self.homogeneous(), HybridConv(norms=norms, kernel=kernel)
        graph.ndata["degree"] = graph.in_degrees()
        dgl.seed(0)
        sampled = dgl.sampling.sample_neighbors(graph, graph.nodes(), 2)
        kept = torch.zeros_like(self.links).index_put_(sampled.edges()[::-1], torch.tensor(1.0).double())
        degree = self.links.sum(1)
        weighted = kept * (degree / kept.sum(1).clamp(min=1))[:, None]  # its rows add up to the true degrees
        h, exact = self.h.clone().requires_grad_(), self.h.double().requires_grad_()
        expected = reference.layer(weighted, exact, norms)
        assert reference.relative_error(layer(sampled, h), expected) < 1e-6
        block = dgl.to_block(sampled, graph.nodes())
        out = layer(block, h[block.srcdata[dgl.NID]])
        assert reference.relative_error(out, expected) < 1e-6
        (out.square().sum() + expected.square().sum()).backward()
        assert reference.relative_error(h.grad, exact.grad) < 1e-5

    def test_a_degree_that_changes(self):
        graph, layer = self.homogeneous(), HybridConv(norms=["symmetric"], residual=False)
        plain = layer(graph, self.h)
        graph.ndata["degree"] = 2 * graph.in_degrees()
        assert reference.relative_error(layer(graph, self.h), plain / 2) < 1e-6
        graph.ndata["degree"].mul_(2)
        assert reference.relative_error(layer(graph, self.h), plain / 4) < 1e-6

    def test_under_heterographconv_each_relation_is_built_once_and_freed_with_its_users(self, monkeypatch):
        built, of = [], Shard.of
        monkeypatch.setattr(Shard, "of", lambda *arguments: built.append(weakref.ref(s := of(*arguments))) or s)
        users, items = map(torch.tensor, np.nonzero(self.matrix))
        edges = {("person", "buys", "book"): (users, items), ("book", "bought", "person"): (items, users)}
        graph = dgl.heterograph(edges, {"person": 20, "book": 30})
        layer = dgl.nn.HeteroGraphConv(dict.fromkeys(graph.etypes, HybridConv()))
        for _ in range(3):
            with graph.local_scope():
                out = layer(graph, {"person": self.h[:20], "book": self.h[20:]})
        assert reference.relative_error(torch.cat([out["person"], out["book"]]), self.expected) < 1e-6
        assert len(built) == 2
        del graph, layer
        gc.collect()
        assert [shard() for shard in built] == [None, None]


class TestSeveralRelationsIntoOneType:
    """Each of 4 users views, carts and buys all of 6 items."""

    def graph(self):
        users, items = torch.cartesian_prod(torch.arange(4), torch.arange(6)).T
        edges = {("item", name, "user"): (items, users) for name in ("viewed", "carted", "bought")}
        return dgl.heterograph(edges | {("user", "likes", "item"): (users, items)})

    def users(self, graph, layers, aggregate="sum"):
        """Returns their next value, from 1 for a user and 10 for an item."""
        h = {ntype: torch.full((graph.num_src_nodes(ntype), 3), x) for ntype, x in (("user", 1.0), ("item", 10.0))}
        return dgl.nn.HeteroGraphConv(layers, aggregate)(graph, h)["user"]

    def layers(self, **options):
        return {name: HybridConv(norms=["left"], **options) for name in self.graph().etypes}

    @pytest.mark.parametrize(("aggregate", "expected"), [("sum", 31), ("mean", 11), ("max", 11), ("stack", 11)])
    def test_the_residual_is_added_once(self, aggregate, expected):
        assert self.users(self.graph(), self.layers(), aggregate).detach().numpy() == pytest.approx(expected)

    @pytest.mark.parametrize("name", ["viewed", "carted", "bought"])
    def test_whichever_relations_have_it(self, name):
        layers = self.layers() | {name: HybridConv(norms=["left"], residual=False)}
        assert self.users(self.graph(), layers).numpy() == pytest.approx(31)

    def test_an_aggregator_of_the_users_own_must_add_it_itself(self):
        with pytest.raises(ValueError, match="residual=False"):
            self.users(self.graph(), self.layers(), lambda outputs, _: sum(outputs))
        own = self.users(self.graph(), self.layers(residual=False), lambda outputs, _: sum(outputs))
        assert own.numpy() == pytest.approx(30)

    @pytest.mark.parametrize("fanout", [2, -1])
    def test_a_block_gives_the_mean_over_all_relations_as_the_graph_does(self, fanout):
        graph = self.graph()
        graph.ndata["degree"] = {"user": torch.full((4,), 18), "item": torch.full((6,), 4)}
        seeds = {ntype: graph.nodes(ntype) for ntype in graph.ntypes}
        block = dgl.to_block(dgl.sampling.sample_neighbors(graph, seeds, fanout), seeds)
        for each in (graph, block):
            assert self.users(each, self.layers()).numpy() == pytest.approx(11)
