"""One rank's share of the graph, as a DGL block."""

from collections import deque
from typing import Any

import torch

from dgl_dgcnhn.common.dgl_import import DGLBlock, dgl
from dgl_dgcnhn.trainer.distributed.columns import ColumnRanks
from dgl_dgcnhn.trainer.distributed.exchange import Exchange
from dgl_dgcnhn.trainer.distributed.world import Pending, World
from dgl_dgcnhn.trainer.graph.relation import Adjacency, Relation
from dgl_dgcnhn.trainer.parts import Part

EdgeType = tuple[str, str, str]
ByNodeType = dict[str, torch.Tensor]  # by node type

LIKES: EdgeType = ("user", "likes", "item")
LIKED_BY: EdgeType = ("item", "liked_by", "user")


class Shard(DGLBlock):
    """Destinations are the owned nodes; sources are the owned nodes and then the halo.

    The block's own structure stays on the CPU, where pip's DGL needs it. DGL only compares a feature's device with
    `device` before it calls an operator, and ours read `relation`, whose arrays are on that device.
    """

    relations: dict[EdgeType, Relation]
    halos: dict[str, Exchange]
    relation: Relation  # on the one-relation view that `update_all` hands to an operator
    feature_device = torch.device("cpu")

    @property
    def device(self) -> torch.device:
        return self.feature_device

    def __getitem__(self, etype: Any) -> "Shard":
        view = super().__getitem__(etype)
        view.feature_device = self.device
        view.relation = self.relations[view.canonical_etypes[0]]
        return view

    @staticmethod
    def of(relations: dict[EdgeType, Relation], halos: dict[str, Exchange]) -> "Shard":
        no_edge_ids = torch.empty(0, dtype=torch.int32)
        block = dgl.create_block(
            {
                etype: ("csc", (r.incoming.indptr.int().cpu(), r.incoming.indices.cpu(), no_edge_ids))
                for etype, r in relations.items()
            },
            num_src_nodes={src: len(r.src_rsqrt) for (src, _, _), r in relations.items()},
            num_dst_nodes={dst: len(r.dst_rsqrt) for (_, _, dst), r in relations.items()},
        )
        block.__class__ = Shard
        block.relations = relations
        block.halos = halos
        block.feature_device = next(iter(relations.values())).dst_rsqrt.device
        return block

    @staticmethod
    def from_part(part: Part, world: World, columns: ColumnRanks) -> "Shard":
        """`world` has a rank for each part."""
        relations = {}
        for etype in (LIKED_BY, LIKES):
            src = part.nodes[etype[0]]
            dst = part.nodes[etype[2]]
            incoming = Adjacency(
                torch.from_numpy(dst.indptr).to(world.device), torch.from_numpy(dst.indices).to(world.device)
            )
            relations[etype] = Relation(incoming, torch.from_numpy(src.degree), torch.from_numpy(dst.owned_degree))
            relations[etype].columns = columns if columns.world.size > 1 else None
        if world.size == 1:
            relations[LIKES].outgoing = relations[LIKED_BY].incoming
            relations[LIKED_BY].outgoing = relations[LIKES].incoming
            return Shard.of(relations, {})
        halos = {
            ntype: Exchange(world, torch.from_numpy(nodes.halo).to(world.device), nodes.offsets.tolist())
            for ntype, nodes in part.nodes.items()
        }
        return Shard.of(relations, halos)


class Sources:
    """A queue of the rows that some layers gather: of one node type, the owned ones and then the halo's.

    Rows travel from when they are put in. A layer takes its relations in that order, so the types take turns at being
    first, and one's rows travel while the other's kernel runs.
    """

    def __init__(self, shard: Shard, h: ByNodeType, wire: torch.dtype, layers: int = 1) -> None:
        self._shard = shard
        self._wire = wire
        self._still_needed = layers * len(h)
        self._queue: deque[tuple[str, Pending]] = deque()
        for ntype, rows in h.items():
            self.put(ntype, rows)

    def put(self, ntype: str, rows: torch.Tensor) -> None:
        """A collective. The last layer's output goes nowhere."""
        if self._still_needed:
            self._still_needed -= 1
            halo = self._shard.halos.get(ntype)
            self._queue.append((ntype, halo.start_appending(rows, self._wire) if halo else lambda: rows))

    def take(self) -> tuple[EdgeType, torch.Tensor]:
        """Returns the next relation, and its sources' rows."""
        ntype, arrival = self._queue.popleft()
        return next(etype for etype in self._shard.relations if etype[0] == ntype), arrival()
