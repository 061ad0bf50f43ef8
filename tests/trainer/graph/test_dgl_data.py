"""A DGL graph as DATA, and a rank's part as a DGL block."""

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from support import QUICK, awkward_matrix, flags

import dgl_dgcnhn
from dgl_dgcnhn import HybridConv, UserError, dgl

WHOLE = {"data.validation": 0, "data.test": 0}
LINKS = np.pad(awkward_matrix(20, 30), ((0, 2), (0, 3)))  # the last nodes have no edge
USERS, ITEMS = map(torch.tensor, np.nonzero(LINKS))
BUYS = {("customer", "buys", "book"): (USERS, ITEMS)}
BOUGHT = {("book", "bought", "customer"): (ITEMS, USERS)}


def graph_of(edges):
    counts = {"customer": 22, "book": 33, "author": 33}
    return dgl.heterograph(edges, {ntype: counts.get(ntype, 40) for etype in edges for ntype in etype[::2]})


def sizes(graph, **settings):
    summary = dgl_dgcnhn.inspect(graph, settings=WHOLE | {f"data.{key}": x for key, x in settings.items()})
    return [name for name, _ in summary["graph"].values()], summary["interactions"]


def test_embeddings_come_back_by_node_type_in_the_graphs_order(tmp_path, cli):
    model = dgl_dgcnhn.train(graph_of(BUYS | BOUGHT), tmp_path / "run", settings=QUICK | WHOLE)
    found = model.embeddings
    assert {ntype: x.shape for ntype, x in found.items()} == {"customer": (22, 16), "book": (33, 16)}
    model.export(tmp_path / "export")
    base = [pd.read_parquet(tmp_path / f"export/{name}.parquet") for name in ("users", "items")]
    h = torch.tensor(np.concatenate([np.stack(x.sort_values("id")["base_embedding"]) for x in base])).double()
    layers = [h, first := reference.layer(links := reference.square(LINKS), h), reference.layer(links, first)]
    assert reference.relative_error(torch.cat([found["customer"], found["book"]]), sum(layers) / 3) < 1e-5

    dgl.save_graphs(str(tmp_path / "graph.bin"), graph_of(BOUGHT))
    cli("partition", tmp_path / "graph.bin", "--parts", 2, "--out", tmp_path / "parts", *flags(WHOLE))
    of_parts = dgl_dgcnhn.train(tmp_path / "parts", tmp_path / "again", settings=QUICK).embeddings
    assert reference.relative_error(of_parts["book"], found["book"].double()) < 1e-4

    dgl_dgcnhn.forget(tmp_path / "run", 3)
    found["customer"][3] = 0
    assert torch.equal(dgl_dgcnhn.load(tmp_path / "run").embeddings["customer"], found["customer"])


def test_the_relation_is_found_or_named():
    views = {("customer", "views", "book"): (USERS[::2], ITEMS[::2])}
    wrote = {("author", "wrote", "book"): (ITEMS, ITEMS)}
    everything = ["customer", "book"], len(USERS)
    assert sizes(graph_of(BUYS | BOUGHT | wrote)) == everything
    assert sizes(graph_of(BUYS | views), relation="views") == (["customer", "book"], len(USERS[::2]))
    assert sizes(graph_of(BUYS | BOUGHT | views), relation="book,bought,customer") == everything
    unnamed = {("a", "to", "b"): (USERS, ITEMS), ("b", "from", "a"): (ITEMS, USERS)}
    assert sizes(graph_of(unnamed), relation="from")[0] == ["b", "a"]
    for edges, settings, cause in (
        (BUYS | views, {}, "several relations .* customer,buys,book, customer,views,book"),
        (unnamed, {}, "data.relation"),
        (BUYS, {"relation": "rates"}, "no relation 'rates'"),
        ({("a", "to", "a"): (USERS, ITEMS)}, {}, "two node types"),
    ):
        with pytest.raises(UserError, match=cause):
            sizes(graph_of(edges), **settings)


def test_edge_features_are_columns():
    graph = graph_of(BUYS)
    graph.edata["rating"] = torch.where(torch.arange(len(USERS)) % 4 == 0, 1.0, 5.0)[:, None]
    graph.edata["vector"] = torch.zeros(len(USERS), 3)
    assert sizes(graph)[1] == len(USERS) - len(USERS[::4])


def test_a_bad_file_of_graphs_is_refused(tmp_path, cli):
    dgl.save_graphs(str(path := tmp_path / "graphs.bin"), [graph_of(BUYS)] * 2)
    cli("inspect", path, fails="holds 2 graphs")
    whole = path.read_bytes()
    for length in (12, 4200, len(whole) // 2):
        path.write_bytes(whole[:length])
        cli("inspect", path, fails="Save the graph again")


def test_a_parts_block_gives_the_layer_of_the_whole_graph(tmp_path):
    dgl_dgcnhn.partition(graph_of(BUYS), tmp_path / "parts", parts=3, settings=WHOLE)
    part = dgl_dgcnhn.load_part(tmp_path / "parts")
    x = dict(zip(("user", "item"), torch.randn(55, 4).split([22, 33]), strict=True))
    h = {ntype: rows[part.owned(ntype)] for ntype, rows in x.items()}
    out = HybridConv()(part.block, (part.with_halo(h), h))
    found = torch.cat([part.fetch(ntype, out[ntype], torch.arange(part.num_nodes(ntype))) for ntype in x])
    expected = reference.layer(reference.square(LINKS), torch.cat(list(x.values())).double())
    assert reference.relative_error(found, expected) < 1e-6
    assert sorted(torch.stack(part.pairs(), 1).tolist()) == np.argwhere(LINKS).tolist()
    with pytest.raises(ValueError, match="owns 22 users"):
        part.with_halo({"user": x["item"]})
    with pytest.raises(UserError, match="holds no parts"):
        dgl_dgcnhn.load_part(tmp_path)
