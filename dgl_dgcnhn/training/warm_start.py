"""Starts from another run's weights, matched by raw id."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.runs import FinishedRun, RunFolder
from dgl_dgcnhn.training.local_model import LocalModel

log = logging.getLogger(__name__)


def check_compatible(earlier: FinishedRun, config: Config) -> None:
    if earlier.config.model.dim != config.model.dim:
        raise UserError(
            f"{earlier.path} has {earlier.config.model.dim} columns, and this run {config.model.dim}. "
            f"Use --set model.dim={earlier.config.model.dim}, or leave out --init-from."
        )


def warm_start(model: LocalModel, run: RunFolder, earlier: FinishedRun) -> None:
    """New users and items keep their random rows. Adam starts afresh."""
    for number, weight in enumerate(model.dense.values()):
        if (stored := earlier.model.dense_weight(number)) is not None:
            weight.data.copy_(torch.from_numpy(stored))
    for ntype, weight in model.mode.tables.weight.items():
        ids, known = (source.ids(ntype).cast(pa.string()) for source in (run, earlier))
        old_number = pc.index_in(ids, known).fill_null(-1).to_numpy()
        log.info(f"{np.sum(old_number >= 0):,} of {len(ids):,} {ntype}s start from {earlier.path}.")
        old_number = old_number[model.mode.held_ids[ntype]]
        rows = np.flatnonzero(old_number >= 0)
        values = torch.from_numpy(earlier.model.nodes(ntype).weight.take(old_number[rows]))
        weight.data[torch.from_numpy(rows)] = values.to(weight.device)
