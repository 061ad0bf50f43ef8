"""The files of a search: `tune`'s folder, and `fit`'s within its run."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from typing_extensions import TypedDict

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.records.runs import Comparison, NewItems, RankerVerdict, RunFolder, Tested
from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.trainer.run_folder import Scores

_OF_A_MATRIX = ("data", "indices", "indptr")


@dataclass(frozen=True)
class Trial:
    number: int
    point: Settings  # its coordinates in the search
    settings: Settings  # its whole config, with what it chose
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


class TuneFolder:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.identity_file = path / "tune.json"
        self.best_file = path / "best.yaml"
        self._trials_file = path / "trials.json"

    def identity(self) -> Identity | None:
        upgrade.refuse_a_journal(self.path)
        return files.read_record(self.identity_file, Identity) if self.identity_file.exists() else None

    def trials(self) -> list[Trial]:
        return files.read_record(self._trials_file, Trials).trials if self._trials_file.exists() else []

    def write_trials(self, trials: list[Trial]) -> None:
        files.write_record(self._trials_file, Trials(trials))

    def refit(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / f"refit-{trial.number}")


@dataclass
class Costs:
    """Measured seconds, from which `fit` foresees what a trial and its ending will take."""

    unit_of_work: float = 0.0
    unit_of_storing: float = 0.0  # for each value of a training's table, to build it, store it and read it again
    partition: float = 0.0
    terms: float = 0.0
    links: float = 0.0  # that part of the terms' which a refit can keep
    ranking_a_user: float = 0.0
    baselines: float = 0.0  # to fit each of them once
    around_a_trial: float = 0.0
    fine_tuning: float = 0.0  # for the terms that train to take in more events


class StageResult(TypedDict, total=False):
    """What the stages of a search return, in their order. Each `Settings` is the whole config after its stage."""

    baselines: dict[str, Settings]  # the blend of each, without the prefix
    baseline_scores: dict[str, float]
    terms: Settings  # with the terms' own settings, but not yet their weights
    encoder: Settings
    start: Point
    warm_refits: bool  # whether they start from trained weights, for lack of time
    winner: int  # the trial whose embeddings are stored
    served_baseline: str | None
    best: Settings
    attributes: Settings
    new_users: Comparison
    chosen: Settings  # with those of new items
    new_items: NewItems
    ranker: Settings  # with the trees of the validation data, unless they are left out
    ranker_verdict: RankerVerdict
    tested: Tested
    final_ranker: Settings  # with those of the test data too
    last_refit: float  # the share of a training's steps that the stored model takes; with 1, it starts from scratch


@dataclass
class Plan:
    """What a search is of, and how far it has come."""

    fingerprint: str
    stated: Settings
    split: str  # the data.split that was stated or chosen
    minutes: float | None
    most_trials: int | None
    event_digest: str | None = None
    job: Job | None = None  # that last wrote it
    notes: list[str] = field(default_factory=list)  # of what it had to do without
    spent: float = 0.0  # seconds
    sample_pairs: int = 0  # about as many as the users have on whom it searches, unless those are all
    validation_users: int | None = None  # at most, once that is chosen
    left_out: list[str] = field(default_factory=list)  # the weights of the terms for which there is no time
    costs: Costs = field(default_factory=Costs)
    trials: list[Trial] = field(default_factory=list)
    results: StageResult = field(default_factory=StageResult)

    @property
    def winner(self) -> Trial:
        return next(trial for trial in self.trials if trial.number == self.results["winner"])

    def settings(self) -> Settings:
        """Returns the config so far. The stated settings come last, since those of the machine may have changed."""
        stages = ("final_ranker", "ranker", "chosen", "attributes", "best", "encoder", "terms")
        results: Any = self.results
        return next((results[name] for name in stages if name in results), {"data.split": self.split}) | self.stated


class FitFolder:
    def __init__(self, run: RunFolder, path: Location | None = None) -> None:
        self._run = run
        self.path = path or run.search
        self._plan_file = self.path / run.plan_file.name

    @property
    def of_the_sample(self) -> "FitFolder":
        """That of the search on a sample of the users."""
        return FitFolder(self._run, self.path / "sample")

    def plan(self) -> Plan | None:
        if not self._plan_file.exists():
            return None
        return replace(
            files.read_record(self._plan_file, Plan), results=files.read_record(self._plan_file, StageResult)
        )

    def write_plan(self, plan: Plan) -> None:
        content = asdict(plan)
        files.write_record(self._plan_file, {**content.pop("results"), **content})

    def _write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        with files.staged(self.path / f"{name}.arrow") as staging:
            write_arrays(staging, dict(arrays))

    def _read(self, name: str) -> dict[str, np.ndarray]:
        if not (path := self.path / f"{name}.arrow").exists():
            return {}
        file = ArrayFile(path)
        return {name: file[name].copy() for name in file.layout}

    def write_tables(self, data: str, tables: Mapping[str, np.ndarray]) -> None:
        """Stores what the terms that train have learned from that data: "train", or "known", which adds validation."""
        self._write(f"learned-{data}", tables) if tables else files.remove(self.path / f"learned-{data}.arrow")

    def tables(self, data: str) -> dict[str, np.ndarray]:
        return self._read(f"learned-{data}")

    def write_links(self, links: Mapping[str, csr_array], degree: np.ndarray) -> None:
        """Stores the terms' sparse weights for the next refit, with the items' degrees in the data that they are of."""
        arrays = {f"{name}.{part}": getattr(table, part) for name, table in links.items() for part in _OF_A_MATRIX}
        self._write("links", arrays | {"degree": degree})

    def links(self) -> tuple[dict[str, csr_array], np.ndarray | None]:
        arrays = self._read("links")
        degree = arrays.pop("degree", None)
        names = {key.partition(".")[0] for key in arrays}
        shape = None if degree is None else (len(degree), len(degree))
        return {name: csr_array(tuple(arrays[f"{name}.{x}"] for x in _OF_A_MATRIX), shape) for name in names}, degree

    def write_examples(self, split: str, examples: Mapping[str, np.ndarray]) -> None:
        """Stores what the ranker learns from in that split."""
        self._write(f"examples-{split}", examples)

    def examples(self, split: str) -> dict[str, np.ndarray]:
        return self._read(f"examples-{split}")

    def embeddings(self, of: int | str) -> Location:
        """Returns where the embeddings are after that trial, or after a training on other data."""
        return self.path / f"embeddings-{of}"

    def keep_embeddings_of(self, *trials: int, ahead: Collection[int] = ()) -> None:
        """Of the trials that were trained `ahead`, it also keeps those from on the way."""
        kept: list[int | str] = [*trials, *ahead, *(f"{number}-early" for number in ahead)]
        for path in self.path.glob("embeddings-*"):
            if path not in map(self.embeddings, kept):
                files.remove(path)

    def remove_scratch(self) -> None:
        """Removes what only an unfinished fit needs."""
        for path in self.path.iterdir():
            if not path.name.startswith((self._plan_file.name, "trial-", "learned-", "sample")):
                files.remove(path)

    def write_results(self, trial: int, per_user: np.ndarray) -> None:
        self._write(f"trial-{trial}", {"results": per_user})

    def results(self, trial: int) -> np.ndarray:
        """Of each validation user."""
        return ArrayFile(self.path / f"trial-{trial}.arrow")["results"]
