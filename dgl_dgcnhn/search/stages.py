"""A search is a list of stages. Each fills one field of a stored plan, so a resumed search goes on after the last."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dgl_dgcnhn.common.climbing import Axis, Point, neighbours
from dgl_dgcnhn.config import Config, Settings, make_config
from dgl_dgcnhn.search.runner import TrialRunner
from dgl_dgcnhn.store.search import Plan, Trial

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    field: str  # of the plan
    work: Callable[[Any], Any]  # from the search, that field's value


def shown(settings: Settings) -> str:
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()
    )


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

    def config(self, settings: Settings) -> Config:
        """Returns the config of those settings, under the ones that the user stated."""
        return make_config(settings | self.plan.stated)

    def run(self, stages: Sequence[Stage]) -> Plan:
        self.save()
        done = [place for place, stage in enumerate(stages, 1) if getattr(self.plan, stage.field) is not None]
        for stage in stages[max(done, default=0) :]:
            setattr(self.plan, stage.field, stage.work(self))
            self.save()
        return self.plan

    def next_points(self, axes: Mapping[str, Axis], exhaustive: bool) -> Iterator[Point]:
        """Yields them in the order of their promise. An exhaustive search moves on to the lesser trials' neighbours."""
        trials = self.plan.trials
        tried = [trial.point for trial in trials]
        if self.plan.start is not None and self.plan.start not in tried:
            yield self.plan.start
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
            log.info(
                "Trial %d%s: %s with %s", len(trials), f" of {most}" if most else "", result, shown(trial.settings)
            )
