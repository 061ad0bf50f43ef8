"""The paper's plain functions run under DGL, and the fused operators are held to them."""

import numpy as np
import pytest
import reference
import torch
from support import DEVICES, awkward_matrix, by_id, model_of

from dgl_dgcnhn import dgl
from dgl_dgcnhn.trainer.network import network, paper
from dgl_dgcnhn.trainer.network.losses import Batch, batch_loss, squared_norms

MATRIX = awkward_matrix(30, 40)


def by_the_paper(rows, triples):
    """The embeddings, the loss and its gradient, in float64."""
    users, items = map(torch.tensor, np.nonzero(MATRIX))
    edges = {("user", "likes", "item"): (users, items), ("item", "liked_by", "user"): (items, users)}
    graph = dgl.heterograph(edges, {"user": 30, "item": 40})
    rows = rows.detach().cpu().double().requires_grad_()
    base = {"user": rows[:30], "item": rows[30:]}
    final = paper.embeddings(graph, base, 3)
    loss = paper.bpr_loss(final, base, *triples, l2=0.1)
    return torch.cat([final["user"], final["item"]]), loss, torch.autograd.grad(loss, rows)[0]


def test_the_plain_functions_equal_dense_algebra():
    rows = torch.randn(70, 5, generator=torch.Generator().manual_seed(0))
    final, _, _ = by_the_paper(rows, torch.zeros(3, 1, dtype=torch.long))
    assert reference.relative_error(final, reference.network(reference.square(MATRIX), rows.double(), 3)) < 1e-12


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["stacked", "by layer", "stock"])
def test_what_training_runs_equals_the_plain_functions(way, device, monkeypatch):
    if way == "by layer":
        monkeypatch.setattr(network, "is_stacked", lambda config: False)
    kernel = "stock" if way == "stock" else "fused"
    model = model_of(MATRIX, {"model.layers": 3, "model.dim": 5, "runtime.kernel": kernel}, device)
    generator = torch.Generator().manual_seed(0)
    base = {
        t: torch.randn(x.shape, generator=generator).to(device).requires_grad_() for t, x in model.layer_zero().items()
    }
    drawn = torch.randint(30, (64, 3), generator=generator, dtype=torch.int32).to(device)
    final = model.network(model.shard, base)
    norms = {ntype: squared_norms(rows) for ntype, rows in base.items()}
    loss = (
        batch_loss(final, norms, [Batch(drawn[:, 0].contiguous(), drawn[:, 1:].contiguous())], 0.1, kernel=kernel) / 64
    )
    loss.backward()

    ids = [torch.tensor(model.part.nodes[ntype].ids).long() for ntype in ("user", "item", "item")]
    expected = by_the_paper(by_id(model, base), [each[rows] for each, rows in zip(ids, drawn.cpu().T, strict=True)])
    found = by_id(model, final), loss, by_id(model, {ntype: rows.grad for ntype, rows in base.items()})
    assert max(map(reference.relative_error, found, expected)) < 1e-5
