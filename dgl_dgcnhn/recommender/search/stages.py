"""A search is a list of stages. Their results are stored, so a resumed search goes on after the last."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.climbing import Axis, Point, neighbours
from dgl_dgcnhn.recommender.records.search import Plan, StageResult, Trial
from dgl_dgcnhn.recommender.search.runner import TrialRunner
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.trainer.settings import without_runtime

log = logging.getLogger(__name__)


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

    def note(self, text: str, level: int = logging.INFO) -> None:
        """Says what the search had to do without, and keeps that for the report."""
        log.log(level, "Warning: %s" if level == logging.WARNING else "%s", text)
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

    def next_points(self, axes: Mapping[str, Axis], exhaustive: bool) -> Iterator[Point]:
        """Yields them in the order of their promise. An exhaustive search moves on to the lesser trials' neighbours."""
        trials = self.plan.trials
        tried = [trial.point for trial in trials]
        if not trials:
            yield self.plan.results["start"]
        for place in range(len(trials) if exhaustive else min(len(trials), 1)):
            yield from neighbours(axes, tried, list(map(score_of, trials)), place)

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
