"""How long the rest of a `fit` will take, from the costs that it has measured so far."""

import math
import time
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.limits import ITEMS_OF_A_CLUSTER
from dgl_dgcnhn.recommender.records.search import Costs, Plan
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.settings import Config

REFIT_SHARE = 0.2  # of a training's steps, for a refit that fine-tunes the model of less data
RANKER_SHARE = 0.1  # of the time, for its trees
SAMPLE_SHARE = 0.3  # of the time that the cheapest model leaves, for a search on a sample
FEWEST_USERS = 30  # below this, a difference between two models is nearly all noise
_RERANKING_A_USER = 5e-4  # seconds
_TEST_USERS = 1000, 50_000
_TEST_SHARE = 0.2  # of the time, at most, for ranking them
_COSTLY_LINKS = 0.03  # of the time. Past that, a refit solves only for the items that have changed,
_CHANGED_LINKS = 0.5  # which takes about this share of solving for all
# A cost grows with these powers of the pairs, or of the items.
_OF_A_PASS = 1.08  # a larger log misses the caches more often
_OF_SOLVING = 0.8  # further users bring ever fewer items, and so fewer links
_OF_RANKING = 0.75  # most of the further items are too rare to reach a list, and are passed over
_INDEX_PRODUCTS = 6  # the time of an index, in products of all items' vectors and its clusters'
_MEASURING_AN_INDEX = 10  # seconds


class Extent(NamedTuple):
    """What a cost grows with."""

    pairs: int
    items: int
    validation_users: int


def grown(costs: Costs, measured_on: Extent, to: Extent) -> Costs:
    """Returns the costs of a larger log of the same kind."""
    growth = to.pairs / measured_on.pairs
    by_pairs = growth**_OF_A_PASS
    by_items = (to.items / measured_on.items) ** _OF_RANKING
    links = costs.links * growth**_OF_SOLVING
    return replace(
        costs,
        unit_of_work=costs.unit_of_work * by_pairs / growth,
        partition=costs.partition * by_pairs,
        terms=(costs.terms - costs.links) * by_pairs + links,
        links=links,
        baselines=costs.baselines * growth**_OF_SOLVING,
        ranking_a_user=costs.ranking_a_user * by_items,
        around_a_trial=costs.around_a_trial * by_items * to.validation_users / max(measured_on.validation_users, 1),
    )


@cache
def _products_in_a_second() -> float:
    square = torch.ones(1024, 1024)
    square @ square
    start = time.perf_counter()
    square @ square
    return 1024**3 / max(time.perf_counter() - start, 1e-4)


def keeps_links(plan: Plan) -> bool:
    """Returns whether a refit keeps the neighbours of the items that have hardly changed."""
    return bool(plan.sample_pairs) or plan.costs.links > _COSTLY_LINKS * 60 * (plan.minutes or math.inf)


@dataclass
class Forecast:
    """Its methods return seconds. `share` is the part of a full training's steps that a refit takes."""

    dataset: Dataset
    config: Config
    space: Space
    plan: Plan
    learns_a_ranker: bool

    def __post_init__(self) -> None:
        self._budget = 60 * (self.plan.minutes or math.inf)
        self._users_with_test_items = int(np.count_nonzero(np.diff(self.dataset.test.indptr)))
        self._known = 1 + self.dataset.valid.nnz / self.dataset.train.nnz
        self._everything = self._known + self.dataset.test.nnz / self.dataset.train.nnz

    def steps(self, point: Point) -> float:
        return self.plan.costs.unit_of_work * self.space.work(point)

    def tables(self, point: Point) -> float:
        """Of building a training's tables, storing them and reading them again."""
        return self.plan.costs.unit_of_storing * self.space.values(point)

    def trial(self, point: Point, share: float = 1) -> float:
        return share * self.steps(point) + self.tables(point) + self.plan.costs.around_a_trial

    def _refit(self, point: Point, share: float, growth: float) -> float:
        costs = self.plan.costs
        terms = costs.terms - (1 - _CHANGED_LINKS) * costs.links * keeps_links(self.plan)
        # The steps grow in number, and in part each of them does.
        return (share * self.steps(point) + terms + 1.5 * costs.partition) * growth**1.4 + costs.fine_tuning * growth

    def _testing_a_user(self) -> float:
        return 3 * self.plan.costs.ranking_a_user + _RERANKING_A_USER * self.learns_a_ranker

    def test_users(self) -> int:
        """Returns how many there is time for."""
        fewest, most = _TEST_USERS
        return int(max(min(_TEST_SHARE * self._budget / max(self._testing_a_user(), 1e-9), most), fewest))

    def test(self, point: Point, share: float) -> float:
        users = min(self.test_users(), self._users_with_test_items)
        scoring = 1.3 * self.plan.costs.baselines + self._testing_a_user() * users
        return (self._refit(point, share, self._known) + self.tables(point) + scoring) * (users >= FEWEST_USERS)

    def _index(self, point: Point) -> float:
        items = self.dataset.train.shape[1]
        if not 0 < self.config.eval.index_items <= items:
            return 0
        products = items * items / ITEMS_OF_A_CLUSTER * self.space.values(point) / sum(self.dataset.train.shape)
        return _INDEX_PRODUCTS * products / _products_in_a_second() + _MEASURING_AN_INDEX

    def last_refit(self, point: Point, share: float) -> float:
        """With its checkpoint, the stored model and its index."""
        baskets = self.plan.costs.links * bool(self.dataset.baskets)
        return self._refit(point, share, self._everything) + 3 * self.tables(point) + baskets + self._index(point) + 1

    def ranker(self) -> float:
        return RANKER_SHARE * self._budget if self.learns_a_ranker and self._budget < math.inf else 0

    def new_items(self, point: Point) -> float:
        training = self._refit(point, 1, 1) + self.tables(point)
        return (training + 3 * self.plan.costs.around_a_trial) * bool(self.dataset.features)

    def refits(self, point: Point, share: float) -> float:
        return self.test(point, share) + self.last_refit(point, share)

    def ending(self, point: Point, warm_refits: bool) -> float:
        """Of all that follows the trials."""
        costs = self.plan.costs
        new_users = (costs.terms + 2 * costs.around_a_trial) * bool(self.dataset.attributes)
        return new_users + self.new_items(point) + self.ranker() + self.refits(point, REFIT_SHARE if warm_refits else 1)

    def cheapest_model(self) -> float:
        """Of its one trial and its ending, once the data are loaded and the terms are fitted."""
        point = self.space.cheapest
        return self.trial(point) + self.ending(point, True)
