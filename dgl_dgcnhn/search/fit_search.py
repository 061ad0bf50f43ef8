"""What the stages of a `fit` share: its data, its validation, and what things cost."""

import math
import time
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from dgl_dgcnhn.common.climbing import Point
from dgl_dgcnhn.config import Config, Settings, make_blend
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.fit_split import is_of_sessions
from dgl_dgcnhn.evaluation.compare import compared_metrics
from dgl_dgcnhn.evaluation.holdout import Holdout
from dgl_dgcnhn.evaluation.next_event import later_sessions
from dgl_dgcnhn.evaluation.validator import Validator
from dgl_dgcnhn.graph.partition import side_tables_of
from dgl_dgcnhn.recommend.blend import Blend, learn_items
from dgl_dgcnhn.search.budget import Budget
from dgl_dgcnhn.search.guesses import Space
from dgl_dgcnhn.search.runner import Stretch, TrialRunner
from dgl_dgcnhn.search.stages import Search, score_of
from dgl_dgcnhn.search.weights import MOVED
from dgl_dgcnhn.store.pairs import WEIGHTS
from dgl_dgcnhn.store.search import FitFolder, Plan
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.log import TrainingLog
from dgl_dgcnhn.terms.scorers import DotProduct, Scorer
from dgl_dgcnhn.training.trainer import Length

FEWEST_USERS = 30  # below this, a difference between two models is nearly all noise
_FEWEST_USERS_FOR_A_RANKER = 200
RANKER_SHARE = 0.1  # of the time, for its trees
_RERANKING_A_USER = 5e-4  # seconds
_MOST_TEST_USERS = 50_000
_MOST_VALIDATION_USERS = 8192
_SCORES_IN_A_TEST = 2**31  # users x items
_SCORES_IN_A_VALIDATION = 2**28
_USERS_FOR_SETTINGS = 2048  # of the baselines and the terms
REFIT_SHARE = 0.2  # of a training's steps, for a refit that goes on from the model of less data

WEIGHT_NAMES = {name for term in TERMS for name in term.weights}


def in_blend(settings: Settings) -> Settings:
    return {f"blend.{key}": value for key, value in settings.items()}


def without_weights(settings: Settings) -> Settings:
    """Returns the settings without those that turn a term on."""
    return {key: value for key, value in settings.items() if key not in WEIGHT_NAMES and key != "repeats"}


class FitSearch(Search):
    def __init__(self, dataset: Dataset, plan: Plan, folder: FitFolder, runner: TrialRunner, budget: Budget) -> None:
        super().__init__(plan, runner, folder.write_plan)
        self.dataset = dataset
        self.folder = folder
        self.budget = budget
        self.device = runner.world.device
        stated = self.config({})
        self.eval = stated.eval
        self.fixed = {key: value for key, value in stated.blend if f"blend.{key}" in plan.stated}  # without the prefix

        users, items = dataset.train.shape
        has_strengths = np.ptp(dataset.events["train"].mark(WEIGHTS)) > 0
        self.space = Space(users, items, dataset.train.nnz, plan.stated, has_strengths)

        self.log = TrainingLog.of(dataset, self.device)
        self.metrics = [self.eval.monitor] if "eval.monitor" in plan.stated else compared_metrics(self.eval.monitor_k)
        self.most_users = min(_MOST_VALIDATION_USERS, max(1000, _SCORES_IN_A_VALIDATION // items))
        self.of_sessions = plan.split == "time" and is_of_sessions(dataset)
        self.validation = self._holdout(dataset, "valid")
        self.validator = Validator.of(self.validation, self.metrics, self.most_users)
        self.on_a_sample = Validator.of(self.validation, self.metrics, min(self.most_users, _USERS_FOR_SETTINGS))
        self.can_validate = self.validator.holdout.size >= FEWEST_USERS

        enough = self.validator.holdout.size >= _FEWEST_USERS_FOR_A_RANKER
        self.learns_a_ranker = enough and stated.ranker.candidates > 1 and "ranker.trees" not in plan.stated

        self.known = dataset.training_on("train", "valid")
        test = self._holdout(self.known, "test")
        self.test_users = test.size
        self.test = test.sampled(min(_MOST_TEST_USERS, max(5000, _SCORES_IN_A_TEST // items)))
        self.can_test = self.test.size >= FEWEST_USERS

    def _holdout(self, trained: Dataset, split: str) -> Holdout:
        if self.of_sessions:
            return later_sessions(trained, self.dataset.events[split], self.eval.all_k, self.device)
        return Holdout.of_dataset(trained, self.dataset.pairs[split].matrix, self.eval.all_k, self.device)

    def vectors(self, config: Config, holdout: Holdout, stretch: Stretch) -> tuple[torch.Tensor, torch.Tensor]:
        """Trains the graph's network, and returns the vectors of the holdout's users and of all items."""
        return self.runner.vectors(config, holdout.history if holdout.are_new else holdout.ids, stretch)

    def winners_vectors(self, config: Config, holdout: Holdout) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns those of the winning trial's weights, which a plan from before version 3 did not keep."""
        rows = self.folder.rows_file(self.plan.winner or 0)
        return self.vectors(config, holdout, Stretch(Length(steps=0), rows)) if rows.exists() else None

    def model_log(self, dataset: Dataset) -> TrainingLog:
        """Returns all that a stored model of that data would learn its lists from. Baselines get the pairs alone."""
        side = side_tables_of(dataset)
        baskets = side.baskets if self.config({}).blend.widest().model_dump()["baskets"] else None  # they take time
        attributes = side.attributes.rows if side.attributes else None
        return replace(TrainingLog.of(dataset, self.device), baskets=baskets, attributes=attributes)

    def weighed(self, blend: Blend) -> dict[str, Scorer]:
        """Returns the scorers whose weights a trial chooses, and those whose weights the user has stated."""
        return {name: scorer for name, scorer in blend.scorers.items() if name in MOVED or self.fixed.get(name)}

    def blend_of(self, config: Config, data: str, item_vectors: torch.Tensor) -> Blend:
        """Returns the blend as a model of that data would have it: "train", or "known", which adds validation."""
        dataset = self.known if data == "known" else self.dataset
        items = learn_items(self.model_log(dataset), config.blend, self.folder.tables(data))
        return Blend(config.blend, items, {"embeddings": DotProduct.of(item_vectors)})

    def save(self) -> None:
        self.plan.spent = self.budget.spent
        super().save()

    def load_training_data(self) -> None:
        start = time.perf_counter()
        typical = self.config(self.space.settings(next(self.space.guesses())))  # to choose a layout for
        self.runner.load(self.dataset.training_on("train"), typical)
        self.plan.costs.partition = time.perf_counter() - start

    def learn_terms(self, tuned: Settings) -> Blend:
        """Returns a blend in which each term that the user has not turned off has learned its tables.

        One that trains has those of its own stage.
        """
        on = {term.weights[0]: 1 for term in TERMS if self.fixed.get(term.weights[0]) != 0}
        start = time.perf_counter()
        settings = make_blend(tuned | self.fixed | on | {"embeddings": 1})
        blend = Blend(
            settings,
            learn_items(
                self.model_log(self.dataset), settings, self.folder.tables("train") if self.plan.encoder else {}
            ),
        )
        self.plan.costs.neighbours = time.perf_counter() - start
        return blend

    @cached_property
    def terms(self) -> Blend:
        """Those with the settings that were tuned. The weights mean nothing yet."""
        return self.learn_terms((self.plan.neighbours or {}) | (self.plan.encoder or {}))

    def ending_seconds(self, point: Point) -> float:
        """Returns the seconds that testing and refitting a point would take, and a margin."""
        costs = self.plan.costs
        dataset = self.dataset
        training = costs.unit_of_work * self.space.work(point)

        def refit(pairs: int, steps: float = REFIT_SHARE if self.plan.warm_refits else 1) -> float:
            growth = pairs / dataset.train.nnz  # of the steps, and in part of each step
            return (steps * training + costs.neighbours + costs.partition) * growth**1.4 + costs.going_on * growth

        test = refit(self.known.train.nnz) + 1.3 * costs.baselines + 3 * costs.ranking_a_user * self.test.size
        storing = 1 + 6 * training / self.space.steps(point) + costs.neighbours * bool(dataset.baskets)
        new_items = (refit(dataset.train.nnz, 1) + 3 * costs.around_a_trial) * bool(dataset.features)
        new_users = (costs.neighbours + 2 * costs.around_a_trial) * bool(dataset.attributes)
        final = refit(self.known.train.nnz + dataset.test.nnz) + storing
        return new_users + new_items + self._ranker_seconds() + test * self.can_test + final

    def _ranker_seconds(self) -> float:
        if not self.learns_a_ranker or self.budget.seconds == math.inf:
            return 0.0
        costs = self.plan.costs
        around = costs.neighbours + costs.partition + _RERANKING_A_USER * self.test.size
        return RANKER_SHARE * self.budget.seconds + around

    def least_seconds(self) -> float:
        """Returns the seconds of one trial and the ending, without the graph's trainings."""
        self.time_ranking()
        self.plan.warm_refits = self.can_validate
        return self.plan.costs.around_a_trial + self.ending_seconds(next(self.space.guesses()))

    def time_ranking(self) -> None:
        start = time.perf_counter()
        self.validator(self.terms.changed(**dict.fromkeys(WEIGHT_NAMES, 0) | dict.fromkeys(self.terms.scorers, 1)))
        seconds = time.perf_counter() - start
        self.plan.costs.ranking_a_user = seconds / self.validator.holdout.size
        self.plan.costs.around_a_trial = 5 * seconds

    def affordable(self, point: Point, steps: float = 1) -> bool:
        """Returns whether there is time to try a point, if anything is tried, and then to end with it or the best."""
        costs = self.plan.costs
        trial = steps * costs.unit_of_work * self.space.work(point) + costs.around_a_trial
        best = [each.point for each in sorted(self.plan.trials, key=score_of)[-1:]]
        return trial * self.can_validate + max(map(self.ending_seconds, [point, *best])) <= self.budget.left
