"""PyTorch Geometric's 3-layer LightGCN, given every help: a CSR matrix normalized once, our node order and sampler,
and fused Adam."""

import warnings

import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.models import LightGCN
from torch_geometric.utils import to_torch_csr_tensor

from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe
from dgl_dgcnhn.trainer.training.sampler import Sampler


class Peer:
    def __init__(self, part: Part, config: Config, world: World, index_type: torch.dtype) -> None:
        warnings.filterwarnings("ignore", "Sparse")
        self.recipe = Recipe.of(config, LogSize(*part.shape, len(part.nodes["user"].indices)))
        self.sampler = Sampler(part, config, self.recipe, world)
        self.device = world.device
        users = part.nodes["user"]
        self.users, nodes = users.owned, users.owned + part.nodes["item"].owned
        pairs = torch.stack(
            [torch.repeat_interleave(torch.tensor(users.indptr).diff()), torch.tensor(users.indices) + self.users]
        )
        edges, weights = gcn_norm(torch.cat([pairs, pairs.flip(0)], 1), None, nodes, add_self_loops=False)
        csr = to_torch_csr_tensor(edges, weights, nodes)
        indices = csr.crow_indices().to(index_type), csr.col_indices().to(index_type)
        self.adjacency = torch.sparse_csr_tensor(*indices, csr.values(), csr.shape).to(self.device)
        self.model = LightGCN(nodes, config.model.dim, num_layers=3, normalize=False).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=self.recipe.lr, fused=True)

    def step(self, step: int) -> None:
        batch = self.sampler.draw(torch.tensor(step, device=self.device))
        labels = torch.stack([batch.users.repeat(2), batch.items.T.flatten() + self.users]).long()
        positive, negative = self.model(self.adjacency, labels).chunk(2)
        self.model.recommendation_loss(positive, negative, node_id=labels.unique()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
