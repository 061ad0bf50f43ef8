"""The parts of the benchmarks whose results are not times."""

import sys

import numpy as np
import pandas as pd
import pytest
from support import QUICK, ROOT, execute, flags

from benchmarks import own_logs, paper, signals
from dgl_dgcnhn.config import make_config
from dgl_dgcnhn.jobs.settings import gather_settings
from dgl_dgcnhn.store.published import FinishedRun


def test_every_experiment_has_valid_settings_and_its_own_folder():
    experiments = list(paper.experiments())
    configs = [make_config(gather_settings(e.config, e.settings)) for e in experiments]
    assert len({e.key for e in experiments}) == len(experiments) and {c.data.validation for c in configs} == {0}


def test_the_bootstrap_agrees_with_the_standard_error():
    rng = np.random.default_rng(0)
    theirs = rng.random(4000)
    gain = rng.normal(0.02, 0.1, 4000)
    absolute, relative = paper.gain_intervals(theirs + gain, theirs).T
    assert absolute.std() == pytest.approx(gain.std() / 4000**0.5, rel=0.1)
    assert relative.mean() == pytest.approx(gain.mean() / theirs.mean(), rel=0.02)


def test_the_experiments_continue_and_mark_what_is_not_run(events, tmp_path):
    (tmp_path / "gowalla").mkdir()
    (tmp_path / "gowalla/train.csv").write_text(events.read_text())
    command = [sys.executable, "-m", "benchmarks.paper", tmp_path, "--out", tmp_path / "out", *flags(QUICK), "--only"]
    execute([*command, "*/dgcn-hn"], cwd=ROOT)
    result = execute([*command, "*/dgcn-hn", "*/lightgcn"], cwd=ROOT)
    assert "== gowalla/lightgcn" in result.stderr and "== gowalla/dgcn-hn" not in result.stderr
    recall = FinishedRun(tmp_path / "out/gowalla/dgcn-hn/seed-0").metrics()["test"]["recall@20"]
    assert f"| gowalla/dgcn-hn | {recall:.4f}".replace("| 0.", "| .") in result.stdout
    assert "Not run: gowalla/10-layers" in result.stdout and "first less last" in result.stdout
    unblended = FinishedRun(tmp_path / "out/gowalla/dgcn-hn/seed-0")
    assert paper.embeddings_recall(tmp_path / "gowalla", unblended) == pytest.approx(recall)


def test_the_peers_are_tuned_and_the_table_sets_fit_against_the_best_of_each_metric(events):
    pytest.importorskip("implicit")
    peers = own_logs.tuned_peers(events, {}, 3)
    assert all(
        peers[name]["recall@20"] > 1.3 * peers["most popular"]["recall@20"] for name in ("ALS", "EASE", "item kNN")
    )
    ours = {"test": {"recall@20": 0.33, "ndcg@20": 0.19}, "minutes": 1, "budget": 1, "trials": 1}
    theirs = {"ALS": {"recall@20": 0.3, "ndcg@20": 0.1}, "EASE": {"recall@20": 0.1, "ndcg@20": 0.2}}
    assert "Mean gain: +10.0% / -5.0%" in own_logs.accuracy_table({"a log": (ours, theirs)})


def test_a_customers_own_purchases_are_scored_as_worked_by_hand(monkeypatch):
    monkeypatch.setattr(signals, "_K", 1)
    rows = [
        (1, "old", -90),
        (1, "old", -91),
        (1, "late", -1),
        (1, "late", 2),
        (1, "new", 3),
        (2, "old", 2),
        (1, "old", 99),
    ]
    log, date = pd.DataFrame(rows, columns=["user", "item", "time"]), pd.Timestamp("2011-06-01")
    log["time"] = date + pd.to_timedelta(log["time"], "D")
    assert [signals.own_purchases(log, date, days) for days in (30, 480)] == [0.5, 0]
