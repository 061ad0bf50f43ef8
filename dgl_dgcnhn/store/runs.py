"""The files of a run folder."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NotRequired

import numpy as np
import pyarrow as pa
from typing_extensions import TypedDict

from dgl_dgcnhn.config import Settings, make_config
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.store.checkpoints import Epoch
from dgl_dgcnhn.store.contents import digest_of
from dgl_dgcnhn.store.dataset import Summary, read_ids
from dgl_dgcnhn.store.locks import Job
from dgl_dgcnhn.store.parts import MANIFEST_FILE

Scores = dict[str, float]  # by metric, such as recall@20
Intervals = dict[str, list[float]]  # by metric, the ends of a 95% interval
Attention = dict[str, dict[str, list[dict[str, float]]]]  # by node type, degree group, layer and normalization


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
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that last trained it. From version 4 on

    def data_digest(self) -> str:
        return digest_of([self.fingerprint, self.event_digest, self.summary])


class Baseline(TypedDict):
    settings: Settings  # of the blend that it is, without the prefix
    test: Scores
    interval: Intervals
    gain: Intervals  # of the model's result less this one's


class Comparison(TypedDict):
    users: int
    interval: Intervals  # of the model's results
    baselines: dict[str, Baseline]
    best: str
    verdict: str


class NewItems(Comparison):
    """Of items that a training was denied whole, ranked among themselves from their features."""

    items: int
    test: Scores


class RankerVerdict(Comparison):
    """Against the blend's sum, on validation users that the trees did not learn from."""

    kept: bool


class Tested(TypedDict):
    """Empty without test data."""

    test: Scores
    popular: Scores
    by_degree: dict[str, dict[str, int | float]]
    ranked: NotRequired[Literal["exactly", "by index"]]  # the model's lists. Before version 3, always exactly
    comparison: NotRequired[Comparison]
    by_kind: NotRequired[dict[str, dict[str, int | float]]]  # under blend.repeats: for new and for repeated pairs
    new_items: NotRequired[NewItems]
    new_users: NotRequired[Comparison]  # of users that were held out whole, from their attributes
    ranker: NotRequired[RankerVerdict]


class Metrics(Tested):
    validation: Scores
    kept_epoch: int
    epochs: int
    training_seconds: float
    ranks: int
    device: str
    attention: Attention
    model: NotRequired[str]  # the id of the model that these are of. Not in version 1
    trained_at: NotRequired[str]  # when its training ended, in ISO 8601. From version 4 on


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.info_file = self.path / "run.json"
        self.config_file = self.path / "config.yaml"
        self.history_file = self.path / "history.jsonl"
        self.metrics_file = self.path / "metrics.json"
        self.checkpoints = self.path / "checkpoints"
        self.model_folder = self.path / "model"
        self.search = self.path / "search"
        self.plan_file = self.search / "plan.json"
        self._inherited_file = self.path / "inherited.arrow"
        self.tensorboard = self.path / "tensorboard"
        self.scratch_parts = self.path / ".parts"
        self.scratch_update = self.path / ".update"
        self.updates_file = self.path / "updates.jsonl"

    def of_training(self) -> list[Path]:
        """Returns what only a job that goes on would read, and has rows or results of users."""
        return [
            self.checkpoints,
            self._inherited_file,
            self.scratch_parts,
            self.scratch_update,
            *self.search.glob("*.arrow"),
        ]

    def exists(self) -> bool:
        return self.info_file.exists()

    def finished(self) -> bool:
        return self.metrics_file.exists()

    def check_unused(self) -> None:
        if self.exists() or self.plan_file.exists():
            command = "`dgcnhn fit --resume`" if self.plan_file.exists() else "--resume"
            raise UserError(f"{self.path} already holds a run. Choose another --out, or continue it with {command}.")
        ours = self.config_file, self.history_file, self.metrics_file, self.checkpoints, self.model_folder
        for path in (*ours, self.path / MANIFEST_FILE):
            if path.exists():
                raise UserError(
                    f"{self.path} already holds {path.name}, which a run can't share. Choose another --out."
                )

    def info(self) -> RunInfo:
        if not self.exists():
            if self.plan_file.exists():
                raise UserError(f"The run in {self.path} has not finished. Continue it with `dgcnhn fit --resume`.")
            raise UserError(f"{self.path} holds no run. Give the --out folder of `dgcnhn fit` or `dgcnhn train`.")
        return files.read_record(self.info_file, RunInfo)

    def describe(self, info: RunInfo) -> None:
        files.write_record(self.info_file, info)
        files.write_text(self.config_file, make_config(info.settings).to_yaml())

    def ids(self, ntype: str) -> pa.Array:
        return read_ids(self.path, ntype)

    def write_inherited(self, pairs: np.ndarray) -> None:
        """[pairs, 2] global ids of user and item: the held-out pairs that the `init_from` run had learned."""
        with files.staged(self._inherited_file) as staging:
            write_arrays(staging, {"pairs": pairs})

    def inherited(self) -> np.ndarray | None:
        return ArrayFile(self._inherited_file)["pairs"] if self._inherited_file.exists() else None

    def write_history(self, records: Iterable[Epoch], mode: str = "w") -> None:
        lines = "".join(json.dumps(record) + "\n" for record in records)
        if mode == "w":
            files.write_text(self.history_file, lines)
            return
        with files.writing(self.history_file), open(self.history_file, mode) as file:
            file.write(lines)

    def history(self) -> list[Epoch]:
        with files.reading(self.history_file):
            return [json.loads(line) for line in self.history_file.read_text().splitlines()]
