"""One rank's part of a partitioned graph, for a model of the user's own."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dgl_dgcnhn.common.dgl_import import dgl
from dgl_dgcnhn.data.summary import NODE_TYPES, read_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage.locations import Location, location
from dgl_dgcnhn.trainer.distributed.exchange import Exchange
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph.shard import LIKED_BY, LIKES
from dgl_dgcnhn.trainer.parts import Part, parts_in
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training.source import agree_on_parts, from_parts


def _as_block(part: Part) -> Any:
    edges = {}
    for etype in (LIKED_BY, LIKES):
        nodes = part.nodes[etype[2]]
        arrays = nodes.indptr, nodes.indices, np.arange(len(nodes.indices))
        edges[etype] = "csc", tuple(torch.from_numpy(each).long() for each in arrays)
    block = dgl.create_block(
        edges,
        num_src_nodes={ntype: len(nodes.ids) for ntype, nodes in part.nodes.items()},
        num_dst_nodes={ntype: nodes.owned for ntype, nodes in part.nodes.items()},
    )
    for ntype, nodes in part.nodes.items():
        for name, values in ((dgl.NID, nodes.ids), ("degree", nodes.degree)):
            block.srcnodes[ntype].data[name] = torch.from_numpy(values).long()
            block.dstnodes[ntype].data[name] = torch.from_numpy(values[: nodes.owned]).long()
    return block


class GraphPart:
    """The node types are "user" and "item", and a node's id is its number in the whole graph.

    `block` is a DGL block on the CPU, of the training edges into the nodes that this rank owns. Its destinations are
    those nodes, and its sources are the same nodes and then their halo. Both have `dgl.NID` and "degree".
    """

    def __init__(self, folder: Location, part: Part, world: World) -> None:
        self._folder = folder
        self._part = part
        self._world = world
        self.device = world.device
        self.block = _as_block(part)
        self._halos = {
            ntype: Exchange(world, torch.from_numpy(nodes.halo).to(self.device), nodes.offsets.tolist())
            for ntype, nodes in part.nodes.items()
            if world.size > 1
        }

    def num_nodes(self, ntype: str) -> int:
        """Returns their number in the whole graph."""
        return self._part.nodes[ntype].total

    def owned(self, ntype: str) -> Tensor:
        """Returns the ids of this rank's nodes, in the order of their rows."""
        return self.block.dstnodes[ntype].data[dgl.NID].to(self.device)

    def raw_ids(self, ntype: str) -> pa.Array:
        """Returns each node's id in the log, by its id in the graph."""
        return read_ids(self._folder, ntype)

    def pairs(self, split: str = "train") -> tuple[Tensor, Tensor]:
        """Returns the user ids and the item ids of the owned users' pairs in "train", "valid" or "test"."""
        if split not in ("train", "valid", "test"):
            raise UserError(f"There is no split {split!r}. Name train, valid or test.")
        part = self._part
        rows, items = (part.train_pairs().matrix if split == "train" else part.truth(split, repeats=False)).nonzero()
        users = part.nodes["user"].ids[rows]
        return torch.from_numpy(users).long().to(self.device), torch.from_numpy(items).long().to(self.device)

    def _checked(self, ntype: str, rows: Tensor) -> Tensor:
        """Returns them as a table of two dimensions."""
        if len(rows) != (owned := self._part.nodes[ntype].owned):
            raise ValueError(f"This rank owns {owned} {ntype}s, but got {len(rows)} rows. Pass one for each.")
        return rows.reshape(owned, rows.shape[1:].numel())

    def with_halo(self, h: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A collective: from the owned nodes' rows, returns those of the block's sources. Gradients go back."""
        tables = {ntype: self._checked(ntype, h[ntype]) for ntype in sorted(h)}
        if self._halos:
            arrivals = {ntype: self._halos[ntype].start_appending(rows, rows.dtype) for ntype, rows in tables.items()}
            tables = {ntype: arrival() for ntype, arrival in arrivals.items()}
        return {ntype: tables[ntype].reshape(len(tables[ntype]), *h[ntype].shape[1:]) for ntype in h}

    @cached_property
    def _positions(self) -> dict[str, Tensor]:
        """By id: a node's row in all ranks' tables laid end to end."""
        ids = {ntype: self._world.concatenate(self._part.nodes[ntype].owned_ids) for ntype in NODE_TYPES}
        return {ntype: torch.from_numpy(np.argsort(ids[ntype])).to(self.device) for ntype in NODE_TYPES}

    def fetch(self, ntype: str, rows: Tensor, ids: Tensor) -> Tensor:
        """A collective: from the owned nodes' `rows`, returns those of any `ids`. Gradients go back to the owners."""
        table = self._checked(ntype, rows)
        positions = self._positions[ntype][ids]
        if self._halos:
            distinct, positions = positions.unique(return_inverse=True)
            table = Exchange(self._world, distinct, self._part.nodes[ntype].offsets.tolist()).start_fetching(table)()
        return table[positions].reshape(*ids.shape, *rows.shape[1:])


def load_part(parts: str | Location, device: str = "cpu") -> GraphPart:
    """Returns this rank's part. Every rank calls it, and their number need not be that of the parts."""
    config = TrainerConfig.of({"runtime.device": device, "runtime.column_ranks": 1})
    folder = location(parts)
    with joined(config.runtime) as world:
        with world.together():
            if not parts_in(folder):
                raise UserError(f"{folder} holds no parts. Give the --out folder of `dgcnhn partition`.")
        agree_on_parts(folder, world)
        return GraphPart(folder, from_parts(folder, config, world, lambda _: None).part, world)
