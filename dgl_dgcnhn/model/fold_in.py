"""An embedding for a user that training never saw. Needs no DGL."""

import numpy as np
import torch

from dgl_dgcnhn.kernels.norms import POWERS
from dgl_dgcnhn.model.mixing import Mixer
from dgl_dgcnhn.runs import FinishedRun, RankFiles


class FoldIn:
    """Runs the layers for one new user, from a zero layer 0, against the items' stored layers."""

    def __init__(self, run: FinishedRun) -> None:
        self.run, self.model = run, run.config.model
        self.layers = [RankFiles(run.model, run.ranks, f"layer{n}") for n in range(1, self.model.layers)]
        self.mixers = torch.nn.ModuleList(Mixer(self.model) for _ in range(self.model.layers))
        for number, weight in enumerate(self.mixers.parameters()):
            weight.data.copy_(torch.tensor(run.rows.files[0][f"dense.{number}.weight"]))

    @torch.no_grad()
    def embed(self, items: np.ndarray) -> torch.Tensor:
        """[1, dim]"""
        stored = [self.run.rows.take("item", "weight", items), *(f.take("item", "rows", items) for f in self.layers)]
        if not self.model.layers:  # plain matrix factorization has nothing to propagate
            return torch.from_numpy(stored[0]).mean(0, keepdim=True)
        rsqrt = torch.from_numpy(self.run.rows.take("item", "degree", items)).clamp(min=1).rsqrt()[None]
        weights = [rsqrt ** POWERS[norm][0] * len(items) ** (-POWERS[norm][1] / 2) for norm in self.model.norms]
        h = total = torch.zeros(1, self.model.dim)
        for mixer, rows in zip(self.mixers, stored, strict=True):
            h = mixer([weight @ torch.from_numpy(rows) for weight in weights], h)
            total = total + h
        return total / (self.model.layers + 1) if self.model.holistic else h
