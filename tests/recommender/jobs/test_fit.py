import io
import re
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import reference
from support import INPUTS, QUICK_FIT, assert_same_run, execute, flags, listed_pairs, pairs_of, stored_rows, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.climbing import Ladder
from dgl_dgcnhn.recommender.jobs import fit as job
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder
from dgl_dgcnhn.recommender.search import fit_search, guesses
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.guesses import Space
from dgl_dgcnhn.recommender.search.presets import fit as preset
from dgl_dgcnhn.recommender.search.presets import trials
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.trainer import Trainer


def plan_of(run):
    return FitFolder(RunFolder(run)).plan()


def test_with_no_settings_it_searches_gives_a_verdict_and_lists_only_new_items(cli, events, data, tmp_path):
    result = cli("fit", events, "--out", tmp_path, "--trials", 2)
    assert "Holding out a share of each user's items" in result.err and "Trial 2 of 2" in result.err
    assert re.search(r"^Verdict.* the best baseline, .* \(95% interval", result.out.splitlines()[-1])
    recommender = dgl_dgcnhn.load(tmp_path)
    assert recommender.metrics["test"]["recall@20"] > 1.5 * recommender.metrics["popular"]["recall@20"]
    everything = listed_pairs(recommender, k=999)
    assert not everything & pairs_of(data) and len(everything) + len(pairs_of(data)) == 100 * 120


def test_a_log_with_times_is_judged_on_its_latest_events_and_gets_a_trend(fitted):
    run = FinishedRun(fitted)
    assert run.config.data.split == "time" and run.config.blend.weights["trend"] > 0
    assert list(run.metrics()["comparison"]["baselines"]) == [
        "most popular",
        "recently popular",
        "item kNN",
        "what followed",
        "EASE",
    ]


def test_refits_that_go_on_never_saw_the_test_data(timed_events, tmp_path, monkeypatch):
    monkeypatch.setattr(FitSearch, "affordable", lambda _, point, warm, steps=1: steps == 1)  # as if time were short
    # With other items in the test period, the model that is tested must give the very same lists.
    lists = []

    def noting(holdout, outcome, degree, tested=preset.tested):
        lists.append(dict(zip(holdout.ids.tolist(), outcome.lists.tolist(), strict=True)))
        return tested(holdout, outcome, degree)

    monkeypatch.setattr(preset, "tested", noting)
    data = read_dataset(timed_events, DataConfig(split="time"))
    test = data.events["test"]
    other = Pairs.of_events(test.users, (test.matrix.indices + 1) % 200, test.edge_data, test.matrix.shape)
    other = replace(other, order=test.order)
    for name, held_out in (("same", test), ("other", other)):
        dgl_dgcnhn.fit(
            replace(data, events=data.events | {"test": held_out}), tmp_path / name, trials=1, settings=QUICK_FIT
        )
    both = lists[0].keys() & lists[1].keys()
    assert len(both) > 200 and all(lists[0][user] == lists[1][user] for user in both)
    assert plan_of(tmp_path / "same").results["tested"] != plan_of(tmp_path / "other").results["tested"]
    assert plan_of(tmp_path / "same").results["warm_refits"] and len(FinishedRun(tmp_path / "same").history()) == 1


def test_the_test_figures_are_those_of_models_that_never_saw_the_test_data(timed_events, fitted, tmp_path):
    metrics, data = FinishedRun(fitted).metrics(), read_dataset(timed_events, DataConfig(split="time"))
    again = dgl_dgcnhn.train(timed_events, tmp_path, config=fitted / "config.yaml", settings={"data.test": 0.1})
    assert again.metrics["test"] == pytest.approx(metrics["test"])
    seen, ease = (data.train + data.valid).toarray(), metrics["comparison"]["baselines"]["EASE"]
    lists = reference.top_k(seen @ reference.ease(seen, ease["settings"]["ridge"]), seen, 20)
    assert ease["test"]["ndcg@20"] == pytest.approx(
        reference.metrics(lists, data.test.toarray(), 20)["ndcg@20"], rel=0.01
    )


def test_no_choice_depends_on_the_test_data(cli, events, tmp_path):
    cli("split", events, "--out", tmp_path / "data", "--format", "csv")
    dgl_dgcnhn.fit(tmp_path / "data", tmp_path / "first", trials=2, settings=QUICK_FIT)
    (tmp_path / "data/test.csv").write_text("user,item\n" + "".join(f"u{n % 100},i{n}\n" for n in range(120)))
    dgl_dgcnhn.fit(tmp_path / "data", tmp_path / "second", trials=2, settings=QUICK_FIT)
    first, second = plan_of(tmp_path / "first"), plan_of(tmp_path / "second")
    assert (first.results["chosen"], first.results["baselines"]) == (
        second.results["chosen"],
        second.results["baselines"],
    ) and first.results["tested"] != second.results["tested"]


@pytest.mark.parametrize("command", ["train", "fit"])
def test_the_stored_settings_repeat_the_model_without_a_search(cli, timed_events, fitted, tmp_path, command):
    assert "Trial" not in cli(command, timed_events, "--config", fitted / "config.yaml", "--out", tmp_path).err
    assert dgl_dgcnhn.load(tmp_path).recommend() == dgl_dgcnhn.load(fitted).recommend()


def test_near_trials_go_on_hopeless_ones_end_and_the_settings_are_as_good_anew(cli, events, tmp_path, monkeypatch):
    monkeypatch.setitem(guesses._AXES, "train.user_power", Ladder([0.5]))
    monkeypatch.setitem(guesses._AXES, "train.l2", Ladder([2**1.5, 2**2.25]))
    monkeypatch.setattr(trials, "_HOPELESS", 2)
    monkeypatch.setattr(FitSearch, "affordable", lambda _, point, warm, steps=1: steps <= 1)
    cli("split", events, "--out", tmp_path / "data", "--format", "csv")
    model = dgl_dgcnhn.fit(tmp_path / "data", tmp_path / "fit", trials=3, settings={"model.dim": 16})
    first, nearby, other = plan_of(tmp_path / "fit").trials
    assert [first.epochs, nearby.epochs, other.epochs] == pytest.approx([28, 28 * 1.3, 28 * 0.35])
    assert (
        other.point["model.layers"] != first.point["model.layers"] and plan_of(tmp_path / "fit").results["winner"] != 2
    )
    assert FinishedRun(tmp_path / "fit").config.train.epochs in (39, 48) and not list(
        tmp_path.glob("fit/search/embeddings*")
    )
    config = tmp_path / "fit/config.yaml"
    anew = dgl_dgcnhn.train(tmp_path / "data", tmp_path / "anew", config=config, settings={"data.test": 0.1})
    assert anew.metrics["test"]["recall@20"] == pytest.approx(model.metrics["test"]["recall@20"], rel=0.1)


def test_stated_settings_are_kept(timed_events, tmp_path):
    stated = QUICK_FIT | {"train.l2": 0.123, "blend.neighbours": 0.0, "data.split": "random", "model.layers": 1}
    dgl_dgcnhn.fit(timed_events, tmp_path, trials=3, settings=stated)
    assert FinishedRun(tmp_path).config.settings().items() >= stated.items()
    trials = plan_of(tmp_path).trials
    assert len(trials) == 3 and all(
        (trial.settings | {"runtime.device": "cpu"}).items() >= stated.items() for trial in trials
    )


def test_a_baseline_that_clearly_wins_is_served_beside_the_embeddings(cli, events, tmp_path, monkeypatch):
    """The one trial ranks by vectors that were never trained."""
    monkeypatch.setattr(
        fit_search, "choose_weights", lambda *_: {"embeddings": 1.0, "neighbours": 0.0, "popularity": 0.0}
    )
    untrained = flags(QUICK_FIT | {"train.lr": 0, "model.layers": 0})
    result = cli("fit", events, "--out", tmp_path, "--trials", 1, *untrained)
    plan = plan_of(tmp_path)
    assert plan.results["served_baseline"] == max(
        plan.results["baseline_scores"], key=plan.results["baseline_scores"].get
    )
    assert (
        FinishedRun(tmp_path).config.blend.settings().items()
        >= plan.results["baselines"][plan.results["served_baseline"]].items()
    )
    name, run = re.search("Serving (.*), which clearly", result.err)[1], FinishedRun(tmp_path)
    assert run.config.blend.weights["embeddings"] == 0 and all(rows.any() for rows in stored_rows(tmp_path))
    assert run.metrics()["test"] == pytest.approx(run.metrics()["comparison"]["baselines"][name]["test"], rel=0.01)

    def listed(*command):
        return pd.read_csv(io.StringIO(cli(*command, "-k", 5).out))

    cli("export", tmp_path, "--out", tmp_path / "export")
    weights = pd.read_parquet(tmp_path / "export/neighbours.parquet").query("source == 'i1' and target != 'i1'")
    scores = listed("recommend", tmp_path, "--history", "i1")["score"]
    assert scores.tolist() == pytest.approx(weights["weight"].nlargest(5).tolist(), rel=1e-4)


def test_of_two_equal_trials_the_simpler_is_taken(events, tmp_path):
    """With the embeddings' weight at 0, no setting of theirs can change a score."""
    free = ("train.epochs", "model.dim")
    stated = {"blend.embeddings": 0, "blend.neighbours": 1, "train.l2": 0.1, "train.user_power": 0, "model.layers": 1}
    stated |= {"train.strength": 0, "train.attention_gradient": True}
    dgl_dgcnhn.fit(
        events, tmp_path, trials=5, settings=stated | {"train.loss": "bpr", "train.negatives": 1, "train.lr": 0.01}
    )
    plan = plan_of(tmp_path)
    sizes = [np.prod([trial.point[key] for key in free]) for trial in plan.trials]
    assert len({trial.score for trial in plan.trials}) == 1 and sizes[plan.results["winner"]] == min(sizes) < sizes[0]


def test_an_interrupted_fit_resumes_to_the_same_model(cli, timed_events, fitted, tmp_path, monkeypatch):
    fit, step, steps = ("fit", timed_events, "--out", tmp_path, "--trials", 3, *flags(QUICK_FIT)), Trainer.step, []

    def interrupt_the_second_trial(trainer, number):
        steps.append(number)
        if steps.count(3) == 2:
            raise OSError("unplugged")
        step(trainer, number)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupt_the_second_trial)
        cli(*fit, fails="unplugged")
    cli(*fit, fails="--resume")
    cli(*fit, "--resume", "--set", "model.dim=8", fails="model.dim=16")
    cli("fit", "demo", "--out", tmp_path, "--resume", fails="other data")
    log = pd.read_csv(timed_events)
    early = log.query("time < 5000")
    for other in (pd.concat([log, early[:9]]), log.assign(time=log["time"].mask(log["time"] < 5000, -log["time"]))):
        assert read_dataset(other, DataConfig(split="time")).fingerprint == plan_of(tmp_path).fingerprint
        with pytest.raises(dgl_dgcnhn.UserError, match="other data"):
            dgl_dgcnhn.fit(other, tmp_path, resume=True)
    assert re.findall(r"Trial (\d) of", cli("fit", timed_events, "--out", tmp_path, "--resume").err) == ["2", "3"]
    assert_same_run(tmp_path, fitted, 0)
    assert "Refitting" not in cli(*fit, "--resume").err


def test_two_ranks_that_train_side_by_side_choose_and_store_the_same_model(timed_events, fitted, tmp_path):
    """On so small a graph, one rank trains faster than two."""
    command = torchrun(2, "-m", "dgl_dgcnhn", "fit", timed_events, "--out", tmp_path, "--trials", 3, *flags(QUICK_FIT))
    result = execute(command, env={"PLANT": "steady_step"})
    assert result.stdout.count("Verdict") == 1 and "Training 2 trials side by side" in result.stderr
    assert [trial.settings for trial in plan_of(tmp_path).trials] == [x.settings for x in plan_of(fitted).trials]
    assert plan_of(tmp_path).results["chosen"] == plan_of(fitted).results["chosen"]
    assert_same_run(tmp_path, fitted, 1e-4)


@pytest.mark.parametrize("minutes", [1, 4])
def test_the_budget_is_kept_on_a_clock_that_only_steps_move(events, tmp_path, monkeypatch, minutes):
    clock, step = SimpleNamespace(now=0.0), Trainer.step

    def slow_step(trainer, number):
        clock.now += 0.1 + 0.1 * trainer.model.config.model.layers
        step(trainer, number)

    monkeypatch.setattr(Trainer, "step", slow_step)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    job.fit(events, tmp_path, {"model.dim": 16, "runtime.device": "cpu"}, minutes, None, False, 0.0)
    assert 0.75 * minutes < clock.now / 60 <= minutes


def test_a_log_too_small_to_validate_on_gets_the_starting_guesses(cli, tmp_path):
    result = cli("fit", INPUTS / "clean.csv", "--out", tmp_path)
    assert "too small to validate on" in result.err and "The time budget is 3 minutes" in result.err
    assert len(listed_pairs(dgl_dgcnhn.load(tmp_path))) == 5 * 5 - 12
    cli("report", tmp_path, "--out", tmp_path / "page.html")


def test_the_guesses_follow_density_and_get_ever_cheaper():
    dense, sparse = (Space(LogSize(users, 5000, 10**6), {}) for users in (5000, 500_000))
    assert next(dense.guesses())["model.layers"] < next(sparse.guesses())["model.layers"]
    work = [sparse.work(point) for point in sparse.guesses()]
    assert work == sorted(set(work), reverse=True) and work[0] > 100 * work[-1]


def test_what_fit_refuses(cli, events, run, tmp_path):
    cli("fit", events, "--out", tmp_path / "run", "--minutes", 0, fails="above 0")
    cli("fit", tmp_path / "nothing.csv", "--out", tmp_path / "run", fails="does not exist")
    cli("fit", events, "--out", tmp_path / "run", "--set", "blend.trend=1", fails="need times")
    cli("partition", events, "--parts", 1, "--out", tmp_path / "parts")
    cli("fit", tmp_path / "parts", "--out", tmp_path / "run", fails="original DATA")
    assert not (tmp_path / "run").exists()
    cli("fit", events, "--out", shutil.copytree(run, tmp_path / "run"), "--resume", fails="that `train` began")
