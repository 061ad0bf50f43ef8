"""The baselines. Each is a blend of one term or so, and so is tuned, scored and served like any other."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.events import hold_out
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.climbing import GoOn, Ladder, Point, climb
from dgl_dgcnhn.recommender.evaluation.compare import Rival, Validator, compared_metrics
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.settings import in_blend, make_config
from dgl_dgcnhn.recommender.terms import followers
from dgl_dgcnhn.recommender.terms.ease import ease_allowed, solving_seconds
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.neighbours import POWERS
from dgl_dgcnhn.recommender.terms.term import Tuning
from dgl_dgcnhn.trainer.validation.holdout import Holdout

logger = logging.getLogger(__name__)

POPULAR = "most popular"
RECENT = "recently popular"
OWN = "own recent items"
OPEN = "own open items"
KNN = "item kNN"
FOLLOWERS = "what followed"
EASE = "EASE"

_QUICK_TRIALS = 6
_QUICK_USERS = 2000
_THIN = 3  # users of the median item,
_MANY_ITEMS = 50_000  # among more than these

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
    OPEN: Tuning(  # carts come first, and the rate of the target breaks ties
        {"embeddings": 0.0, "carted": 16.0, "viewed": 1.0, "conversion": 1e-2, "popularity": 1e-3}
        | {"own_half_life": 0.5},
        {"own_half_life": Ladder([2.0**n for n in range(-6, 3)])},
    ),
    KNN: Tuning(
        {"embeddings": 0.0, "neighbours": 1.0, "popularity": 1e-7, "method": "cosine"}
        | {"count": 100, "ridge": 4.0, "target_power": 0.0},
        {
            "count": Ladder([5, 12, 40, 100, 300, 1000]),
            "ridge": Ladder([0.01, 4.0, 20.0, 100.0, 500.0, 2500.0]),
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
# Where most items have a user or two, their cosines are noise, and the usual start is far from any good one.
_KNN_FOR_A_THIN_LOG = {"count": 1000, "ridge": 2500.0}
PERSONAL = (OWN, OPEN, KNN, FOLLOWERS, EASE)


def available(log: TrainingLog, repeats: bool) -> list[str]:
    possible = {
        RECENT: log.has_times,
        OWN: repeats,
        OPEN: log.pairs.has_types,
        FOLLOWERS: log.pairs.order is not None,
        EASE: ease_allowed(log.pairs.matrix.shape),
    }
    return [name for name in BASELINES if possible.get(name, True)]


def baseline(log: TrainingLog, settings: Point) -> Model:
    """Returns the model of those `blend.*` settings, on the log's pairs alone."""
    return Model.fit(log.for_rivals(), None, make_config(in_blend(settings)))


def rivals(log: TrainingLog, settings: Mapping[str, Point]) -> Iterator[Rival]:
    """Yields each baseline, fitted when its turn comes so that only one is in memory."""
    return (Rival(name, point, baseline(log, point)) for name, point in settings.items())


@dataclass(frozen=True)
class TunedBaseline:
    settings: Point
    score: float  # 0 if no trial was allowed
    seconds: float  # of the longest trial


def tune(tuning: Tuning, log: TrainingLog, validator: Validator, go_on: GoOn) -> TunedBaseline:
    scores = [0.0]
    seconds = [0.0]

    def score(point: Point) -> float:
        start = time.perf_counter()
        scores.append(float(validator(baseline(log, point)).mean()))
        seconds.append(time.perf_counter() - start)
        return scores[-1]

    return TunedBaseline(climb(tuning.axes, tuning.start, score, go_on), max(scores), max(seconds))


def cold_settings(settings: Mapping[str, Point], scores: Mapping[str, float]) -> Point:
    """Returns the settings that give cold users the better of the two popular lists."""
    if RECENT not in settings:
        return {}
    cold = "recent" if scores[RECENT] > scores[POPULAR] else "popular"
    return {"half_life": settings[RECENT]["half_life"], "cold": cold}


def tune_all(
    names: Iterable[str], log: TrainingLog, validator: Validator, allowance: Callable[[], GoOn]
) -> dict[str, TunedBaseline]:
    """Returns each baseline, tuned within an allowance of its own. They treat cold users as a model of ours does."""
    found: dict[str, TunedBaseline] = {}
    for name in names:
        tuning = BASELINES[name]
        if name == FOLLOWERS:
            tuning = replace(tuning, start=tuning.start | {"repeats": validator.holdout.repeats})
        if name in (OWN, OPEN) and RECENT in found:
            filling = {"trend": 1e-3, "half_life": found[RECENT].settings["half_life"]}
            tuning = replace(tuning, start=tuning.start | filling)
        if name == KNN and np.median(log.degree[log.degree > 0]) <= _THIN and len(log.degree) > _MANY_ITEMS:
            tuning = replace(tuning, start=tuning.start | _KNN_FOR_A_THIN_LOG)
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


def _tuned_on_a_tenth(names: list[str], known: TrainingLog, k: int, seconds: float) -> dict[str, Settings]:
    logger.info(f"Tuning {' and '.join(names)} for up to {seconds:.0f} s; --minutes changes it.")
    pairs = known.pairs.matrix
    users, items = pairs.nonzero()
    held = csr_array((hold_out(users, items, None, 0.1, DataConfig(), 0), (users, items)), shape=pairs.shape)
    held.eliminate_zeros()
    rest = Pairs(pairs > held)
    validation = Holdout.of(known.world, [k], rest, held)
    return quickly_tuned(names, TrainingLog(rest, known.world), validation, k, seconds / len(names))


def settings_beside(model: StoredModel, known: TrainingLog, k: int, seconds: float) -> dict[str, Settings]:
    """Returns the run's own tuning of each baseline where it has one, and else a short one in about that time."""
    blend = model.config.blend.settings()
    comparison = model.run.metrics().get("comparison") if model.run.finished() else None
    tuned = {name: each["settings"] for name, each in comparison["baselines"].items()} if comparison else {}
    names = available(known, blend["repeats"])
    if EASE in names and solving_seconds(known.pairs.matrix.shape) > seconds / 3:
        logger.info("EASE is left out: it would take too much of the time. Raise --minutes to have it.")
        names.remove(EASE)
    if untuned := [name for name in (KNN, EASE) if name in names and name not in tuned]:
        tuned |= _tuned_on_a_tenth(untuned, known, k, 2 * seconds / 3)
    # A run from the settings that `fit` chose has in them the half-lives and the followers of those
    half_lives = {key: blend[key] for key in ("half_life", "own_half_life")}
    of_followers = {key: blend[key] for key in (*followers.TUNING.start, "repeats")}
    own = {name: half_lives | (of_followers if name == FOLLOWERS else {}) for name in names}
    settings = {name: BASELINES[name].start | own[name] | tuned.get(name, {}) for name in names}
    # Cold users get from the personal baselines what they get from the run, so that they decide nothing.
    return {name: each | {"cold": blend["cold"]} if name in PERSONAL else each for name, each in settings.items()}
