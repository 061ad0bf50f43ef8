"""What ranking needs from a rank's part."""

import logging
from collections.abc import Iterable

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.ranking.blend import ItemFacts, recent_counts
from dgl_dgcnhn.ranking.evaluation import Evaluator
from dgl_dgcnhn.ranking.holdout import sample_of_users
from dgl_dgcnhn.ranking.neighbours import by_source, weights_toward
from dgl_dgcnhn.store.parts import Nodes, Part

log = logging.getLogger(__name__)

LEAKED = "leaked"  # beside a part's valid and test: pairs that left them, because a warm start had learned them


def _matrix(part: Part, indptr: np.ndarray, items: np.ndarray) -> csr_array:
    shape = part.nodes["user"].owned, part.nodes["item"].total
    return csr_array((np.ones(len(items), bool), items, indptr.astype(np.int32)), shape=shape)


def held_out(part: Part, split: str) -> csr_array:
    return _matrix(part, part.held_out[split].indptr, part.held_out[split].indices)


def train_pairs(part: Part) -> csr_array:
    return _matrix(part, part.nodes["user"].indptr, part.train_items())


def seen_before(part: Part, split: str) -> csr_array:
    """What the owned users' lists leave out: train items, leaked ones, and for the test split validation items too."""
    known = [held_out(part, name) for name in part.held_out if name == LEAKED or (name, split) == ("valid", "test")]
    return sum(known, train_pairs(part))


def evaluator_of(part: Part, split: str, ks: Iterable[int], world: World, most_users: int = 0) -> Evaluator:
    users, truth = part.nodes["user"], held_out(part, split)
    if 0 < most_users < (count := sum(world.gather(np.count_nonzero(np.diff(truth.indptr))))):
        log.info(f"Validation ranks a fixed sample of {most_users:,} of {count:,} users; see eval.validation_users.")
        truth = sample_of_users(truth, users.owned_ids, np.ones(users.owned, bool), most_users, world)
    return Evaluator(seen_before(part, split), truth, users.owned_degree, ks, world)


def all_rows(owned_ids: np.ndarray, owned: csr_array, world: World) -> csr_array:
    """A collective: the whole matrix by global id, when each rank has the rows `owned_ids`."""
    ids, counts, columns = map(
        world.concatenate, (owned_ids, np.diff(owned.indptr).astype(np.int32), owned.indices.astype(np.int32))
    )
    values = np.ones(len(columns), bool) if owned.dtype == bool else world.concatenate(owned.data)
    indptr = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return csr_array((values, columns, indptr), shape=(len(ids), owned.shape[1]))[np.argsort(ids)]


def all_training(part: Part, world: World) -> tuple[csr_array, np.ndarray | None]:
    """A collective: all training pairs, and their ages if there are any."""
    ids, owned = part.nodes["user"].owned_ids, train_pairs(part)
    if part.ages is None:
        return all_rows(ids, owned, world), None
    aged = all_rows(ids, csr_array((part.ages, owned.indices, owned.indptr), shape=owned.shape), world)
    return csr_array((np.ones(aged.nnz, bool), aged.indices, aged.indptr), shape=aged.shape), aged.data


def rows_from_owners(nodes: Nodes, owned: torch.Tensor, world: World, ids: np.ndarray) -> torch.Tensor:
    """A collective: the rows of the global `ids`, which ascend, when each rank has only its `owned` ones."""
    at = np.searchsorted(ids, nodes.owned_ids).clip(max=len(ids) - 1)
    mine = np.flatnonzero(ids[at] == nodes.owned_ids)
    block = owned.new_zeros(len(ids), *owned.shape[1:])
    block[torch.from_numpy(at[mine])] = owned[torch.from_numpy(mine)]
    return world.sum(block)


def item_facts(part: Part, blend: BlendConfig, world: World) -> ItemFacts:
    """A collective. For the neighbours' weights every rank needs all training pairs, and solves for its own items."""
    items, recent, weights = part.nodes["item"], None, None
    degree = world.concatenate(items.owned_degree)[np.argsort(world.concatenate(items.owned_ids))]
    if part.ages is not None:
        counts = recent_counts(part.train_items(), part.ages, blend.half_life, items.total)
        recent = world.sum(torch.from_numpy(counts)).numpy()
    if blend.neighbours:
        train = all_rows(part.nodes["user"].owned_ids, train_pairs(part), world)
        with world.together():
            toward = weights_toward(train, blend, items.owned_ids)
        weights = by_source(all_rows(items.owned_ids, toward, world), degree, blend)
    return ItemFacts(degree, recent, weights)
