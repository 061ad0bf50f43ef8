"""Atomic checkpoints, with rows under their global ids so that any rank count can resume them."""

import logging

import numpy as np
import torch
from torch.profiler import record_function

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location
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
from dgl_dgcnhn.trainer.training.local_model import LocalModel, Parameters
from dgl_dgcnhn.trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

KEPT = 2


@record_function("checkpoint")
def save(folder: Location, trainer: Trainer, progress: Progress, best: Parameters | None) -> None:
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


def _files_to_read(path: Location, ranks: int, model: LocalModel) -> RankFiles:
    """A rank that holds the rows that it wrote needs no other's file."""
    rank = model.world.rank
    if ranks == model.world.size > 1 and sum(map(len, model.mode.held_ids.values())) < sum(model.part.shape):
        own = RankFiles(path, range(rank, rank + 1))
        if all(np.array_equal(own.files[0][f"{ntype}.ids"], ids) for ntype, ids in model.mode.held_ids.items()):
            return own
    return RankFiles(path, ranks)


def _load(path: Location, trainer: Trainer) -> tuple[Progress, Parameters | None]:
    model = trainer.model
    state = files.read_record(path / STATE_FILE, State)
    stored = _files_to_read(path, state.ranks, model)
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


def restore(folder: Location, trainer: Trainer) -> tuple[Progress, Parameters | None] | None:
    """From the newest whole checkpoint, or None if there never was one."""
    world = trainer.model.world
    world.doing = "restoring a checkpoint"
    candidates = world.from_leader(lambda: newest_first(folder))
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
