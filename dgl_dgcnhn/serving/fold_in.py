"""The layers for a few users, against the items' stored layers. Needs no DGL."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.kernels.norms import POWERS
from dgl_dgcnhn.model.mixing import Mixer
from dgl_dgcnhn.store.model import StoredModel


class _Step(NamedTuple):
    h: torch.Tensor  # the users' input
    aggregates: list[torch.Tensor]
    edges: list[csr_array]  # for each normalization, users x the items that any of them has
    rows: np.ndarray  # those items' input
    out: torch.Tensor


class FoldIn:
    """The users hear their items, which don't hear them. `base` is their layer 0, and `links` users x all items."""

    def __init__(self, stored: StoredModel) -> None:
        self.model, self.layers, self.degree = stored.config.model, stored.item_layers(), stored.items.degree
        self.mixers = [Mixer(self.model) for _ in range(self.model.layers)]
        for number, weight in enumerate(torch.nn.ModuleList(self.mixers).parameters()):
            weight.data.copy_(torch.tensor(stored.dense_weight(number)))

    def _steps(self, base: torch.Tensor, links: csr_array) -> Iterator[_Step]:
        (items, columns), sizes = np.unique(links.indices, return_inverse=True), np.diff(links.indptr)
        theirs, own = self.degree.take(items).clip(min=1)[columns] ** -0.5, sizes.repeat(sizes) ** -0.5
        weights = ((theirs ** POWERS[norm][0] * own ** POWERS[norm][1]).astype(np.float32) for norm in self.model.norms)
        edges, h = [csr_array((each, columns, links.indptr), (len(sizes), len(items))) for each in weights], base
        for mixer, layer in zip(self.mixers, self.layers, strict=True):
            rows = layer.take(items)
            aggregates = [torch.from_numpy(each @ rows) for each in edges]
            yield _Step(h, aggregates, edges, rows, h := mixer(aggregates, h))

    @torch.no_grad()
    def embed(self, base: torch.Tensor, links: csr_array) -> torch.Tensor:
        outputs = [base, *(step.out for step in self._steps(base, links))]
        return torch.stack(outputs).mean(0) if self.model.holistic else outputs[-1]

    @torch.no_grad()
    def by_item(self, base: torch.Tensor, links: csr_array) -> np.ndarray:
        """[items, dim]: what each item of one user sends into its embedding, under the attention as it falls.

        With what remains of `base`, they add up to the embedding.
        """
        model, parts = self.model, np.zeros((links.nnz, self.model.dim), np.float32)
        for layer, (mixer, step) in enumerate(zip(self.mixers, self._steps(base, links), strict=True), 1):
            carrying = model.layers - layer + 1 if model.residual else 1  # the outputs that hold this layer's messages
            kept = carrying / (model.layers + 1) if model.holistic else model.residual or layer == model.layers
            even = torch.full([len(model.norms)], 1 / len(model.norms))
            shares = even if mixer.is_average else mixer.weights(step.aggregates, step.h)[0]
            parts += kept * (shares.numpy() @ [each.data for each in step.edges])[:, None] * step.rows
        return parts
