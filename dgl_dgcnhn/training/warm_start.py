"""Starts from another run's weights, matched by raw id."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.runs import FinishedRun, RunFolder
from dgl_dgcnhn.training.trainer import Trainer

log = logging.getLogger(__name__)


def check_compatible(earlier: FinishedRun, config: Config) -> None:
    if earlier.config.model.dim != config.model.dim:
        raise UserError(
            f"{earlier.path} has {earlier.config.model.dim} columns, and this run {config.model.dim}. "
            f"Use --set model.dim={earlier.config.model.dim}, or leave out --init-from."
        )


def warm_start(trainer: Trainer, run: RunFolder, earlier: FinishedRun) -> None:
    """New users and items keep their random rows. Adam starts afresh."""
    stored = earlier.rows.files[0]
    for name, weight in trainer.parameters.items():
        if name not in trainer.tables.held_ids:
            if f"{name}.weight" in stored:
                weight.data.copy_(torch.tensor(stored[f"{name}.weight"]))
            continue
        ids, known = (source.ids(name).cast(pa.string()) for source in (run, earlier))
        old_number = pc.index_in(ids, known).fill_null(-1).to_numpy()
        log.info(f"{np.sum(old_number >= 0):,} of {len(ids):,} {name}s start from {earlier.path}.")
        old_number = old_number[trainer.tables.held_ids[name]]
        rows = np.flatnonzero(old_number >= 0)
        values = torch.from_numpy(earlier.rows.take(name, "weight", old_number[rows]))
        weight.data[torch.from_numpy(rows)] = values.to(weight.device)
