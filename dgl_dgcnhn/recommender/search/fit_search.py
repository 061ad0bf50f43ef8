"""What the stages of a `fit` share: its data, its validation, and what things cost."""

import math
import time
from functools import cached_property

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset, degree_ratio
from dgl_dgcnhn.data.fit_split import is_of_sessions
from dgl_dgcnhn.data.pairs import WEIGHTS
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.evaluation.compare import Validator, compared_metrics
from dgl_dgcnhn.recommender.evaluation.next_event import later_sessions
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.runner import TrialRunner
from dgl_dgcnhn.recommender.search.stages import Budget, Search, score_of
from dgl_dgcnhn.recommender.search.weights import choose_weights
from dgl_dgcnhn.recommender.settings import Config, in_blend
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.embeddings import Embeddings, StoredEmbeddings
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.validation.holdout import Holdout

FEWEST_USERS = 30  # below this, a difference between two models is nearly all noise
_FEWEST_USERS_FOR_A_RANKER = 200
RANKER_SHARE = 0.1  # of the time, for its trees
_RERANKING_A_USER = 5e-4  # seconds
_MOST_TEST_USERS = 50_000
_MOST_VALIDATION_USERS = 8192
_SCORES_IN_A_TEST = 2**31  # users x items
_SCORES_IN_A_VALIDATION = 2**28
_USERS_FOR_SETTINGS = 2048  # of the baselines and the terms
REFIT_SHARE = 0.2  # of a training's steps, for a refit that fine-tunes the model of less data

WEIGHT_NAMES = {name for term in TERMS for name in term.weights}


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
        stated = self.config
        self.eval = stated.eval
        self.fixed = {
            key: x for key, x in stated.blend.settings().items() if f"blend.{key}" in plan.stated
        }  # without the prefix

        users, items = dataset.train.shape
        size = LogSize(users, items, dataset.train.nnz, degree_ratio(dataset.degrees("train")))
        has_strengths = np.ptp(dataset.events["train"].edge_values(WEIGHTS)) > 0
        self.space = Space(size, plan.stated, has_strengths)

        self.log = TrainingLog.of(dataset, self.device)
        self.metrics = [self.eval.monitor] if "eval.monitor" in plan.stated else compared_metrics(self.eval.monitor_k)
        self.most_users = min(_MOST_VALIDATION_USERS, max(1000, _SCORES_IN_A_VALIDATION // items))
        self.of_sessions = plan.split == "time" and is_of_sessions(dataset)
        self.validation = self._holdout(dataset, "valid")
        # How new items are scored from their features is chosen in a stage of its own.
        trained = np.flatnonzero(self.log.degree) if dataset.features else None
        self.validator = Validator.of(self.validation, self.metrics, self.most_users, trained)
        self.on_a_sample = Validator.of(
            self.validation, self.metrics, min(self.most_users, _USERS_FOR_SETTINGS), trained
        )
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

    def train(self, config: Config, start: Start, name: int | str) -> StoredEmbeddings:
        """Trains the graph's network on the data that was loaded last, and keeps its embeddings under that name."""
        has_new_users = self.of_sessions or self.dataset.attributes is not None
        return self.runner.embeddings(config, start, self.folder.embeddings(name), has_new_users)

    @cached_property
    def winners_embeddings(self) -> StoredEmbeddings:
        number = self.plan.results["winner"]
        if (folder := self.folder.embeddings(number)).exists():
            return StoredEmbeddings.load(folder).on(self.device)
        self.load_training_data()
        return self.train(self.config, FROM_SCRATCH, number)

    def model(
        self, config: Config, embeddings: Embeddings | None, log: TrainingLog | None = None, data: str = "train"
    ) -> Model:
        """Returns the model of the training data, or of another `log`.

        The terms that train have their tables from all ranks: of "train", or of "known", which adds validation.
        """
        log = log or self.log
        for term in config.blend.widest().terms:
            if term.trains and term.is_on:  # it is absent before its stage
                term.tables(log, given=self.folder.tables(data))
        return Model.fit(log, embeddings, config)

    def with_all_terms(self, config: Config) -> Config:
        """Returns the config with each term on whose weight a trial can choose. One that trains has its own stage."""
        others = (term for term in config.blend.terms[1:] if not term.trains)
        has_its_data = (term for term in others if term.needs != "repeats" or config.blend.repeats)
        on = {term.weights[0]: float(bool(term.spreads) and self.log.provides(term.needs)) for term in has_its_data}
        return self.changed(config.without_ranker(), in_blend(on))

    def with_best_weights(
        self, config: Config, embeddings: Embeddings | None, validator: Validator, fixed: Settings | None = None
    ) -> Config:
        """Returns the config with the best weights for its terms that are on. `fixed` are by default the stated."""
        model = self.model(config, embeddings)
        weights = choose_weights(model, self.fixed if fixed is None else fixed, validator)
        return config.changed(in_blend(weights))

    def save(self) -> None:
        self.plan.spent = self.budget.spent
        super().save()

    def load_training_data(self) -> None:
        start = time.perf_counter()
        typical = self.changed(self.config, self.space.settings(next(self.space.guesses())))  # to choose a layout for
        self.runner.load(self.dataset.training_on("train"), typical)
        self.plan.costs.partition = time.perf_counter() - start

    def ending_seconds(self, point: Point, warm_refits: bool) -> float:
        """Returns the seconds that testing and refitting a point would take, and a margin."""
        costs = self.plan.costs
        dataset = self.dataset
        training = costs.unit_of_work * self.space.work(point)

        def refit(pairs: int, steps: float = REFIT_SHARE if warm_refits else 1) -> float:
            growth = pairs / dataset.train.nnz  # of the steps, and in part of each step
            return (steps * training + costs.terms + costs.partition) * growth**1.4 + costs.fine_tuning * growth

        test = refit(self.known.train.nnz) + 1.3 * costs.baselines + 3 * costs.ranking_a_user * self.test.size
        storing = 1 + 6 * training / self.space.steps(point) + costs.terms * bool(dataset.baskets)
        new_items = (refit(dataset.train.nnz, 1) + 3 * costs.around_a_trial) * bool(dataset.features)
        new_users = (costs.terms + 2 * costs.around_a_trial) * bool(dataset.attributes)
        final = refit(self.known.train.nnz + dataset.test.nnz) + storing
        return new_users + new_items + self._ranker_seconds() + test * self.can_test + final

    def _ranker_seconds(self) -> float:
        if not self.learns_a_ranker or self.budget.seconds == math.inf:
            return 0.0
        costs = self.plan.costs
        around = costs.terms + costs.partition + _RERANKING_A_USER * self.test.size
        return RANKER_SHARE * self.budget.seconds + around

    def least_seconds(self) -> float:
        """Returns the seconds of one trial and the ending, without the graph's trainings."""
        self.time_ranking()
        return self.plan.costs.around_a_trial + self.ending_seconds(next(self.space.guesses()), self.can_validate)

    def time_ranking(self) -> None:
        model = self.model(self.with_all_terms(self.config), None)
        start = time.perf_counter()
        self.validator(model)
        seconds = time.perf_counter() - start
        self.plan.costs.ranking_a_user = seconds / self.validator.holdout.size
        self.plan.costs.around_a_trial = 5 * seconds

    def affordable(self, point: Point, warm_refits: bool, steps: float = 1) -> bool:
        """Returns whether there is time to try a point, if anything is tried, and then to end with it or the best."""
        costs = self.plan.costs
        trial = steps * costs.unit_of_work * self.space.work(point) + costs.around_a_trial
        best = [each.point for each in sorted(self.plan.trials, key=score_of)[-1:]]
        ending = max(self.ending_seconds(each, warm_refits) for each in (point, *best))
        return trial * self.can_validate + ending <= self.budget.left
