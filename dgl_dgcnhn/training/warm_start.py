"""Starts from another run's weights, matched by raw id, and keeps what that run learned out of the metrics."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.distributed.folder import seen_by_all
from dgl_dgcnhn.distributed.rows import rows_from_owners
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.store.dataset import NODE_TYPES
from dgl_dgcnhn.store.parts import LEAKED, Part
from dgl_dgcnhn.store.published import FinishedRun
from dgl_dgcnhn.store.runs import RunFolder
from dgl_dgcnhn.training.local_model import LocalModel

log = logging.getLogger(__name__)

_FEW_MATCHES = 0.2  # of the smaller run's ids


def check_compatible(earlier: FinishedRun, config: Config) -> None:
    if earlier.config.model.dim != config.model.dim:
        raise UserError(
            f"{earlier.path} has {earlier.config.model.dim} columns, and this run {config.model.dim}. "
            f"Use --set model.dim={earlier.config.model.dim}, or leave out --init-from."
        )


def save_rows(path: Path, model: LocalModel) -> None:
    """A collective. Rank 0 writes all weights by global id."""
    weights = model.snapshot()
    for ntype, nodes in model.piece.nodes.items():
        weights[ntype] = rows_from_owners(nodes, weights[ntype], model.world, np.arange(nodes.total))
    with model.world.together():
        if model.world.leads:
            with files.staged(path) as staging:
                write_arrays(staging, {name: rows.cpu().numpy() for name, rows in weights.items()})


def load_rows(path: Path, model: LocalModel) -> None:
    """A collective. The model takes the weights that `save_rows` wrote of one with the same ids."""
    seen_by_all(path, model.world)
    with model.world.together():
        stored = ArrayFile(path)
        for name, weight in model.parameters.items():
            rows = (
                stored[name]
                if name in model.dense
                else stored[name][model.mode.held_ids[name], model.mode.held_columns]
            )
            weight.data.copy_(torch.tensor(rows))


class WarmStart:
    def __init__(self, run: RunFolder, earlier: FinishedRun) -> None:
        self._earlier = earlier
        self._old_number = {}
        for ntype in NODE_TYPES:
            ids, known = (source.ids(ntype).cast(pa.large_string()) for source in (run, earlier))
            respelled = pc.index_in(canonical_ids(ids), canonical_ids(known))  # earlier releases kept ids as typed
            self._old_number[ntype] = old = pc.coalesce(pc.index_in(ids, known), respelled).fill_null(-1).to_numpy()
            log.info(f"{np.sum(old >= 0):,} of {len(ids):,} {ntype}s start from {earlier.path}.")
            if np.sum(old >= 0) < _FEW_MATCHES * min(len(ids), len(known)):
                here = ids.filter(old < 0)[0].as_py()
                there = known.filter(pc.invert(pc.is_in(known, ids)))[0].as_py()
                log.warning(f"Warning: few {ntype} ids match. They look like {here!r} here, and {there!r} in that run.")

    def copy_weights(self, model: LocalModel) -> None:
        """New users and items keep their random rows. Adam starts afresh."""
        for number, weight in enumerate(model.dense.values()):
            if (stored := self._earlier.model.dense_weight(number)) is not None:
                weight.data.copy_(torch.from_numpy(stored))
        for ntype, weight in model.mode.tables.weight.items():
            old_number = self._old_number[ntype][model.mode.held_ids[ntype]]
            rows = np.flatnonzero(old_number >= 0)
            values = self._earlier.model.nodes(ntype).weight.take(old_number[rows], model.mode.held_columns)
            weight.data[torch.from_numpy(rows)] = torch.from_numpy(values).to(weight.device)

    def inherited(self, part: Part, fingerprint: str) -> np.ndarray:
        """[pairs, 2] global ids: the owned users' held-out pairs that the earlier run has learned."""
        rows, items = (part.held_out["valid"].matrix + part.held_out["test"].matrix).nonzero()
        pairs = np.stack([part.nodes["user"].ids[rows], items], 1).astype(np.int32)
        old_users = self._old_number["user"][pairs[:, 0]]
        old_items = self._old_number["item"][pairs[:, 1]]
        both = np.flatnonzero((old_users >= 0) & (old_items >= 0))
        stored = self._earlier.model.users
        # Version 1 doesn't tell its training pairs from its validation pairs, unless the splits are these very ones.
        if not len(both) or (not stored.learned.exists() and self._earlier.info().fingerprint == fingerprint):
            return pairs[:0]
        users, row = np.unique(old_users[both], return_inverse=True)
        column = stored.learned if stored.learned.exists() else stored.seen
        return pairs[both[column.take_sparse(users, self._earlier.summary["items"])[row, old_items[both]]]]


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
