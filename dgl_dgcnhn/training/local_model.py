"""One rank's share of a model: its block of the graph, its rows, and the layers."""

from functools import cached_property, partial

import torch

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.graph.shard import Embeddings, Shard
from dgl_dgcnhn.model.losses import squared_norms
from dgl_dgcnhn.model.network import Network
from dgl_dgcnhn.model.recompute import RecomputingNetwork
from dgl_dgcnhn.parallel import mode_for
from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.evaluation import Evaluator, Outcome
from dgl_dgcnhn.ranking.owned import item_facts, rows_from_owners
from dgl_dgcnhn.ranking.scorers import DotProduct
from dgl_dgcnhn.store.parts import Part
from dgl_dgcnhn.store.rows import dense_name

Weights = dict[str, torch.Tensor]  # the tables by node type, and the dense weights by name


class Diverged(UserError):
    def __str__(self) -> str:
        return f"{self.args[0]}. Lower train.lr or model.layers, or find the layer with --debug."


class LocalModel:
    def __init__(self, part: Part, config: Config, world: World) -> None:
        """A collective."""
        self.part, self.config, self.world = part, config, world
        self.shard = Shard.from_part(part, world)
        self.mode = mode_for(config, world.size)(part, config, world)
        self.network = (RecomputingNetwork if config.runtime.recompute else Network)(config).to(world.device)
        self.dense: Weights = {dense_name(number): weight for number, weight in enumerate(self.network.parameters())}
        self.parameters: Weights = {**self.mode.tables.weight, **self.dense}

    def owned(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's share of a parameter, or of a tensor laid out like it."""
        return tensor.detach() if name in self.dense else self.mode.owned_rows(name, tensor.detach())

    def snapshot(self) -> Weights:
        return {name: self.owned(name, weight).clone() for name, weight in self.parameters.items()}

    def adopt(self, snapshot: Weights) -> None:
        """A collective."""
        for name, values in snapshot.items():
            self.parameters[name].data.copy_(values if name in self.dense else self.mode.held_rows(name, values))

    def layer_zero(self) -> Embeddings:
        """The owned rows, outside of a training step."""
        return {ntype: self.owned(ntype, table) for ntype, table in self.mode.tables().items()}

    def checked(self, final: Embeddings) -> Embeddings:
        """A collective."""
        if not all(self.world.gather(all(bool(squared_norms(rows).isfinite().all()) for rows in final.values()))):
            raise Diverged("The scores are not finite")
        return final

    @torch.no_grad()
    def embeddings(self) -> Embeddings:
        """A collective: the final embeddings of the owned nodes."""
        return self.checked(self.network(self.shard, self.layer_zero()))

    @cached_property
    def facts(self) -> ItemFacts:
        """A collective, the first time."""
        return item_facts(self.part, self.config.blend, self.world)

    def rank(self, evaluator: Evaluator, final: Embeddings) -> Outcome:
        """A collective."""
        embeddings = DotProduct(partial(rows_from_owners, self.part.nodes["item"], final["item"], self.world))
        ranker = self.facts.ranker(self.config.blend, embeddings)
        return evaluator.rank(ranker, final["user"][torch.from_numpy(evaluator.users)])
