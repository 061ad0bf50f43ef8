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
from dgl_dgcnhn.store.dataset import SPLITS
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.parts import DISLIKES, Nodes, Part

log = logging.getLogger(__name__)

LEAKED = "leaked"  # beside a part's valid and test: pairs that left them, because a warm start had learned them


def history_before(part: Part, split: str) -> Pairs:
    """Of the owned users: train items, leaked ones, and for the test split validation items too."""
    known = [pairs for name, pairs in part.held_out.items() if name == LEAKED or (name, split) == ("valid", "test")]
    return sum(known, part.train_pairs())


def dislikes_before(part: Part, split: str) -> csr_array:
    """Returns the owned users' dislikes that lists for that split can know of."""
    if DISLIKES not in part.held_out:
        return csr_array(part.held_out[split].matrix.shape, dtype=bool)
    return part.held_out[DISLIKES].known_before(SPLITS.index(split))


def evaluator_of(
    part: Part, split: str, ks: Iterable[int], world: World, repeats: bool, most_users: int = 0
) -> Evaluator:
    users, truth = part.nodes["user"], part.held_out[split].matrix
    if 0 < most_users < (count := sum(world.gather(np.count_nonzero(np.diff(truth.indptr))))):
        log.info(f"Validation ranks a fixed sample of {most_users:,} of {count:,} users; see eval.validation_users.")
        truth = sample_of_users(truth, users.owned_ids, np.ones(users.owned, bool), most_users, world)
    return Evaluator(
        history_before(part, split), truth, users.owned_degree, ks, world, repeats, dislikes_before(part, split)
    )


def all_rows(owned_ids: np.ndarray, owned: csr_array, world: World) -> csr_array:
    """A collective: the whole matrix by global id, when each rank has the rows `owned_ids`."""
    ids, counts, columns = map(
        world.concatenate, (owned_ids, np.diff(owned.indptr).astype(np.int32), np.asarray(owned.indices, np.int32))
    )
    values = np.ones(len(columns), bool) if owned.dtype == bool else world.concatenate(owned.data)
    indptr = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return csr_array((values, columns, indptr), shape=(len(ids), owned.shape[1]))[np.argsort(ids)]


def all_pairs(owned_ids: np.ndarray, owned: Pairs, world: World) -> Pairs:
    """A collective: likewise, with the marks."""
    marks = {name: all_rows(owned_ids, owned.valued(owned.marks[name]), world).data for name in sorted(owned.marks)}
    return Pairs(all_rows(owned_ids, owned.matrix, world), marks)


def rows_from_owners(nodes: Nodes, owned: torch.Tensor, world: World, ids: np.ndarray) -> torch.Tensor:
    """A collective: the rows of the global `ids`, which ascend, when each rank has only its `owned` ones."""
    at = np.searchsorted(ids, nodes.owned_ids).clip(max=len(ids) - 1)
    mine = np.flatnonzero(ids[at] == nodes.owned_ids)
    block = owned.new_zeros(len(ids), *owned.shape[1:])
    block[torch.from_numpy(at[mine])] = owned[torch.from_numpy(mine)]
    return world.sum(block)


def item_degrees(part: Part, world: World) -> np.ndarray:
    """A collective: those of all items, by global id."""
    items = part.nodes["item"]
    return world.concatenate(items.owned_degree)[np.argsort(world.concatenate(items.owned_ids))]


def item_facts(part: Part, blend: BlendConfig, world: World) -> ItemFacts:
    """A collective. For the neighbours' weights every rank needs all training pairs, and solves for its own items."""
    items, degree, owned, weights = part.nodes["item"], item_degrees(part, world), part.train_pairs(), None
    if (recent := recent_counts(owned, blend.half_life)) is not None:
        recent = world.sum(torch.from_numpy(recent)).numpy()
    if blend.neighbours:
        train = all_rows(part.nodes["user"].owned_ids, owned.matrix, world)
        with world.together():
            toward = weights_toward(train, blend, items.owned_ids)
        toward = all_rows(items.owned_ids, toward, world)
        weights = by_source(toward, degree, blend)
    return ItemFacts(degree, recent, weights, part.features and part.features.rows)
