"""PyTorch Geometric's LightGCN, given every help: a CSR matrix that is normalized once, our node order, sampler and
schedule, and fused Adam. It takes the same steps as our own LightGCN does on independent triples."""

import warnings

import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.models import LightGCN
from torch_geometric.utils import to_torch_csr_tensor

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.trainer.training.trainer import Trainer

LIGHTGCN: Settings = {"model.layers": 3, "model.norms": "symmetric", "model.residual": False}
TRIPLES: Settings = {"train.positives": 1, "train.rivals": 1}


class Peer:
    def __init__(self, ours: Trainer, index_type: torch.dtype) -> None:
        """It starts from the weights of `ours`, which has the settings LIGHTGCN and TRIPLES."""
        warnings.filterwarnings("ignore", "Sparse")
        self.ours = ours
        self.device = ours.model.world.device
        users = ours.model.part.nodes["user"]
        self.users = users.owned
        weights = torch.cat([ours.model.layer_zero()[ntype].detach() for ntype in ("user", "item")])
        nodes, dim = weights.shape
        pairs = torch.stack(
            [torch.repeat_interleave(torch.tensor(users.indptr).diff()), torch.tensor(users.indices) + self.users]
        )
        edges, norms = gcn_norm(torch.cat([pairs, pairs.flip(0)], 1), None, nodes, add_self_loops=False)
        csr = to_torch_csr_tensor(edges, norms, nodes)
        indices = csr.crow_indices().to(index_type), csr.col_indices().to(index_type)
        self.adjacency = torch.sparse_csr_tensor(*indices, csr.values(), csr.shape).to(self.device)
        self.model = LightGCN(nodes, dim, ours.model.config.model.layers, normalize=False).to(self.device)
        self.model.embedding.weight.data = weights
        betas = ours.recipe.beta1, ours.recipe.beta2
        self.optimizer = torch.optim.Adam(self.model.parameters(), betas=betas, eps=ours.recipe.epsilon, fused=True)

    def step(self, step: int) -> None:
        batch = self.ours.sampler.draw(torch.tensor(step, device=self.device))
        labels = torch.stack([batch.users.repeat(2), batch.items.T.flatten() + self.users]).long()
        positive, negative = self.model(self.adjacency, labels).chunk(2)
        weights = self.model.embedding.weight
        draws = torch.bincount(torch.cat([batch.users, labels[1]]), minlength=len(weights))
        penalty = self.ours.recipe.l2 / 2 * (draws * weights.square().sum(1)).sum() / len(batch.users)
        (self.model.recommendation_loss(positive, negative, lambda_reg=0) + penalty).backward()
        self.optimizer.param_groups[0]["lr"] = self.ours.rate(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
