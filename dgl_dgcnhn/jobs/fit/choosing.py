"""Chooses a `fit`'s settings on validation data. Each stage stores its result, and is skipped once it has."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from dgl_dgcnhn.common.search import Point
from dgl_dgcnhn.config import BlendConfig, Config, Settings, make_config
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.fit.budget import Budget
from dgl_dgcnhn.jobs.fit.crew import Crew
from dgl_dgcnhn.jobs.fit.guesses import HISTORY, NEIGHBOURS, Space
from dgl_dgcnhn.jobs.search import next_points, run_trials, score_of, shown
from dgl_dgcnhn.ranking import baselines
from dgl_dgcnhn.ranking.baselines import EASE, KNN, OWN, Family
from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.ease import solving_seconds
from dgl_dgcnhn.ranking.holdout import Judge, clear_best, clearly_better
from dgl_dgcnhn.ranking.scorers import DotProduct
from dgl_dgcnhn.ranking.weighing import choose_weights
from dgl_dgcnhn.store.search import Costs, FitFolder, Plan, Trial

log = logging.getLogger(__name__)

_WEIGHTS = ("embeddings", "neighbours", "popularity", "trend", "repeats", "own", "profile")
_WITHOUT_NEW_ITEMS: Settings = {"new_profile": 0.0, "new_bias": 0.0}  # whose settings are chosen afterwards
_SMALL_TRIALS = 16  # for each baseline, and for the neighbours
_CLEAR_WIN = 2  # standard errors, for a baseline to be served


def in_blend(settings: Settings) -> Settings:
    return {f"blend.{key}": value for key, value in settings.items()}


class Chooser:
    def __init__(
        self, plan: Plan, folder: FitFolder, space: Space, judge: Judge, crew: Crew, budget: Budget,
        ending: Callable[[Point], float],
    ) -> None:  # fmt: skip
        """`ending` gives the seconds that testing and refitting a point would take."""
        self._plan, self._folder, self._space, self._judge = plan, folder, space, judge
        self._crew, self._budget, self._ending, self._costs = crew, budget, ending, plan.costs
        blend = make_config(space.stated).blend
        self._fixed = {key: value for key, value in blend if f"blend.{key}" in space.stated}

    def _save(self) -> None:
        self._plan.spent = self._budget.spent
        self._folder.write_plan(self._plan)

    def _config(self, settings: Settings) -> Config:
        return make_config(settings | self._space.stated)

    def _tune_baselines(self) -> None:
        plan, holdout = self._plan, self._judge.holdout
        names = baselines.available(holdout.truth.shape, holdout.has_times, holdout.repeats)
        if EASE not in names:
            log.info("EASE is left out: the log has too many users and items for it.")
        elif solving_seconds(holdout.truth.shape) > self._budget.left / 12:
            log.info("EASE is left out: it would take too much of the time. Raise --minutes to have it.")
            names.remove(EASE)
        found = baselines.tuned_baselines(names, self._judge, lambda: self._budget.share(0.1, _SMALL_TRIALS))
        plan.baselines = {name: each.settings for name, each in found.items()}
        plan.baseline_scores = {name: each.score for name, each in found.items()}
        self._costs.baselines = sum(each.seconds for each in found.values())
        log.info("Baselines: %s.", ", ".join(f"{name} {each.score:.4f}" for name, each in found.items()))

    def _tune_neighbours(self) -> Settings:
        """The item-to-item weights: the regression's, or those of a baseline that does better."""
        plan, fixed = self._plan, {key: value for key, value in self._fixed.items() if key not in _WEIGHTS}
        assert plan.baselines is not None
        cold = baselines.cold_settings(plan.baselines, plan.baseline_scores)
        if OWN in plan.baselines:
            cold["own_half_life"] = plan.baselines[OWN]["own_half_life"]
        if self._fixed.get("neighbours") == 0:
            return cold
        axes = {key: axis for key, axis in NEIGHBOURS.axes.items() if key not in fixed}
        best = baselines.tuned(
            Family(NEIGHBOURS.start | fixed, axes), self._judge, self._budget.share(0.12, _SMALL_TRIALS)
        )
        better = [
            plan.baselines[name]
            for name in (KNN, EASE)
            if plan.baseline_scores.get(name, 0) > best.score and self._allowed(plan.baselines[name], but=_WEIGHTS)
        ]
        rivals = [
            {key: x for key, x in each.items() if key not in _WEIGHTS} | cold for each in (best.settings, *better)
        ]
        settings = max(rivals, key=self._without_embeddings) if better else rivals[0]
        log.info("Item neighbours: %s", shown(in_blend(settings)))
        return settings

    def _without_embeddings(self, settings: Settings) -> float:
        """The score of those neighbours beside the other cheap terms, which may make up for what they lack alone."""
        blend = (
            settings | _WITHOUT_NEW_ITEMS | {"embeddings": 0, "neighbours": 1, "repeats": self._judge.holdout.repeats}
        )
        facts = replace(self._judge.holdout.facts(config := BlendConfig.model_validate(blend)), features=None)
        weights = choose_weights(facts.scorers(config, None), {"neighbours": 1.0}, self._judge, None)
        return float(self._judge(facts.ranker(BlendConfig.model_validate(blend | weights), None)).mean())

    def _tune_history(self) -> Settings:
        """How much a user's items count in the neighbour score, by their age and their strength."""
        chosen: Settings = {key: values[0] for key, values in HISTORY.items()}
        known = {"history_half_life": self._judge.holdout.has_times, "strength": self._space.has_strengths}
        shape = {key: value for key, value in self._blend.items() if key not in _WEIGHTS}
        alone = shape | _WITHOUT_NEW_ITEMS | {"embeddings": 0, "neighbours": 1}
        for key in (
            key for key in HISTORY if known[key] and key not in self._fixed and self._facts.neighbours is not None
        ):
            blends = {value: BlendConfig.model_validate(chosen | alone | {key: value}) for value in HISTORY[key]}
            chosen[key] = clear_best({x: self._judge(self._facts.ranker(blend, None)) for x, blend in blends.items()})
            log.info("In a user's history, blend.%s %s.", key, f"is {chosen[key]}" if chosen[key] else "adds nothing")
        return chosen

    def _allowed(self, settings: Settings, but: tuple[str, ...] = ()) -> bool:
        """Whether a blend keeps all that the user stated."""
        blend = dict(BlendConfig(**settings))
        return all(blend[key] == value for key, value in self._fixed.items() if key not in but)

    @cached_property
    def _facts(self) -> ItemFacts:
        start, needed = time.perf_counter(), self._fixed.get("neighbours") != 0
        facts = self._judge.holdout.facts(
            BlendConfig.model_validate(self._blend | {"embeddings": 1, "neighbours": needed})
        )
        self._costs.neighbours = time.perf_counter() - start
        return facts

    @property
    def _blend(self) -> Settings:
        return (self._plan.neighbours or {}) | self._fixed

    def _affordable(self, point: Point) -> bool:
        rivals = [point, *(trial.point for trial in sorted(self._plan.trials, key=score_of)[-1:])]
        trial = self._costs.unit_of_work * self._space.work(point) + self._costs.around_a_trial
        return trial + max(map(self._ending, rivals)) <= self._budget.left

    def _first_point(self) -> Point:
        """The best guess for which there is memory, and time for one trial."""
        ranker, start = (
            self._facts.ranker(BlendConfig(embeddings=0, neighbours=1, popularity=1), None),
            time.perf_counter(),
        )
        self._judge(ranker)
        ranking = time.perf_counter() - start
        self._costs.ranking_a_user, self._costs.around_a_trial = ranking / len(self._judge.evaluator.users), 5 * ranking
        return first_guess(self._space, self._crew, self._costs, self._budget, self._affordable)

    def _attempt(self, number: int, point: Point) -> Trial:
        start, settings, judge, facts = time.perf_counter(), self._space.settings(point), self._judge, self._facts
        try:
            users, items = self._crew.embeddings(self._config(settings), judge.evaluator.users)
        except UserError as error:  # it diverged, or needs too much memory
            if not self._plan.trials:
                raise
            log.info("%s", error)
            return Trial(number, point, settings, None, time.perf_counter() - start)
        trained, blend = time.perf_counter(), self._blend | _WITHOUT_NEW_ITEMS
        items[torch.from_numpy(facts.new)] = 0
        scorers = facts.scorers(BlendConfig.model_validate(blend), DotProduct.of(items))
        scorers = {name: scorer for name, scorer in scorers.items() if name in _WEIGHTS}
        weights = choose_weights(scorers, {"embeddings": 1.0} | self._fixed, judge, users)
        outcome = judge.evaluator.rank(
            facts.ranker(BlendConfig.model_validate(blend | weights), scorers["embeddings"]), users
        )
        self._folder.write_results(number, results := outcome.values(judge.names).mean(1))
        self._costs.unit_of_work = (trained - start) / self._space.work(point)
        self._costs.around_a_trial = time.perf_counter() - trained
        settings |= in_blend({name: weight for name, weight in weights.items() if name != "embeddings"})
        return Trial(
            number, point, settings, float(results.mean()), time.perf_counter() - start, judge.evaluator.score(outcome)
        )

    def _propose(self) -> Point | None:
        assert self._plan.start is not None
        points = next_points(self._space.axes, self._plan.start, self._plan.trials, exhaustive=False)
        return next((point for point in points if not self._plan.trials or self._affordable(point)), None)

    def _simplest_of_the_best(self) -> Trial:
        trials = [trial for trial in self._plan.trials if trial.score is not None]
        best = self._folder.results(max(trials, key=score_of).number)
        tied = [trial for trial in trials if not clearly_better(best, self._folder.results(trial.number))]
        return min(
            tied, key=lambda trial: (self._space.work(trial.point), trial.point["train.strength"], -score_of(trial))
        )

    def _clear_baseline(self, winner: Trial) -> str | None:
        """One that beats the winner beyond doubt, in the form in which it would be served."""
        plan = self._plan
        assert plan.baselines is not None
        name = max(plan.baselines, key=plan.baseline_scores.__getitem__)
        if plan.baseline_scores[name] <= score_of(winner) or not self._allowed(plan.baselines[name]):
            return None
        blend = BlendConfig(**plan.baselines[name])
        theirs = self._judge(replace(self._judge.holdout.facts(blend), features=None).ranker(blend, None))
        return name if clearly_better(theirs, self._folder.results(winner.number), _CLEAR_WIN) else None

    def choose(self) -> Settings:
        plan = self._plan
        users, names = len(self._judge.evaluator.users), " and ".join(self._judge.names)
        log.info(f"A validation score is the mean of {names} over {users:,} users.")
        if plan.baselines is None:
            self._tune_baselines()
            self._save()
        if plan.neighbours is None:
            plan.neighbours = self._tune_neighbours()
            plan.neighbours |= self._tune_history()
            self._save()
        if plan.start is None:
            plan.start = self._first_point()
            self._save()
        run_trials(plan.trials, plan.most_trials, self._propose, self._attempt, self._save)
        winner = self._simplest_of_the_best()
        plan.winner, plan.served_baseline = winner.number, self._clear_baseline(winner)
        if plan.served_baseline and plan.baselines:
            log.info(
                "Serving %s, which clearly beats every trial. Trial %d's embeddings are stored too.",
                plan.served_baseline,
                winner.number + 1,
            )
            return winner.settings | in_blend(dict(BlendConfig(**plan.baselines[plan.served_baseline])))
        log.info("Taking trial %d, the simplest that validation can't tell from the best.", winner.number + 1)
        return in_blend(plan.neighbours) | winner.settings


def first_guess(space: Space, crew: Crew, costs: Costs, budget: Budget, affordable: Callable[[Point], bool]) -> Point:
    """The best guess that fits the memory and the time, or else the cheapest."""
    guesses = list(space.guesses())
    for point in guesses:
        config = make_config(space.settings(point) | space.stated)
        try:
            crew.check_memory(config)
        except UserError:
            if point is guesses[-1]:
                raise
            continue
        # Each guess that seems to fit is timed anew, since what a saving is worth depends on the machine.
        if budget.seconds < math.inf and (not costs.unit_of_work or affordable(point)):
            costs.unit_of_work = crew.step_seconds(config) * space.steps(point) / space.work(point)
        if affordable(point):
            return point
    log.warning("Warning: even the cheapest model may take longer than the time allows. Raise --minutes.")
    return guesses[-1]
