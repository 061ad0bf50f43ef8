"""The baselines. Each is a blend without embeddings, so it can be tuned, scored and served like one."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.search import Axis, GoOn, Ladder, Point, climb
from dgl_dgcnhn.config import BlendConfig
from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.ease import Ease, ease_allowed
from dgl_dgcnhn.ranking.holdout import Judge
from dgl_dgcnhn.ranking.neighbours import Neighbours, by_source
from dgl_dgcnhn.ranking.scorers import ItemItem
from dgl_dgcnhn.ranking.topk import Ranker

# `train` tries the baselines that cost little beside it. Past this many pairs, that is only the popular list.
MAX_PAIRS_FOR_BASELINES = 5_000_000
WEIGHTS_AT_A_TIME = 2**20


@dataclass(frozen=True)
class Family:
    """`blend.*` settings to start from, and the ones to tune."""

    start: Point
    axes: Mapping[str, Axis]


POPULAR, RECENT, OWN, KNN, EASE = "most popular", "recently popular", "own recent items", "item kNN", "EASE"
POWERS = Ladder([-0.75, -0.5, -0.375, -0.25, -0.125, 0.0, 0.125, 0.25, 0.5])
_NEIGHBOURS_ALONE = {"embeddings": 0.0, "neighbours": 1.0}

FAMILIES = {
    POPULAR: Family({"embeddings": 0.0, "popularity": 1.0}, {}),
    RECENT: Family(
        {"embeddings": 0.0, "trend": 1.0, "cold": "recent", "half_life": 0.04},
        {"half_life": Ladder([0.0025 * 2**n for n in range(9)])},
    ),
    OWN: Family(  # popular items break its ties, and fill a list that would be short
        {"embeddings": 0.0, "repeats": True, "own": 1.0, "popularity": 1e-5, "own_half_life": 0.5},
        {"own_half_life": Ladder([2.0**n for n in range(-4, 3)])},
    ),
    KNN: Family(
        _NEIGHBOURS_ALONE | {"method": "cosine", "count": 100, "ridge": 4.0, "target_power": 0.0},
        {
            "count": Ladder([5, 12, 40, 100, 300, 1000]),
            "ridge": Ladder([0.01, 4.0, 20.0, 100.0, 500.0]),
            "target_power": POWERS,
        },
    ),
    EASE: Family(
        _NEIGHBOURS_ALONE | {"method": "ease", "count": 1000, "ridge": 128.0},
        {"ridge": Ladder([2.0**n for n in range(1, 15)])},
    ),
}


def available(shape: tuple[int, int], has_times: bool, repeats: bool) -> list[str]:
    possible = {RECENT: has_times, OWN: repeats, EASE: ease_allowed(shape)}
    return [name for name in FAMILIES if possible.get(name, True)]


class _NeighboursByBlock(ItemItem):
    """Finds the weights toward a block of items when that is ranked, and keeps none. It serves `top_k` only."""

    def __init__(self, train: csr_array, degree: np.ndarray, blend: BlendConfig) -> None:
        super().__init__(csr_array((len(degree), len(degree)), dtype=np.float32))
        self._neighbours = Neighbours(train, blend)
        self._degree = degree
        self._blend = blend

    def toward(self, items: np.ndarray) -> csr_array:
        return by_source(self._neighbours.toward(items), self._degree, self._blend, items)

    def largest_block(self) -> int:
        return max(1, WEIGHTS_AT_A_TIME // self._neighbours.count)


def baseline_ranker(train: csr_array, blend: BlendConfig, facts_of: Callable[[BlendConfig], ItemFacts]) -> Ranker:
    """Item kNN takes the same memory at any `blend.count`. EASE keeps all of its weights: only a stored one is cut."""
    counts_alone = blend.model_copy(update={"neighbours": 0})
    facts = replace(facts_of(counts_alone), features=None)
    ranker = facts.ranker(counts_alone, None)
    if blend.method == "ease":
        return replace(ranker, scorer=Ease(train, blend.ridge))
    return replace(ranker, scorer=_NeighboursByBlock(train, facts.degree, blend)) if blend.neighbours else ranker


@dataclass(frozen=True)
class Tuned:
    settings: Point
    score: float  # 0 if no trial was allowed
    seconds: float  # of the longest trial


def tuned(family: Family, judge: Judge, go_on: GoOn, keep_weights: bool = True) -> Tuned:
    """With `keep_weights`, a change of the degrees' powers needs no new solution, for the memory of two."""
    holdout, scores, seconds = judge.holdout, [0.0], [0.0]
    unscaled = lru_cache(2)(holdout.unscaled_weights)

    def ranker(blend: BlendConfig) -> Ranker:
        if not (keep_weights and blend.neighbours and blend.method != "ease"):
            return baseline_ranker(holdout.train.matrix, blend, holdout.facts)
        plain = blend.model_copy(update={"source_power": 0, "target_power": 0})
        return replace(holdout.facts(blend, unscaled(plain)), features=None).ranker(blend, None)

    def score(point: Point) -> float:
        start = time.perf_counter()
        scores.append(float(judge(ranker(BlendConfig(**point))).mean()))
        seconds.append(time.perf_counter() - start)
        return scores[-1]

    return Tuned(climb(family.axes, family.start, score, go_on), max(scores), max(seconds))


def tuned_baselines(
    names: Iterable[str], judge: Judge, allowance: Callable[[], GoOn], keep_weights: bool = True
) -> dict[str, Tuned]:
    """The personal ones give cold users the better of the two popular lists, as a model of ours does."""
    found: dict[str, Tuned] = {}
    for name in names:
        family = FAMILIES[name]
        if name == OWN and RECENT in found:
            filling = {"trend": 1e-3, "half_life": found[RECENT].settings["half_life"]}
            family = replace(family, start=family.start | filling)
        found[name] = tuned(family, judge, allowance(), keep_weights)
    cold = cold_settings({n: each.settings for n, each in found.items()}, {n: each.score for n, each in found.items()})
    return {
        n: replace(each, settings=each.settings | cold) if n in (OWN, KNN, EASE) else each for n, each in found.items()
    }


def cold_settings(settings: Mapping[str, Point], scores: Mapping[str, float]) -> Point:
    if RECENT not in settings:
        return {}
    return {
        "half_life": settings[RECENT]["half_life"],
        "cold": "recent" if scores[RECENT] > scores[POPULAR] else "popular",
    }
