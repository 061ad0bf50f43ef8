"""The files of a training's folder, its checkpoints among them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, NotRequired, TypeVar

import numpy as np
import pyarrow as pa
from typing_extensions import TypedDict

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.summary import Summary, read_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.contents import digest_of
from dgl_dgcnhn.storage.locations import Location, location
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.storage.settings_files import store_texts, with_texts, write_config
from dgl_dgcnhn.trainer.parts import MANIFEST_FILE

STATE_FILE = "state.json"

Rows = TypeVar("Rows")


Scores = dict[str, float]  # by metric, such as recall@20
Attention = dict[str, dict[str, list[dict[str, float]]]]  # by node type, degree group, layer and normalization


class Epoch(TypedDict):
    epoch: int
    loss: float
    seconds: float
    step: int
    lr: float
    # Of the seconds, the mean over the ranks. Before format version 4, an epoch lacks these six.
    compute_seconds: NotRequired[float]
    waiting_seconds: NotRequired[float]
    bytes_sent: NotRequired[int]  # by all ranks
    peak_memory_bytes: NotRequired[int]  # of any rank's device, so far
    slowest_rank: NotRequired[int]
    slowest_compute_seconds: NotRequired[float]
    validation: NotRequired[dict[str, float]]


@dataclass
class Progress:
    """All that a run needs to resume, beside its weights and Adam's moments. Draws are a function of `step`."""

    step: int = 0
    epoch_loss: float = 0.0  # summed over the steps of the unfinished epoch
    epoch_seconds: float = 0.0
    epoch_waiting_seconds: float = 0.0
    epoch_bytes_sent: int = 0
    history: list[Epoch] = field(default_factory=list)
    best_epoch: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0


@dataclass(frozen=True)
class State:
    ranks: int
    progress: Progress


@dataclass(frozen=True)
class Parameter(Generic[Rows]):
    """Of one table or dense weight."""

    weight: Rows
    exp_avg: Rows  # Adam's two moments
    exp_avg_sq: Rows
    best: Rows | None  # at the best validation so far


def checkpoint_path(folder: Location, step: int) -> Location:
    return folder / f"step-{step:09d}"


def set_aside_path(checkpoint: Location) -> Location:
    return checkpoint.with_name(f"damaged-{checkpoint.name}")


def newest_first(folder: Location) -> list[Location]:
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.exists()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


@dataclass(frozen=True)
class Origin:
    """The run that `--init-from` named."""

    path: str
    fingerprint: str


@dataclass(frozen=True)
class RunInfo:
    fingerprint: str
    summary: Summary
    settings: Settings
    init_from: Origin | None = None
    job: Job | None = None  # that last wrote it
    event_digest: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that last trained it

    def data_digest(self) -> str:
        return digest_of([self.fingerprint, self.event_digest, self.summary])


class TrainingFolder:
    def __init__(self, path: str | Location) -> None:
        self.path = location(path)
        self.info_file = self.path / "run.json"
        self.config_file = self.path / "config.yaml"
        self.history_file = self.path / "history.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model_folder = self.path / "model"
        self.inherited_file = self.path / "inherited.arrow"
        self.tensorboard = self.path / "tensorboard"
        self.scratch_parts = self.path / ".parts"

    def exists(self) -> bool:
        return self.info_file.exists()

    def check_unused(self, *others: Location) -> None:
        if self.exists():
            raise UserError(f"{self.path} already holds a run. Choose another --out, or continue it with --resume.")
        ours = self.config_file, self.history_file, self.checkpoints, self.model_folder, self.path / MANIFEST_FILE
        if taken := [path.name for path in (*ours, *others) if path.exists()]:
            raise UserError(f"{self.path} already holds {taken[0]}, which a run can't share. Choose another --out.")

    def info(self) -> RunInfo:
        info = files.read_record(self.info_file, RunInfo)
        return replace(info, settings=with_texts(info.settings, self.path))

    def write_info(self, info: RunInfo) -> None:
        files.write_record(self.info_file, replace(info, settings=store_texts(info.settings, self.path)))

    def describe(self, info: RunInfo) -> None:
        self.write_info(info)
        write_config(self.config_file, info.settings)

    def ids(self, ntype: str) -> pa.Array:
        return read_ids(self.path, ntype)

    def write_inherited(self, pairs: np.ndarray) -> None:
        """[pairs, 2] global ids of user and item: the held-out pairs that the `init_from` run had learned."""
        with files.staged(self.inherited_file) as staging:
            write_arrays(staging, {"pairs": pairs})

    def inherited(self) -> np.ndarray | None:
        return ArrayFile(self.inherited_file)["pairs"] if self.inherited_file.exists() else None

    def write_history(self, records: Sequence[Epoch], stored: int = 0) -> None:
        """The file has the first `stored` of them already."""
        if stored and isinstance(self.history_file, Path):
            with files.writing(self.history_file), open(self.history_file, "a") as file:
                file.writelines(json.dumps(record) + "\n" for record in records[stored:])
        else:
            files.write_text(self.history_file, "".join(json.dumps(record) + "\n" for record in records))

    def history(self) -> list[Epoch]:
        with files.reading(self.history_file):
            return [json.loads(line) for line in self.history_file.read_text().splitlines()]
