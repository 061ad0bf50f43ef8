"""The files of a search: `tune`'s folder, and `fit`'s within its run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgl_dgcnhn.config import Settings
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.store.locks import Job
from dgl_dgcnhn.store.runs import Comparison, NewItems, RankerVerdict, RunFolder, Scores, Tested


@dataclass(frozen=True)
class Trial:
    number: int
    point: Settings  # its coordinates in the search
    settings: Settings  # those that it ran with or chose, beside the stated ones
    score: float | None  # on validation data; None if it failed
    seconds: float
    validation: Scores = field(default_factory=dict)
    epochs: float | None = None  # of its weights, with those of the trials that it went on from


@dataclass(frozen=True)
class Trials:
    trials: list[Trial]


@dataclass(frozen=True)
class Identity:
    """What a continued `tune` must repeat."""

    fingerprint: str
    settings: Settings
    search: Settings
    event_digest: str | None = None


def _optuna_trials(journal: Path) -> list[Trial]:
    """Format version 1 kept its trials in Optuna's journal, a line for each operation."""
    set_parameter = 5
    set_state = 6
    set_attribute = 8
    complete = 1
    pruned = 2
    points: dict[int, Settings] = {}
    epochs = {}
    trials = []
    with files.reading(journal):
        for line in journal.read_text().split("\n")[:-1]:  # a line without its end was cut short
            entry = json.loads(line)
            operation = entry["op_code"]
            number = entry.get("trial_id")
            if operation == set_parameter:
                distribution = json.loads(entry["distribution"])
                value = entry["param_value_internal"]
                if choices := distribution["attributes"].get("choices"):
                    value = choices[int(value)]
                points.setdefault(number, {})[entry["param_name"]] = value
            elif operation == set_attribute:
                epochs[number] = {"train.epochs": entry["user_attr"]["epochs"]}
            elif operation == set_state and entry["state"] in (complete, pruned):
                score = entry["values"][0] if entry["state"] == complete else None
                trials.append(Trial(number, points[number], points[number] | epochs.get(number, {}), score, 0.0))
    return trials


class TuneFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity_file = path / "tune.json"
        self.best_file = path / "best.yaml"
        self._trials_file = path / "trials.json"

    def identity(self) -> Identity | None:
        return files.read_record(self.identity_file, Identity) if self.identity_file.exists() else None

    def trials(self) -> list[Trial]:
        if self._trials_file.exists():
            return files.read_record(self._trials_file, Trials).trials
        return _optuna_trials(self.path / "trials.log") if (self.path / "trials.log").exists() else []

    def write_trials(self, trials: list[Trial]) -> None:
        files.write_record(self._trials_file, Trials(trials))

    def refit(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / f"refit-{trial.number}")


@dataclass
class Costs:
    """Measured seconds, from which `fit` foresees what a trial and its ending will take."""

    unit_of_work: float = 0.0
    partition: float = 0.0
    neighbours: float = 0.0
    ranking_a_user: float = 0.0
    baselines: float = 0.0  # to fit each of them once
    around_a_trial: float = 0.0
    going_on: float = 0.0  # for the terms that train to take in more events


@dataclass
class Plan:
    """What a search is of, and how far it has come. Its stages fill the fields from `baselines` on."""

    fingerprint: str
    stated: Settings
    split: str  # the data.split that was stated or chosen
    minutes: float | None
    most_trials: int | None
    event_digest: str | None = None
    job: Job | None = None  # that last wrote it
    notes: list[str] = field(default_factory=list)  # of what it had to do without
    spent: float = 0.0  # seconds
    costs: Costs = field(default_factory=Costs)
    baselines: dict[str, Settings] | None = None
    baseline_scores: dict[str, float] = field(default_factory=dict)
    neighbours: Settings | None = None  # the terms' settings, but for their weights
    encoder: Settings | None = None  # likewise; none if it is left out
    start: Settings | None = None
    warm_refits: bool = False  # whether they go on from trained weights, for lack of time
    trials: list[Trial] = field(default_factory=list)
    winner: int | None = None  # the trial whose embeddings are stored
    served_baseline: str | None = None
    best: Settings | None = None  # before those of new items are added
    attributes: Settings | None = None  # of the users' attributes, which are added too
    new_users: Comparison | None = None
    chosen: Settings | None = None
    new_items: NewItems | None = None
    ranker: Settings | None = None  # with the trees of the validation data; none if they are left out
    ranker_verdict: RankerVerdict | None = None
    tested: Tested | None = None
    final_ranker: Settings | None = None  # with those of the test data too


class FitFolder:
    def __init__(self, run: RunFolder) -> None:
        self._path = run.search
        self._plan_file = run.plan_file

    def plan(self) -> Plan | None:
        return files.read_record(self._plan_file, Plan) if self._plan_file.exists() else None

    def write_plan(self, plan: Plan) -> None:
        files.write_record(self._plan_file, plan)

    def _write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        with files.staged(self._path / f"{name}.arrow") as staging:
            write_arrays(staging, dict(arrays))

    def _read(self, name: str) -> dict[str, np.ndarray]:
        if not (path := self._path / f"{name}.arrow").exists():
            return {}
        file = ArrayFile(path)
        return {name: file[name].copy() for name in file.layout}

    def write_tables(self, data: str, tables: Mapping[str, np.ndarray]) -> None:
        """Stores what the terms that train have learned from that data: "train", or "known", which adds validation."""
        self._write(f"learned-{data}", tables)

    def tables(self, data: str) -> dict[str, np.ndarray]:
        return self._read(f"learned-{data}")

    def write_examples(self, split: str, examples: Mapping[str, np.ndarray]) -> None:
        """Stores what the ranker learns from in that split."""
        self._write(f"examples-{split}", examples)

    def examples(self, split: str) -> dict[str, np.ndarray]:
        return self._read(f"examples-{split}")

    def remove_examples(self) -> None:
        for path in self._path.glob("examples-*.arrow"):
            files.remove(path)

    def rows_file(self, of: int | str) -> Path:
        """Returns where the network's weights are after that trial, or after the refit on "known" data."""
        return self._path / f"rows-{of}.arrow"

    def keep_rows_of(self, *kept: int | str) -> None:
        for path in set(self._path.glob("rows-*.arrow")) - set(map(self.rows_file, kept)):
            files.remove(path)

    def write_results(self, trial: int, per_user: np.ndarray) -> None:
        self._write(f"trial-{trial}", {"results": per_user})

    def results(self, trial: int) -> np.ndarray:
        """Of each validation user."""
        return ArrayFile(self._path / f"trial-{trial}.arrow")["results"]
