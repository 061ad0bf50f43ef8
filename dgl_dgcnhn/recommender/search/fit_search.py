"""What the stages of a `fit` share: its data, its validation, and what things cost."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from dgl_dgcnhn.common import memory
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.recommender.climbing import Point
from dgl_dgcnhn.recommender.evaluation.compare import Validator, compared_metrics
from dgl_dgcnhn.recommender.evaluation.next_event import later_sessions
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan
from dgl_dgcnhn.recommender.search.forecast import FEWEST_USERS, REFIT_SHARE, Extent, Forecast
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.runner import Job, TrialRunner
from dgl_dgcnhn.recommender.search.stages import Budget, Search, score_of
from dgl_dgcnhn.recommender.search.weights import choose_weights
from dgl_dgcnhn.recommender.settings import Config, in_blend, make_config
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.solutions import REMEMBERED, Solutions
from dgl_dgcnhn.trainer.embeddings import Embeddings, StoredEmbeddings
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start
from dgl_dgcnhn.trainer.training.memory import GIB
from dgl_dgcnhn.trainer.validation.holdout import Holdout, Outcome

log = logging.getLogger(__name__)

VALIDATION_USERS = 8192  # at most, unless the log is large
_FEWEST_USERS_FOR_A_RANKER = 200
_OF_THE_USERS_FOR_SETTINGS = 4  # one in so many of the validation users tunes the baselines and the terms,
_USERS_FOR_SETTINGS = 2048  # but no fewer than these
_LEAST_REFIT_SHARE = 0.02
_MOST_REFIT_SHARE = 0.5
_NEARLY_IN_TIME = 0.9
_NOTABLY_MORE = 1.1  # memory than was announced

WEIGHT_NAMES = {name for term in TERMS for name in term.weights}


def without_weights(settings: Settings) -> Settings:
    """Returns the settings without those that turn a term on."""
    return {key: value for key, value in settings.items() if key not in WEIGHT_NAMES and key != "repeats"}


def may_learn_a_ranker(plan: Plan) -> bool:
    return make_config(plan.stated).ranker.candidates > 1 and "ranker.trees" not in plan.stated


class FitSearch(Search):
    tuning_time = 1.0  # a factor on the shares of the time that the baselines and the terms get

    def __init__(
        self, dataset: Dataset, plan: Plan, folder: FitFolder, runner: TrialRunner, budget: Budget, space: Space,
        of_sessions: bool,
    ) -> None:  # fmt: skip
        """With `of_sessions`, it is judged on users that come after its training data."""
        super().__init__(plan, runner, folder.write_plan)
        self.dataset = dataset
        self.folder = folder
        self.budget = budget
        self.space = space
        self.of_sessions = of_sessions
        self.device = runner.world.device
        self.ahead: dict[int, tuple[Point, int | None]] = {}  # trained trials to come, and those that they go on from
        self._announced_bytes = 0
        stated = self.config
        self.eval = stated.eval
        self.fixed = {
            key: x for key, x in stated.blend.settings().items() if f"blend.{key}" in plan.stated
        }  # without the prefix

        self._training_data = dataset.training_on("train")
        self.log = self.log_of(dataset, most_solutions=REMEMBERED)
        self.metrics = [self.eval.monitor] if "eval.monitor" in plan.stated else compared_metrics(self.eval.monitor_k)
        self.most_users = plan.validation_users or VALIDATION_USERS
        self.validation = self._holdout(dataset, "valid")
        # How new items are scored from their features is chosen in a stage of its own.
        trained = np.flatnonzero(self.log.degree) if dataset.features else None
        self.validator = Validator.of(self.validation, self.metrics, self.most_users, trained)
        fewer = max(self.most_users // _OF_THE_USERS_FOR_SETTINGS, min(self.most_users, _USERS_FOR_SETTINGS))
        self.on_a_sample = Validator.of(self.validation, self.metrics, fewer, trained)
        self.can_validate = self.validator.holdout.size >= FEWEST_USERS
        self.learns_a_ranker = self.validator.holdout.size >= _FEWEST_USERS_FOR_A_RANKER and may_learn_a_ranker(plan)
        self.forecast = Forecast(dataset, stated, space, plan, self.learns_a_ranker)

    @property
    def whole(self) -> "FitSearch":
        """The search of the whole log."""
        return self

    @property
    def extent(self) -> Extent:
        return Extent(self.dataset.train.nnz, self.dataset.train.shape[1], self.validator.holdout.size)

    @cached_property
    def known(self) -> Dataset:
        return self.dataset.training_on("train", "valid")

    @cached_property
    def all_of_the_test(self) -> Holdout:
        return self._holdout(self.known, "test")

    @cached_property
    def test(self) -> Holdout:
        return self.all_of_the_test.sampled(self.forecast.test_users())

    def log_of(self, dataset: Dataset, most_solutions: int = 0) -> TrainingLog:
        """Returns the log of its training pairs, whose solves all ranks share."""
        solutions = Solutions(most_solutions, self.runner.solve)
        return replace(TrainingLog.of(dataset, self.device), solutions=solutions)

    def _holdout(self, trained: Dataset, split: str) -> Holdout:
        if self.of_sessions:
            return later_sessions(trained, self.dataset.events[split], self.eval.all_k, self.device)
        return Holdout.of_dataset(trained, self.dataset.pairs[split].matrix, self.eval.all_k, self.device)

    def job(self, config: Config, start: Start, name: int | str) -> Job:
        has_new_users = self.of_sessions or self.dataset.attributes is not None
        return Job(config, start, self.folder.embeddings(name), has_new_users)

    def stored(self, name: int | str) -> StoredEmbeddings:
        return StoredEmbeddings.load(self.folder.embeddings(name)).on(self.device)

    def train(self, config: Config, start: Start, name: int | str) -> StoredEmbeddings:
        """Trains the graph's network on the data that was loaded last, and keeps its embeddings under that name."""
        self.runner.train(self.job(config, start, name))
        return self.stored(name)

    @cached_property
    def winners_embeddings(self) -> StoredEmbeddings:
        number = self.plan.results["winner"]
        if self.folder.embeddings(number).exists():
            return self.stored(number)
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
        on |= {name: 1.0 for term in TERMS for name in term.with_a_target if self.dataset.target}
        return self.changed(config.without_ranker(), in_blend(on | dict.fromkeys(self.plan.left_out, 0.0)))

    def with_best_weights(
        self, config: Config, embeddings: Embeddings | None, validator: Validator, fixed: Settings | None = None
    ) -> Config:
        """Returns the config with the best weights for its terms that are on. `fixed` are by default the stated."""
        model = self.model(config, embeddings)
        weights = choose_weights(model, self.fixed if fixed is None else fixed, validator)
        return config.changed(in_blend(weights))

    def has_time_for(self, seconds: float) -> bool:
        """Returns whether the shortest refits of the winner would still be in time after that."""
        return seconds + self.forecast.refits(self.plan.winner.point, _LEAST_REFIT_SHARE) <= self.budget.left

    def refit_share(self, seconds_of: Callable[[Point, float], float]) -> float:
        """Returns the share of a training's steps for the refits of that forecast. With 1, they start from scratch."""
        if "winner" not in self.plan.results:
            return 1
        without_steps, in_full = (seconds_of(self.plan.winner.point, share) for share in (0, 1))
        in_time = (self.budget.left - without_steps) / max(in_full - without_steps, 1e-9)
        if in_time >= _NEARLY_IN_TIME and not self.plan.results["warm_refits"]:
            return 1
        # With one trial, nothing else can use the time that the stages before have left over.
        with_spare_time = min(_NEARLY_IN_TIME * in_time, _MOST_REFIT_SHARE)
        most = max(with_spare_time, REFIT_SHARE) if self.plan.sample_pairs and self.plan.minutes else REFIT_SHARE
        return min(max(in_time, _LEAST_REFIT_SHARE), most)

    def save(self) -> None:
        self.plan.spent = self.budget.spent
        super().save()

    def config_at(self, point: Point) -> Config:
        """Returns the config of a trial, before it has chosen its weights."""
        return self.with_all_terms(self.changed(self.config, self.space.settings(point)))

    def load_training_data(self) -> None:
        if self.runner.data is self._training_data:
            return
        start = time.perf_counter()
        typical = self.plan.results.get("start") or next(self.space.guesses())  # to choose a layout for
        self.runner.load(self._training_data, self.config_at(typical))
        self.plan.costs.partition = time.perf_counter() - start

    def fit_terms(self, config: Config) -> None:
        """Fits all terms that a trial weighs, and notes what that costs where nothing is remembered."""
        costs = self.plan.costs
        costs.terms = costs.links = 0.0
        self.log.fitted.clear()
        solutions = self.log.solutions
        for term in (term for term in self.with_all_terms(config).blend.widest().terms if not term.trains):
            start = time.perf_counter() + solutions.spared_seconds
            term.tables(self.log)
            seconds = time.perf_counter() + solutions.spared_seconds - start
            costs.terms += seconds
            costs.links += seconds * term.warm_starts
        solutions.forget()

    def time_steps(self, point: Point) -> float:
        """Returns the seconds of a step, and notes what follows for the others' costs."""
        seconds = self.runner.step_seconds(self.config_at(point))
        self.plan.costs.unit_of_work = seconds * self.space.steps(point) / self.space.work(point)
        return seconds

    def scored(self, config: Config, embeddings: Embeddings) -> Outcome:
        """Returns the validation users' lists, and notes what one costs."""
        model = self.model(config, embeddings)
        start = time.perf_counter()
        outcome = self.validator.holdout.rank(model, items=self.validator.items)
        self.plan.costs.ranking_a_user = (time.perf_counter() - start) / self.validator.holdout.size
        return outcome

    def announce_memory(self, config: Config) -> None:
        """Says how much the whole job needs with that config, if that is notably more than was said before."""
        needed = self.runner.check_memory(config)
        if on_cpu := self.device.type == "cpu":
            held, peak = memory.resident()
            needed = max(held + needed, peak)
        if needed > _NOTABLY_MORE * self._announced_bytes:
            self._announced_bytes = needed
            where = "on the GPU" if not on_cpu else "on rank 0" if self.runner.world.size > 1 else "in all"
            log.info(f"Estimated peak memory: {needed / GIB:.2f} GiB {where}.")

    def affordable(self, point: Point, warm_refits: bool, steps: float = 1) -> bool:
        """Returns whether there is time to try a point, if anything is tried, and then to end with it or the best."""
        best = [each.point for each in sorted(self.plan.trials, key=score_of)[-1:]]
        ending = max(self.forecast.ending(each, warm_refits) for each in (point, *best))
        return self.forecast.trial(point, steps) * self.can_validate + ending <= self.budget.left
