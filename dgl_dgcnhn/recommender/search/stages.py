"""A search is a list of stages, with a clock. Their results are stored, so that it can be resumed."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.climbing import Axis, GoOn, Point, neighbours
from dgl_dgcnhn.recommender.records.search import Plan, StageResult, Trial
from dgl_dgcnhn.recommender.search.runner import TrialRunner
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.trainer.settings import without_runtime

log = logging.getLogger(__name__)


_MINUTES_FOR_A_MILLION_PAIRS = {"cpu": 12.0, "cuda": 1.5}
_LEAST_MINUTES = 3
_MOST_MINUTES = 240


class Stage(NamedTuple):
    name: str  # an entry of its result, which shows that it has run
    work: Callable[[Any], StageResult]  # of the search


def shown(settings: Settings, before: Settings | None = None) -> str:
    """Returns the settings in a line, or those that differ from the ones `before`."""
    settings = {key: x for key, x in settings.items() if before is None or before.get(key) != x}
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()
    )


def whole(config: Config) -> Settings:
    """Returns a config as a plan stores it."""
    return without_runtime(config.settings())


def score_of(trial: Trial) -> float:
    return -math.inf if trial.score is None else trial.score


@dataclass
class Search:
    """It runs on rank 0."""

    plan: Plan
    runner: TrialRunner
    store: Callable[[Plan], None]

    def save(self) -> None:
        self.store(self.plan)

    def note(self, text: str) -> None:
        """Says what the search had to do without, and keeps that for the report."""
        log.info("%s", text)
        if text not in self.plan.notes:
            self.plan.notes.append(text)

    @property
    def config(self) -> Config:
        """The config after the stages so far."""
        return make_config(self.plan.settings())

    def changed(self, config: Config, settings: Settings) -> Config:
        """Returns the config with those of the settings that the user has not stated."""
        return config.changed(settings | self.plan.stated)

    def run(self, stages: Sequence[Stage]) -> Plan:
        self.save()
        done = [place for place, stage in enumerate(stages, 1) if stage.name in self.plan.results]
        for stage in stages[max(done, default=0) :]:
            self.plan.results.update(stage.work(self))
            self.save()
        return self.plan

    def next_points(self, axes: Mapping[str, Axis], exhaustive: bool, losing: Sequence[Point] = ()) -> Iterator[Point]:
        """Yields them in the order of their promise, as it will be if those points are tried first and lose.

        An exhaustive search moves on to the lesser trials' neighbours.
        """
        trials = self.plan.trials
        tried = [*(trial.point for trial in trials), *losing]
        scores = [*map(score_of, trials), *(-math.inf for _ in losing)]
        if not tried:
            yield self.plan.results["start"]
        for place in range(len(trials) if exhaustive else min(len(trials), 1)):
            yield from neighbours(axes, tried, scores, place)

    def run_trials(self, points: Callable[[], Iterator[Point]], attempt: Callable[[int, Point], Trial]) -> None:
        """Tries the first of `points` again and again, until the plan has its most trials or there is none."""
        trials = self.plan.trials
        most = self.plan.most_trials
        while len(trials) < (most or math.inf) and (point := next(points(), None)) is not None:
            trial = attempt(trials[-1].number + 1 if trials else 0, point)
            trials.append(trial)
            self.save()
            result = "failed" if trial.score is None else f"{trial.score:.4f} in {trial.seconds:.0f} s"
            changes = shown(trial.settings, self.config.settings())
            log.info(
                "Trial %d%s: %s with %s",
                len(trials),
                f" of {most}" if most else "",
                result,
                changes or "the given settings",
            )


def default_minutes(pairs: int, device: torch.device) -> float:
    return round(min(max(_MINUTES_FOR_A_MILLION_PAIRS[device.type] * pairs / 1e6, _LEAST_MINUTES), _MOST_MINUTES))


class Budget:
    def __init__(self, plan: Plan, started: float) -> None:
        """`started` is by `time.perf_counter`. A plan of a fixed number of trials may have no limit."""
        self._origin = started - plan.spent
        self.seconds = math.inf if plan.minutes is None else 60 * plan.minutes

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._origin

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def share(self, part: float, most_trials: int) -> GoOn:
        """For a small search that may take that part of what is left. Its first trial is always allowed."""
        end = self.spent + part * self.left
        return lambda trials: trials == 0 or (trials < most_trials and self.spent < end)
