"""A search that moves one coordinate at a time from the best point so far.

With a good first guess and time for only tens of trials, that wastes fewer of them than sampling does. The next point
follows from the trials alone, so a stored list of trials is the whole state of a search.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Point = dict[str, Any]
GoOn = Callable[[int], bool]  # whether to make another trial, after that many

_HALVINGS = 6


class Axis(Protocol):
    def near(self, value: Any, halvings: int) -> list[Any]:
        """The values one step away, the likelier first. Only a range has steps that can be halved."""


@dataclass(frozen=True)
class Choices:
    values: Sequence[Any]

    def near(self, value: Any, halvings: int) -> list[Any]:
        return list(self.values)


@dataclass(frozen=True)
class Ladder:
    rungs: Sequence[float]  # ascending

    def near(self, value: float, halvings: int) -> list[float]:
        return [rung for rung in self.rungs if rung > value][:1] + [rung for rung in self.rungs if rung < value][-1:]


@dataclass(frozen=True)
class Range:
    """Of whole numbers if `low` is one. The first step is a quarter of it."""

    low: float
    high: float
    log: bool

    def near(self, value: float, halvings: int) -> list[float]:
        value = min(max(value, self.low), self.high)
        share = 1 / 4 / 2**halvings
        if self.log:
            moved = [value * (self.high / self.low) ** step for step in (share, -share)]
        else:
            moved = [value + (self.high - self.low) * step for step in (share, -share)]
        if isinstance(self.low, int):
            moved = [max(round(moved[0]), value + 1), min(round(moved[1]), value - 1)]
        else:
            moved = [float(f"{x:.4g}") for x in moved]
        return [min(max(x, self.low), self.high) for x in moved]


def neighbours(
    axes: Mapping[str, Axis], tried: Sequence[Point], scores: Sequence[float], place: int = 0
) -> Iterator[Point]:
    """The untried points one step from the trial that ranks at `place`, the most promising first."""
    ranking = sorted(range(len(tried)), key=lambda number: -scores[number])
    centre = tried[ranking[place]]
    # A move that has just won is repeated. Otherwise the coordinate that was varied least comes first.
    beaten = tried[ranking[1]] if ranking[0] == len(tried) - 1 > 0 else centre
    order = sorted(axes, key=lambda key: (beaten[key] == centre[key], sum(p[key] != centre[key] for p in tried)))
    offered = list(tried)
    for halvings in range(_HALVINGS):
        for point in (centre | {key: value} for key in order for value in axes[key].near(centre[key], halvings)):
            if point not in offered:
                offered.append(point)
                yield point


def climb(axes: Mapping[str, Axis], start: Point, score: Callable[[Point], float], go_on: GoOn) -> Point:
    """The best point, once none of its neighbours is better or `go_on` says no."""
    tried = [start]
    scores = [-math.inf]
    if go_on(0):
        scores[0] = score(start)
        while go_on(len(tried)) and (point := next(neighbours(axes, tried, scores), None)) is not None:
            tried.append(point)
            scores.append(score(point))
    return tried[scores.index(max(scores))]
