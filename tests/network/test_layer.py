import gc
import weakref

import numpy as np
import pytest
import reference
import torch
from support import awkward_matrix

from dgl_dgcnhn import HybridConv, dgl
from dgl_dgcnhn.graph.shard import Shard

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
