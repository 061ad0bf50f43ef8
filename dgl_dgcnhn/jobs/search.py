"""The loop of trials that `tune` and `fit` share."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping

from dgl_dgcnhn.common.search import Axis, Point, neighbours
from dgl_dgcnhn.config import Settings
from dgl_dgcnhn.store.search import Trial

log = logging.getLogger(__name__)


def shown(settings: Settings) -> str:
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()
    )


def score_of(trial: Trial) -> float:
    return -math.inf if trial.score is None else trial.score


def next_points(axes: Mapping[str, Axis], first: Point, trials: list[Trial], exhaustive: bool) -> Iterator[Point]:
    """In the order of their promise. An exhaustive search moves on to the lesser trials' neighbours."""
    tried = [trial.point for trial in trials]
    if first not in tried:
        yield first
    for place in range(len(trials) if exhaustive else min(len(trials), 1)):
        yield from neighbours(axes, tried, list(map(score_of, trials)), place)


def run_trials(
    trials: list[Trial],
    most: int | None,
    propose: Callable[[], Point | None],
    attempt: Callable[[int, Point], Trial],
    save: Callable[[], None],
) -> None:
    """Adds to `trials`, until there are `most` or nothing is proposed."""
    while len(trials) < (most or math.inf) and (point := propose()) is not None:
        trials.append(trial := attempt(trials[-1].number + 1 if trials else 0, point))
        save()
        result = "failed" if trial.score is None else f"{trial.score:.4f} in {trial.seconds:.0f} s"
        log.info("Trial %d%s: %s with %s", len(trials), f" of {most}" if most else "", result, shown(trial.settings))
