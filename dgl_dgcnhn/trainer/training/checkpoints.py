"""Atomic checkpoints, with rows under their global ids so that any rank count can resume them."""

import logging
from pathlib import Path

import numpy as np
import torch

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.distributed.folder import seen_by_all, shared_folder
from dgl_dgcnhn.trainer.rows import Arrays, Column, RankFiles, as_arrays
from dgl_dgcnhn.trainer.run_folder import (
    STATE_FILE,
    Parameter,
    Progress,
    State,
    checkpoint_path,
    newest_first,
    set_aside_path,
)
from dgl_dgcnhn.trainer.training.local_model import Parameters
from dgl_dgcnhn.trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

KEPT = 2


def save(folder: Path, trainer: Trainer, progress: Progress, best: Parameters | None) -> None:
    model = trainer.model
    world = trainer.model.world
    world.doing = f"the checkpoint after step {progress.step}"
    trainer.free_buffers()
    arrays: Arrays = {}
    for name, weight in model.parameters.items():
        now, first, second = (model.stored(name, x).cpu().numpy() for x in (weight, *trainer.adam.moments[name]))
        record = Parameter(now, first, second, None if best is None else best[name].cpu().numpy())
        arrays |= as_arrays(name, record, None if name in model.dense else model.piece.nodes[name].owned_ids)
    with shared_folder(checkpoint_path(folder, progress.step), world) as out:
        out.write_rows(arrays)
        out.write_record(STATE_FILE, State(world.size, progress))
    with world.together(), files.writing(folder):
        if world.leads:
            for stale in (*newest_first(folder)[KEPT:], *files.unfinished_in(folder)):
                files.remove(stale)


def _load(path: Path, trainer: Trainer) -> tuple[Progress, Parameters | None]:
    model = trainer.model
    state = files.read_record(path / STATE_FILE, State)
    stored = RankFiles(path, state.ranks)
    best = {}

    def read(column: Column, ids: np.ndarray | None, *columns: slice) -> torch.Tensor:
        return torch.from_numpy(column.whole() if ids is None else column.take(ids, *columns)).to(model.world.device)

    for name, weight in model.parameters.items():
        record: Parameter[Column] = stored.record(name, Parameter)
        held = model.mode.held_ids.get(name), model.mode.held_columns
        weight.data.copy_(read(record.weight, *held))
        trainer.adam.restore(name, state.progress.step, read(record.exp_avg, *held), read(record.exp_avg_sq, *held))
        if record.best and state.progress.best_epoch is not None:
            best[name] = read(record.best, None if name in model.dense else model.piece.nodes[name].owned_ids)
    return state.progress, best or None


def restore(folder: Path, trainer: Trainer) -> tuple[Progress, Parameters | None] | None:
    """From the newest whole checkpoint, or None if there never was one."""
    world = trainer.model.world
    world.doing = "restoring a checkpoint"
    candidates = world.gather(newest_first(folder))[0]
    for tried, path in enumerate(candidates):
        seen_by_all(path, world)
        try:
            with world.together():
                restored = _load(path, trainer)
        except files.DamagedFile as error:
            reason = str(error).rpartition(". ")[0]
            if tried + 1 == len(candidates):
                raise UserError(f"No checkpoint is whole: {reason}. Restore one, or train to another --out.") from None
            log.warning("Warning: passing over checkpoint %s, because %s.", path.name, reason)
            continue
        with world.together(), files.writing(folder):
            # Set aside, or they would count among the newest and push out a good one.
            for damaged in candidates[:tried] if world.leads else ():
                files.remove(set_aside_path(damaged))
                files.publish(damaged, set_aside_path(damaged))
        return restored
    return None
