"""An embedding for a user that training never saw. Needs no DGL."""

import numpy as np
import torch

from dgl_dgcnhn.kernels.norms import POWERS
from dgl_dgcnhn.model.mixing import Mixer
from dgl_dgcnhn.store.model import StoredModel


class FoldIn:
    """Runs the layers for one new user, from a zero layer 0, against the items' stored layers."""

    def __init__(self, stored: StoredModel) -> None:
        self.model, self.layers, self.degree = stored.config.model, stored.item_layers(), stored.items.degree
        self.mixers = torch.nn.ModuleList(Mixer(self.model) for _ in range(self.model.layers))
        for number, weight in enumerate(self.mixers.parameters()):
            weight.data.copy_(torch.tensor(stored.dense_weight(number)))

    @torch.no_grad()
    def embed(self, items: np.ndarray) -> torch.Tensor:
        """[1, dim]"""
        stored = [layer.take(items) for layer in self.layers]
        if not self.model.layers:  # plain matrix factorization has nothing to propagate
            return torch.from_numpy(stored[0]).mean(0, keepdim=True)
        rsqrt = torch.from_numpy(self.degree.take(items)).clamp(min=1).rsqrt()[None]
        weights = [rsqrt ** POWERS[norm][0] * len(items) ** (-POWERS[norm][1] / 2) for norm in self.model.norms]
        h = total = torch.zeros(1, self.model.dim)
        for mixer, rows in zip(self.mixers, stored, strict=True):
            h = mixer([weight @ torch.from_numpy(rows) for weight in weights], h)
            total = total + h
        return total / (self.model.layers + 1) if self.model.holistic else h
