"""`fit` on a log that counts as large: its sample, its one training, its clock and its memory."""

import re
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support import QUICK_FIT, assert_same_run, flags, pairs_of, sequences

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.sample import sample_of_users
from dgl_dgcnhn.recommender.jobs import fit as job
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder
from dgl_dgcnhn.recommender.search import memory, sizing
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.neighbour_weights import Solver
from dgl_dgcnhn.trainer.training.trainer import Trainer

SETTINGS = {"model.dim": 16, "runtime.device": "cpu", "data.split": "random", "blend.neighbours": 5}


@pytest.fixture(autouse=True)
def _large_from_a_thousand_pairs(monkeypatch):
    monkeypatch.setattr(sizing, "LARGEST_WHOLE_LOG", 1000)
    monkeypatch.setattr(sizing, "SAMPLE_PAIRS", (500, 1200))
    monkeypatch.setattr(sizing, "_PROBE_PAIRS", (900, 900))
    monkeypatch.setattr(sizing, "_FEWEST_SAMPLED_USERS", 50)


@pytest.fixture
def work(monkeypatch):
    """Notes the users of each training's first step and of each solve. Only steps and solves move its clock."""
    done = SimpleNamespace(now=0.0, trainings=[], solves=[])
    step, start, toward = Trainer.step, Solver.__init__, Solver.toward

    def timed_step(trainer, number):
        users = trainer.model.part.shape[0]
        done.trainings += [(users, trainer.total_steps)] * (number == 1)
        done.now += users / 3000 * (1 + trainer.model.config.model.layers)
        step(trainer, number)

    def noting_start(solver, train, method, *options):
        solver.noted = train.shape[0], method
        start(solver, train, method, *options)

    def timed_solve(solver, targets):
        done.solves.append((*solver.noted, len(targets)))
        done.now += solver.noted[0] * len(targets) / 30_000
        return toward(solver, targets)

    monkeypatch.setattr(Trainer, "step", timed_step)
    monkeypatch.setattr(Solver, "__init__", noting_start)
    monkeypatch.setattr(Solver, "toward", timed_solve)
    monkeypatch.setattr(time, "perf_counter", lambda: done.now)
    monkeypatch.setattr("dgl_dgcnhn.recommender.search.forecast._RERANKING_A_USER", 0)
    monkeypatch.setattr("dgl_dgcnhn.recommender.search.forecast.RANKER_SHARE", 0)
    return done


def test_a_sample_has_whole_users_in_their_order_and_no_test_pairs(timed_events):
    data = read_dataset(timed_events, make_config({"data.split": "time", "blend.followers": 1}).data)
    small, large = (sample_of_users(data, pairs) for pairs in (300, 1200))
    users = large.ids["user"].to_pylist()
    assert set(small.ids["user"].to_pylist()) < set(users) and 1000 < large.train.nnz < 1400 and not large.test.nnz
    for split in ("train", "valid"):
        assert pairs_of(large, split) == {pair for pair in pairs_of(data, split) if pair[0] in users}

    def in_turn(dataset):
        items = [dataset.ids["item"].take(np.array(x, int)).to_pylist() for x in sequences(dataset.events["train"])]
        return dict(zip(dataset.ids["user"].to_pylist(), items, strict=True))

    assert in_turn(large).items() <= in_turn(data).items()
    wanted = sample_of_users(data, 1200, np.arange(40))
    assert wanted.ids["user"][:40] == data.ids["user"][:40] and 1000 < wanted.train.nnz < 1400


def test_it_searches_on_a_sample_trains_once_on_everything_and_resumes(cli, timed_events, work, tmp_path, monkeypatch):
    fit = "fit", timed_events, "--trials", 3, *flags(SETTINGS | {"blend.method": "regression"}), "--out"
    assert "Searching on a sample of" in cli(*fit, tmp_path / "run").err
    folder = FitFolder(RunFolder(tmp_path / "run"))
    plan, sample = folder.plan(), folder.of_the_sample.plan()
    assert (len(sample.trials), len(plan.trials)) == (3, 1)
    assert all(plan.winner.point[key] == sample.winner.point[key] for key in ("train.l2", "train.user_power"))
    assert plan.winner.point["train.epochs"] > sample.winner.point["train.epochs"]
    first, *refits = [steps for users, steps in work.trainings if users == 300]
    assert len(refits) == 2 and sum(refits) < first / 2
    everything, *changed = [count for *which, count in work.solves if which == [300, "regression"]]
    assert everything == 200 and sum(changed) < 100
    metrics = FinishedRun(tmp_path / "run").metrics()
    assert metrics["test"]["recall@20"] > 1.5 * metrics["popular"]["recall@20"]
    cli("report", tmp_path / "run", "--out", tmp_path / "page.html")
    assert "3 trials on a sample of users" in (tmp_path / "page.html").read_text()

    step = Trainer.step
    for last in (2, len(work.trainings) - 2):  # in the sample's second trial, and after the one on everything

        def interrupted(trainer, number, last=last):
            step(trainer, number)
            if len(work.trainings) >= last:
                raise OSError("unplugged")

        work.trainings.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", interrupted)
            cli(*fit, tmp_path / "broken", "--resume", fails="unplugged")
    cli(*fit, tmp_path / "broken", "--resume")
    assert_same_run(tmp_path / "broken", tmp_path / "run", 0)
    assert dgl_dgcnhn.load(tmp_path / "broken").recommend() == dgl_dgcnhn.load(tmp_path / "run").recommend()


def test_too_few_minutes_are_refused_at_once_with_as_many_as_it_then_keeps(timed_events, work, tmp_path):
    with pytest.raises(dgl_dgcnhn.UserError, match=r"Use --minutes [\d.]+ or more") as refusal:
        job.fit(timed_events, tmp_path / "run", SETTINGS, 0.1, None, False, 0.0)
    assert not (tmp_path / "run").exists() and max(users for users, *_ in work.solves) < 100
    least = float(re.search(r"--minutes ([\d.]+)", str(refusal.value))[1])
    for minutes, used in ((least, 0.5), (3 * least, 0.75)):
        work.now = 0.0
        job.fit(timed_events, tmp_path / str(minutes), SETTINGS, minutes, None, False, 0.0)
        assert used * minutes < work.now / 60 <= 1.05 * minutes


def test_a_machine_that_slows_down_gets_shorter_refits(timed_events, work, tmp_path, monkeypatch):
    def delayed(search, config, embeddings, scored=job.FitSearch.scored):
        work.now = 110.0 if search.plan.sample_pairs and search.plan.minutes else work.now
        return scored(search, config, embeddings)

    monkeypatch.setattr(job.FitSearch, "scored", delayed)
    job.fit(timed_events, tmp_path, SETTINGS, 2, None, False, 0.0)
    plan = FitFolder(RunFolder(tmp_path)).plan()
    assert plan.results["last_refit"] < 0.2 and work.now < 1.05 * 120


def test_a_fit_that_cannot_keep_its_time_says_so(timed_events, work, tmp_path, monkeypatch):
    def delayed(search, config, fit_terms=job.FitSearch.fit_terms):
        work.now = 120.0 if search.plan.sample_pairs and search.plan.minutes else work.now
        fit_terms(search, config)

    monkeypatch.setattr(job.FitSearch, "fit_terms", delayed)
    job.fit(timed_events, tmp_path, SETTINGS, 2, None, False, 0.0)
    assert any("may not be ready in time" in note for note in FitFolder(RunFolder(tmp_path)).plan().notes)


def test_the_memory_is_checked_before_any_work_and_announced_once(cli, timed_events, work, tmp_path, monkeypatch):
    fit = "fit", timed_events, "--trials", 1, *flags(QUICK_FIT), "--out", tmp_path
    cli(*fit, "--set", "runtime.memory_limit_gib=1e-4", fails="This job needs about")
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_free", lambda: 10**5)
        cli(*fit, fails="Tuning the neighbours and the baselines needs")
    assert not work.solves and not work.trainings
    monkeypatch.setattr("dgl_dgcnhn.recommender.search.presets.term_settings.ease_bytes", lambda shape: 2**60)
    said = cli(*fit).err
    assert "EASE is left out: it would take too much memory" in said and said.count("Estimated peak memory") == 1
