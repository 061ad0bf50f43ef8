"""Rows that ranks hold under their global ids, brought together. Each function is a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import Pairs, are_in
from dgl_dgcnhn.trainer.distributed.exchange import Exchange
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.parts import Nodes


def all_values(owned_ids: np.ndarray, owned: np.ndarray, world: World) -> np.ndarray:
    """Returns all ranks' rows in the order of their ids, when each has the rows `owned_ids`."""
    return world.concatenate(owned)[np.argsort(world.concatenate(owned_ids))]


def all_rows(owned_ids: np.ndarray, owned: csr_array, world: World) -> csr_array:
    """Returns all ranks' rows of a sparse matrix, in the order of their ids."""
    ids = world.concatenate(owned_ids)
    counts = world.concatenate(np.diff(owned.indptr).astype(np.int32))
    columns = world.concatenate(np.asarray(owned.indices, np.int32))
    values = np.ones(len(columns), bool) if owned.dtype == bool else world.concatenate(owned.data)
    indptr = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return csr_array((values, columns, indptr), shape=(len(ids), owned.shape[1]))[np.argsort(ids)]


def all_pairs(owned_ids: np.ndarray, owned: Pairs, world: World) -> Pairs:
    """Returns all ranks' users' pairs with their edge attributes, in the order of the users' ids."""
    edge_data = {
        name: all_rows(owned_ids, owned.valued(owned.edge_data[name]), world).data for name in sorted(owned.edge_data)
    }
    order = None if owned.order is None else all_rows(owned_ids, owned.order, world)
    return Pairs(all_rows(owned_ids, owned.matrix, world), edge_data, order)


def rows_from_owners(nodes: Nodes, owned: torch.Tensor, world: World, ids: np.ndarray) -> torch.Tensor:
    """Returns the rows of the global `ids`, which ascend, when each rank has only its `owned` ones."""
    at = np.searchsorted(ids, nodes.owned_ids)
    mine = np.flatnonzero(are_in(nodes.owned_ids, ids))
    block = owned.new_zeros(len(ids), *owned.shape[1:])
    block[torch.from_numpy(at[mine])] = owned[torch.from_numpy(mine)]
    return world.sum(block)


@contextmanager
def fetching_rows(nodes: Nodes, owned: torch.Tensor, world: World) -> Iterator[Callable[[np.ndarray], torch.Tensor]]:
    """Yields what returns the rows of some global ids, where each rank asks for others, and not equally often.

    A rank that is done goes on answering until all are. So no other collective may follow unequal numbers of calls.
    """
    position = np.argsort(world.concatenate(nodes.owned_ids))
    offsets = np.cumsum([0, *world.gather(nodes.owned)]).tolist()

    def exchanged(positions: np.ndarray) -> torch.Tensor:
        wanted = torch.from_numpy(positions).to(owned.device)
        return owned[wanted] if world.size == 1 else Exchange(world, wanted, offsets).start_fetching(owned)()

    def any_rank_asks(asks: bool) -> bool:
        return bool(world.sum(torch.tensor([int(asks)])))

    def rows_of(ids: np.ndarray) -> torch.Tensor:
        any_rank_asks(True)
        positions, places = np.unique(position[ids], return_inverse=True)
        return exchanged(positions)[torch.from_numpy(places).to(owned.device)]

    yield rows_of
    while any_rank_asks(False):
        exchanged(position[:0])
