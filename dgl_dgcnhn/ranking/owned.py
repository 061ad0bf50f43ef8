"""What ranking needs from a rank's part."""

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.store.parts import Nodes, Part


def _matrix(part: Part, indptr: np.ndarray, items: np.ndarray) -> csr_array:
    shape = part.nodes["user"].owned, part.nodes["item"].total
    return csr_array((np.ones(len(items), bool), items, indptr.astype(np.int32)), shape=shape)


def held_out(part: Part, split: str) -> csr_array:
    return _matrix(part, part.held_out[split].indptr, part.held_out[split].indices)


def seen_before(part: Part, split: str) -> csr_array:
    """What the owned users' lists leave out: train items, and for the test split validation items too."""
    train = _matrix(part, part.nodes["user"].indptr, part.train_items())
    return train + held_out(part, "valid") if split == "test" else train


def rows_from_owners(nodes: Nodes, owned: torch.Tensor, world: World, ids: np.ndarray) -> torch.Tensor:
    """A collective: the rows of the global `ids`, which ascend, when each rank has only its `owned` ones."""
    at = np.searchsorted(ids, nodes.owned_ids).clip(max=len(ids) - 1)
    mine = np.flatnonzero(ids[at] == nodes.owned_ids)
    block = owned.new_zeros(len(ids), *owned.shape[1:])
    block[torch.from_numpy(at[mine])] = owned[torch.from_numpy(mine)]
    return world.sum(block)


def all_degrees(nodes: Nodes, world: World) -> np.ndarray:
    """A collective: every node's degree, by global id."""
    degree = np.zeros(nodes.total, np.int32)
    degree[nodes.owned_ids] = nodes.owned_degree
    return world.sum(torch.from_numpy(degree)).numpy()
