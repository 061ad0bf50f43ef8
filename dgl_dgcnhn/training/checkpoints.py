"""Atomic checkpoints, with rows under their global ids so that any rank count can resume them."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dgl_dgcnhn import storage
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.runs import RankFiles, rank_file
from dgl_dgcnhn.training.trainer import Trainer, Weights

log = logging.getLogger(__name__)

KEPT = 2
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Progress:
    """All that a run needs to go on, beside its weights and Adam's moments. Draws are a function of `step`."""

    step: int = 0
    epoch_loss: float = 0.0  # summed over the steps of the unfinished epoch
    epoch_seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0


@contextmanager
def shared_folder(path: Path, world: World) -> Iterator[Callable[..., None]]:
    """Yields a collective `write(stem, arrays, **json_files)`. The folder appears only if every rank wrote it all."""
    staging = storage.staging_path(path)

    def write(stem: str, arrays: dict[str, np.ndarray], **documents: dict[str, Any]) -> None:
        with world.together(), storage.writing(path):
            storage.write_arrays(rank_file(staging, world.rank, stem), arrays)
            for name, content in documents.items() if world.leads else ():
                storage.write_json(staging / f"{name}.json", content)

    with world.together(), storage.writing(path):
        if world.leads:
            storage.remove(staging)
            staging.mkdir(parents=True)
    try:
        yield write
    except UserError:
        if world.leads:
            storage.remove(staging)
        raise
    with world.together(), storage.writing(path):
        if world.leads:
            storage.publish(staging, path)


def _newest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


def save(folder: Path, trainer: Trainer, progress: Progress, best: Weights | None) -> Path:
    world, path = trainer.world, folder / f"step-{progress.step:09d}"
    trainer.pool.clear()
    arrays = {f"{ntype}.ids": nodes.owned_ids for ntype, nodes in trainer.part.nodes.items()}
    for name, weight in trainer.parameters.items():
        tensors = {"weight": weight} | {moment: trainer.optimizer.state[weight][moment] for moment in _MOMENTS}
        arrays |= {f"{name}.{kind}": trainer.owned(name, x).cpu().numpy() for kind, x in tensors.items()}
        if best is not None:
            arrays[f"{name}.best"] = best[name].cpu().numpy()
    with shared_folder(path, world) as write:
        write("rows", arrays, state={"ranks": world.size, "progress": asdict(progress)})
    with world.together(), storage.writing(folder):
        if world.leads:
            for stale in (*_newest_first(folder)[KEPT:], *folder.glob(".*.partial")):
                storage.remove(stale)
    return path


def _load(path: Path, trainer: Trainer) -> tuple[Progress, Weights | None]:
    with storage.reading(path / "state.json"):
        state = storage.read_json(path / "state.json")
        progress, files = Progress(**state["progress"]), RankFiles(path, state["ranks"])

    def read(name: str, kind: str, ids: dict[str, np.ndarray]) -> torch.Tensor:
        values = files.take(name, kind, ids[name]) if name in ids else files.files[0][f"{name}.{kind}"].copy()
        return torch.from_numpy(values).to(trainer.world.device)

    held, owned = trainer.tables.held_ids, {ntype: nodes.owned_ids for ntype, nodes in trainer.part.nodes.items()}
    for name, weight in trainer.parameters.items():
        weight.data.copy_(read(name, "weight", held))
        step = torch.tensor(progress.step, dtype=torch.float32, device=weight.device)
        trainer.optimizer.state[weight] = {"step": step} | {moment: read(name, moment, held) for moment in _MOMENTS}
    best = None if progress.best_epoch is None else {name: read(name, "best", owned) for name in trainer.parameters}
    return progress, best


def restore(folder: Path, trainer: Trainer) -> tuple[Progress, Weights | None] | None:
    """From the newest whole checkpoint, or None if there never was one."""
    world = trainer.world
    candidates = world.gather(_newest_first(folder))[0]
    for tried, path in enumerate(candidates):
        try:
            with world.together():
                restored = _load(path, trainer)
        except storage.DamagedFile as error:
            reason = str(error).rpartition(". ")[0]
            if tried + 1 == len(candidates):
                raise UserError(f"No checkpoint is whole: {reason}. Restore one, or train to another --out.") from None
            log.warning("Warning: passing over checkpoint %s, because %s.", path.name, reason)
            continue
        with world.together(), storage.writing(folder):
            # Set aside, or they would count among the newest and push out a good one.
            for damaged in candidates[:tried] if world.leads else ():
                storage.publish(damaged, damaged.with_name(f"damaged-{damaged.name}"))
        return restored
    return None
