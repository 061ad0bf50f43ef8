"""A search's stages, its trials and its clock, apart from any training."""

import json
import math
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
from support import QUICK_FIT, ROOT

import dgl_dgcnhn
from dgl_dgcnhn.recommender.climbing import Ladder
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan, Trial
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.stages import Budget, Search, Stage, whole
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.recipe import LogSize


def search_of(stated=None, most_trials=None, store=lambda plan: None):
    return Search(Plan("data", stated or {}, "random", None, most_trials), None, store)


def choosing(name, settings):
    return Stage(name, lambda search: {name: whole(search.changed(search.config, settings))})


def test_a_stage_builds_on_those_before_it_but_changes_nothing_that_was_stated():
    search = search_of({"model.dim": 8})
    search.run([choosing("terms", {"blend.ridge": 3, "model.dim": 99}), choosing("best", {"model.layers": 1})])
    assert search.config == make_config({"blend.ridge": 3, "model.dim": 8, "model.layers": 1})


def test_a_stored_search_resumes_after_its_last_finished_stage(tmp_path):
    folder = FitFolder(RunFolder(tmp_path))
    (tmp_path / "search").mkdir()

    def killed(search):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search_of(store=folder.write_plan).run([choosing("terms", {"blend.ridge": 3}), Stage("best", killed)])
    resumed = Search(folder.plan(), None, folder.write_plan)
    resumed.run([Stage("terms", killed), choosing("best", {"model.layers": 1})])
    assert make_config(folder.plan().settings()) == make_config({"blend.ridge": 3, "model.layers": 1})


@pytest.mark.parametrize(("most", "best"), [(None, {"a": 5, "b": 1}), (2, {"a": 3, "b": 2})])
def test_trials_climb_to_the_peak_pass_over_failures_and_keep_to_their_number(most, best):
    search = search_of(most_trials=most)
    search.plan.results["start"] = {"a": 2, "b": 2}

    def attempt(number, point):
        score = None if point["b"] > 2 else -((point["a"] - 5) ** 2) - (point["b"] - 1) ** 2
        return Trial(number, point, {}, score, 0.0)

    axes = {"a": Ladder(list(range(8))), "b": Ladder(list(range(4)))}
    search.run_trials(partial(search.next_points, axes, exhaustive=False), attempt)
    trials = search.plan.trials
    assert max((trial for trial in trials if trial.score is not None), key=lambda trial: trial.score).point == best
    assert len({str(trial.point) for trial in trials}) == len(trials) <= (most or 16)


def test_a_resumed_clock_counts_on_and_always_allows_a_first_trial():
    budget = Budget(Plan("data", {}, "random", 1, None, spent=70), time.perf_counter())
    may_try = budget.share(0.5, most_trials=9)
    assert budget.left < -9 and may_try(0) and not may_try(1)
    unlimited = Budget(Plan("data", {}, "random", None, 3), time.perf_counter())
    assert unlimited.left == math.inf and [unlimited.share(0.5, 2)(done) for done in range(3)] == [True, True, False]


@pytest.mark.parametrize("stated", [{}, {"model.layers": 8, "train.loss": "bpr"}])
def test_each_guess_is_cheaper_than_the_last_and_sets_nothing_that_was_stated(stated):
    space = Space(LogSize(30_000, 40_000, 10**6), stated)
    work = [space.work(point) for point in space.guesses()]
    assert work == sorted(set(work), reverse=True) and work[0] > 20 * work[-1]
    assert not any(space.settings(point).keys() & stated for point in space.guesses())


def test_a_trial_is_a_whole_config_and_the_stored_model_has_the_winners(fitted):
    plan = FitFolder(RunFolder(fitted)).plan()
    assert all(whole(make_config(trial.settings)) == trial.settings for trial in plan.trials)
    winner = make_config(plan.trials[plan.results["winner"]].settings)
    stored = dgl_dgcnhn.load(fitted)._model.config
    assert (stored.model, stored.blend) == (winner.model, winner.blend)


def planted(signal):
    """A log of random users and items, in which that one signal alone tells what comes next."""
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=9000)
    items = rng.integers(400, size=9000)
    if signal == "trend":
        items = (np.arange(9000) // 25 + rng.integers(60, size=9000)) % 400
        items[-2500:] = 400 + rng.integers(40, size=2500)
    elif signal == "followers":
        successor = rng.permutation(400)
        last = rng.integers(400, size=300)
        for event, user in enumerate(users):
            items[event] = last[user] = successor[last[user]] if rng.random() < 0.6 else items[event]
    elif signal == "own":
        items = np.where(rng.random(9000) < 0.5, rng.integers(400, size=(300, 6))[users, items % 6], items)
    return pd.DataFrame({"user": users, "item": [f"i{item}" for item in items], "time": np.arange(9000)})


@pytest.mark.parametrize(("signal", "repeats"), [("trend", False), ("followers", False), ("own", True)])
def test_fit_weighs_the_signal_that_a_log_was_made_of(signal, repeats, tmp_path):
    settings = QUICK_FIT | {"blend.repeats": repeats, "blend.sequence": 0, "ranker.candidates": 0}
    model = dgl_dgcnhn.fit(planted(signal), tmp_path, trials=1, settings=settings)
    assert json.loads((tmp_path / "run.json").read_text())["settings"][f"blend.{signal}"] > 0
    assert model.metrics["test"]["recall@20"] > 5 * 20 / 400  # of a random list


def test_only_the_models_own_module_constructs_one():
    files = (ROOT / "dgl_dgcnhn").rglob("*.py")
    assert [path.name for path in files if " Model(" in path.read_text()] == ["model.py"]
