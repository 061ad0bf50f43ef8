"""The baselines. Each is a blend of one term or so, and so is tuned, scored and served like any other."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.climbing import GoOn, Ladder, Point, climb
from dgl_dgcnhn.common.limits import WEIGHTS_AT_A_TIME
from dgl_dgcnhn.config import make_blend
from dgl_dgcnhn.evaluation.compare import Rival, compared_metrics
from dgl_dgcnhn.evaluation.holdout import Holdout
from dgl_dgcnhn.evaluation.validator import Validator
from dgl_dgcnhn.recommend.blend import Blend, learn_items
from dgl_dgcnhn.terms import followers
from dgl_dgcnhn.terms.ease import Ease, ease_allowed
from dgl_dgcnhn.terms.log import TrainingLog
from dgl_dgcnhn.terms.neighbour_weights import Solver
from dgl_dgcnhn.terms.neighbours import POWERS, NeighbourSettings, by_source
from dgl_dgcnhn.terms.scorers import ItemItem
from dgl_dgcnhn.terms.term import Tuning

POPULAR = "most popular"
RECENT = "recently popular"
OWN = "own recent items"
KNN = "item kNN"
FOLLOWERS = "what followed"
EASE = "EASE"

_QUICK_TRIALS = 6
_QUICK_USERS = 2000

BASELINES = {
    POPULAR: Tuning({"embeddings": 0.0, "popularity": 1.0}, {}),
    RECENT: Tuning(
        {"embeddings": 0.0, "trend": 1.0, "cold": "recent", "half_life": 0.04},
        {"half_life": Ladder([0.0025 * 2**n for n in range(9)])},
    ),
    OWN: Tuning(  # popular items break its ties, and fill a list that would be short
        {"embeddings": 0.0, "repeats": True, "own": 1.0, "popularity": 1e-5, "own_half_life": 0.5},
        {"own_half_life": Ladder([2.0**n for n in range(-4, 3)])},
    ),
    KNN: Tuning(
        {"embeddings": 0.0, "neighbours": 1.0, "method": "cosine", "count": 100, "ridge": 4.0, "target_power": 0.0},
        {
            "count": Ladder([5, 12, 40, 100, 300, 1000]),
            "ridge": Ladder([0.01, 4.0, 20.0, 100.0, 500.0]),
            "target_power": POWERS,
        },
    ),
    FOLLOWERS: Tuning(
        {"embeddings": 0.0, "followers": 1.0, "follower_power": 1.0, "popularity": 1e-5, **followers.TUNING.start},
        followers.TUNING.axes,
    ),
    EASE: Tuning(
        {"embeddings": 0.0, "neighbours": 1.0, "method": "ease", "count": 1000, "ridge": 128.0},
        {"ridge": Ladder([2.0**n for n in range(1, 15)])},
    ),
}
PERSONAL = (OWN, KNN, FOLLOWERS, EASE)


def available(log: TrainingLog, repeats: bool) -> list[str]:
    possible = {
        RECENT: log.has_times,
        OWN: repeats,
        FOLLOWERS: log.pairs.order is not None,
        EASE: ease_allowed(log.pairs.matrix.shape),
    }
    return [name for name in BASELINES if possible.get(name, True)]


class _NeighboursByBlock(ItemItem):
    """Finds the weights toward a block of items when that is ranked, and keeps none. It serves `top_k` only."""

    def __init__(self, log: TrainingLog, blend: NeighbourSettings) -> None:
        super().__init__(csr_array((len(log.degree), len(log.degree)), dtype=np.float32))
        self._solver = Solver(log.pairs.matrix, blend.method, blend.count, blend.ridge)
        self._degree = log.degree
        self._blend = blend

    def toward(self, items: np.ndarray) -> csr_array:
        return by_source(self._solver.toward(items), self._degree, self._blend, items)

    def largest_block(self) -> int:
        return max(1, WEIGHTS_AT_A_TIME // self._solver.count)


def baseline(log: TrainingLog, settings: Point) -> Blend:
    """Returns the blend of those settings, without vectors or features.

    EASE keeps all of its weights, where a stored model has the largest. Unless the log remembers its solutions, other
    neighbours take the same memory at any `count`.
    """
    blend = make_blend(settings)
    if not blend.neighbours or (blend.method != "ease" and log.solutions is not None):
        return Blend(blend, replace(learn_items(log, blend), features=None))
    scorer = Ease(log.pairs.matrix, blend.ridge) if blend.method == "ease" else _NeighboursByBlock(log, blend)
    counts = learn_items(log, blend.model_copy(update={"neighbours": 0}))
    return Blend(blend, replace(counts, features=None), {"neighbours": scorer})


def rivals(log: TrainingLog, settings: Mapping[str, Point]) -> Iterator[Rival]:
    """Yields each baseline, fitted when its turn comes so that only one is in memory."""
    return (Rival(name, point, baseline(log, point)) for name, point in settings.items())


@dataclass(frozen=True)
class Tuned:
    settings: Point
    score: float  # 0 if no trial was allowed
    seconds: float  # of the longest trial


def tune(tuning: Tuning, log: TrainingLog, validator: Validator, go_on: GoOn) -> Tuned:
    scores = [0.0]
    seconds = [0.0]

    def score(point: Point) -> float:
        start = time.perf_counter()
        scores.append(float(validator(baseline(log, point)).mean()))
        seconds.append(time.perf_counter() - start)
        return scores[-1]

    return Tuned(climb(tuning.axes, tuning.start, score, go_on), max(scores), max(seconds))


def cold_settings(settings: Mapping[str, Point], scores: Mapping[str, float]) -> Point:
    """Returns the settings that give cold users the better of the two popular lists."""
    if RECENT not in settings:
        return {}
    cold = "recent" if scores[RECENT] > scores[POPULAR] else "popular"
    return {"half_life": settings[RECENT]["half_life"], "cold": cold}


def tune_all(
    names: Iterable[str], log: TrainingLog, validator: Validator, allowance: Callable[[], GoOn]
) -> dict[str, Tuned]:
    """Returns each baseline, tuned within an allowance of its own. They treat cold users as a model of ours does."""
    found: dict[str, Tuned] = {}
    for name in names:
        tuning = BASELINES[name]
        if name == FOLLOWERS:
            tuning = replace(tuning, start=tuning.start | {"repeats": validator.holdout.repeats})
        if name == OWN and RECENT in found:
            filling = {"trend": 1e-3, "half_life": found[RECENT].settings["half_life"]}
            tuning = replace(tuning, start=tuning.start | filling)
        found[name] = tune(tuning, log, validator, allowance())
    cold = cold_settings({n: each.settings for n, each in found.items()}, {n: each.score for n, each in found.items()})
    return {n: replace(each, settings=each.settings | cold) if n in PERSONAL else each for n, each in found.items()}


def quickly_tuned(
    names: Iterable[str], log: TrainingLog, validation: Holdout, k: int, seconds: float = math.inf
) -> dict[str, Point]:
    """Returns each baseline's settings after a few trials, which may take that long, or else its usual ones."""
    validator = Validator.of(validation, compared_metrics(k), _QUICK_USERS)
    most = _QUICK_TRIALS if validator.holdout.size else 0

    def allowance() -> GoOn:
        start = time.perf_counter()

        def go_on(trials: int) -> bool:
            with_one_more = (time.perf_counter() - start) * (trials + 1) / max(trials, 1)
            return trials < most and with_one_more < seconds

        return go_on

    return {name: each.settings for name, each in tune_all(names, log, validator, allowance).items()}
