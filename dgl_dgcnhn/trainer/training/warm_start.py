"""Starts from another run's weights, matched by raw id, and keeps what that run learned out of the metrics."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.summary import NODE_TYPES
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.embeddings import EarlierRun, StoredEmbeddings
from dgl_dgcnhn.trainer.parts import LEAKED, Part
from dgl_dgcnhn.trainer.run_folder import TrainingFolder
from dgl_dgcnhn.trainer.training.local_model import LocalModel

log = logging.getLogger(__name__)

_FEW_MATCHES = 0.2  # of the smaller run's ids


def copy_weights(stored: StoredEmbeddings, model: LocalModel, old_ids: dict[str, np.ndarray] | None = None) -> None:
    """A collective. `old_ids` has each node's id in `stored`, by default its own. One with -1 keeps its random row."""
    with model.world.together():
        for name, weight in model.dense.items():
            if (values := stored.whole(name)) is not None:
                weight.data.copy_(torch.from_numpy(values))
        for ntype, weight in model.mode.tables.weight.items():
            held = model.mode.held_ids[ntype]
            old = old_ids[ntype][held] if old_ids else held
            rows = np.flatnonzero(old >= 0)
            values = stored.nodes(ntype).weight.take(old[rows], model.mode.held_columns)
            weight.data[torch.from_numpy(rows)] = torch.from_numpy(values).to(weight.device)


class WarmStart:
    def __init__(self, run: TrainingFolder, earlier: EarlierRun) -> None:
        self._earlier = earlier
        self.old_ids = {}
        for ntype in NODE_TYPES:
            ids, known = (each.cast(pa.large_string()) for each in (run.ids(ntype), earlier.ids[ntype]))
            respelled = pc.index_in(canonical_ids(ids), canonical_ids(known))
            self.old_ids[ntype] = old = pc.coalesce(pc.index_in(ids, known), respelled).fill_null(-1).to_numpy()
            log.info(f"{np.sum(old >= 0):,} of {len(ids):,} {ntype}s start from {earlier.path}.")
            if np.sum(old >= 0) < _FEW_MATCHES * min(len(ids), len(known)):
                here = ids.filter(old < 0)[0].as_py()
                there = known.filter(pc.invert(pc.is_in(known, ids)))[0].as_py()
                log.warning(f"Warning: few {ntype} ids match. They look like {here!r} here, and {there!r} in that run.")

    def inherited(self, part: Part, fingerprint: str) -> np.ndarray:
        """[pairs, 2] global ids: the owned users' held-out pairs that the earlier run has learned."""
        rows, items = (part.held_out["valid"].matrix + part.held_out["test"].matrix).nonzero()
        pairs = np.stack([part.nodes["user"].ids[rows], items], 1).astype(np.int32)
        old_users = self.old_ids["user"][pairs[:, 0]]
        old_items = self.old_ids["item"][pairs[:, 1]]
        both = np.flatnonzero((old_users >= 0) & (old_items >= 0))
        stored = self._earlier.embeddings
        # With the very same splits, its whole history would wrongly count as learned.
        if not len(both) or (not stored.users.learned.exists() and self._earlier.fingerprint == fingerprint):
            return pairs[:0]
        users, row = np.unique(old_users[both], return_inverse=True)
        learned = stored.learned_pairs().take_sparse(users, len(self._earlier.ids["item"]))
        return pairs[both[learned[row, old_items[both]]]]


def without_leaks(part: Part, inherited: np.ndarray, world: World) -> Part:
    """A collective. The pairs leave validation and test, and count as seen, so they neither score nor crowd a list."""
    users = part.nodes["user"]
    items = part.nodes["item"].total
    leaked = csr_array((np.ones(len(inherited), bool), inherited.T), shape=(users.total, items))[users.owned_ids]
    held_out = {}
    learned = []
    for split, name in (("valid", "validation"), ("test", "test")):
        before = part.held_out[split]
        held_out[split] = before.where(~(known := before.among(leaked)))
        learned.append(before.where(known))
        total, left = np.sum(world.gather((before.matrix.nnz, held_out[split].matrix.nnz)), 0)
        if left < total:
            rest = "" if left else f" None is left, so there are no {name} metrics."
            log.warning(
                f"Warning: the run of --init-from trained on {total - left:,} of the {total:,} {name} pairs. "
                f"They are left out of the metrics and the lists.{rest}"
            )
    return replace(part, held_out=part.held_out | held_out | {LEAKED: learned[0] + learned[1]})
