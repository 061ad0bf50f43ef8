"""The parts of the benchmarks whose results are not times."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from support import QUICK, awkward_matrix, flags, trainer_of

import dgl_dgcnhn
from benchmarks import own_logs, signals
from benchmarks.measure import figure
from benchmarks.paper import validation
from benchmarks.paper.__main__ import main
from benchmarks.paper.experiments import experiments
from benchmarks.paper.tables import embeddings_recall, gain_intervals
from dgl_dgcnhn.recommender.jobs.stated import gather_settings
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.settings import make_config


def test_experiments_share_a_folder_only_if_they_are_the_same_model():
    models = {}
    for each in experiments():
        config = make_config(gather_settings(each.config, each.settings))
        assert models.setdefault(each.key, config) == config and config.data.validation == 0
        if each.curve:
            assert (each.curve[0] == "dgcn-hn", each.curve[1]) == (config.model.residual, config.model.layers)


def test_the_bootstrap_agrees_with_the_standard_error():
    rng = np.random.default_rng(0)
    theirs = rng.random(4000)
    gain = rng.normal(0.02, 0.1, 4000)
    absolute, relative = gain_intervals(theirs + gain, theirs).T
    assert absolute.std() == pytest.approx(gain.std() / 4000**0.5, rel=0.1)
    assert relative.mean() == pytest.approx(gain.mean() / theirs.mean(), rel=0.02)


@pytest.fixture
def paper(events, tmp_path, capsys):
    (tmp_path / "gowalla").mkdir()
    (tmp_path / "gowalla/train.csv").write_text(events.read_text())

    def command(*arguments):
        main(list(map(str, [tmp_path, "--out", tmp_path / "out", *flags(QUICK), "--only", *arguments])))
        return capsys.readouterr()

    return command


def recall_of(run):
    return FinishedRun(run).metrics()["test"]["recall@20"]


def test_the_experiments_continue_and_mark_what_is_not_run(paper, tmp_path):
    paper("*/dgcn-hn")
    out, err = paper("*/dgcn-hn", "*/lightgcn")
    assert err.count("== gowalla/lightgcn") == 1 and "== gowalla/dgcn-hn" not in err
    assert f"| gowalla/dgcn-hn | {figure(recall_of(tmp_path / 'out/gowalla/dgcn-hn/seed-0'))}" in out
    assert "gowalla/best-64, gowalla/10-layers" in out.partition("Not run: ")[2] and "first less last" in out
    unblended = tmp_path / "out/gowalla/dgcn-hn/seed-0"
    assert embeddings_recall(tmp_path / "gowalla", [FinishedRun(unblended)]) == pytest.approx(recall_of(unblended))


def test_a_blend_stands_with_its_seeds_range_and_what_its_embeddings_reach_alone(paper, tmp_path):
    row = next(line for line in paper("*/best", "--seeds", 0, 1).out.splitlines() if line.startswith("| gowalla/best"))
    blended = [recall_of(tmp_path / f"out/gowalla/best/seed-{seed}") for seed in (0, 1)]
    for seed in (0, 1):
        settings = QUICK | {"blend.neighbours": 0, "blend.popularity": 0, "train.seed": seed}
        dgl_dgcnhn.train(tmp_path / "gowalla", tmp_path / str(seed), config="gowalla-best", settings=settings)
    alone = np.mean([recall_of(tmp_path / seed) for seed in "01"])
    assert figure(alone) != figure(np.mean(blended)) == row.split()[3]
    assert f"| {figure(min(blended))} to {figure(max(blended))} | {figure(alone)} |" in row


def test_the_pictures_place_each_run_by_its_figures_and_only_those_that_ran(paper, tmp_path):
    def markers(picture, name):
        group = ElementTree.parse(tmp_path / "out" / picture).find(f".//*[@id='{name}']")
        return [] if group is None else [(float(x.get("x")), -float(x.get("y"))) for x in group.findall(".//{*}use")]

    names = "dgcn-hn", "lightgcn", "bpr-mf"
    paper(*(f"*/{name}" for name in names))
    tests = [FinishedRun(tmp_path / f"out/gowalla/{name}/seed-0").metrics()["test"] for name in names]
    drawn = np.concatenate([markers("recall-coverage.svg", f"gowalla/{name}") for name in names])
    for axis, metric in enumerate(("coverage@20", "recall@20")):
        assert np.corrcoef(drawn[:, axis], [test[metric] for test in tests])[0, 1] == pytest.approx(1)
    assert not markers("recall-coverage.svg", "gowalla/left")
    (ours,), (theirs,) = (markers("recall-depth.svg", name) for name in names[:2])
    assert ours[0] > theirs[0] and np.sign(ours[1] - theirs[1]) == np.sign(
        tests[0]["recall@20"] - tests[1]["recall@20"]
    )


def test_validation_by_runs_holds_out_neighbouring_ids_evenly_and_nothing_of_test(tmp_path):
    items = [1, 5, 9, 10, 20, 31, 99, 100, 101, 250]
    (tmp_path / "train.txt").write_text("".join(f"{u} {' '.join(map(str, items))}\n" for u in range(1000)) + "1000 5\n")
    (tmp_path / "test.txt").write_text("0 7 8 11\n1 7\n")
    validation.write(tmp_path, tmp_path / "out")
    train, valid = (pd.read_parquet(tmp_path / f"out/{name}.parquet").astype(int) for name in ("train", "valid"))
    assert len(train) == 8001 and len(pd.concat([train, valid]).drop_duplicates()) == 10_001
    runs = valid.groupby("user")["item"].agg(frozenset).value_counts()
    assert set(runs.index) == {frozenset((items[at - 1], items[at])) for at in range(10)} and runs.min() > 70


def test_the_peers_are_tuned_and_the_table_sets_fit_against_the_best_of_each_metric(events):
    pytest.importorskip("implicit")
    peers = own_logs.tuned_peers(events, {}, 3)
    assert all(
        peers[name]["recall@20"] > 1.3 * peers["most popular"]["recall@20"] for name in ("ALS", "EASE", "item kNN")
    )
    ours = {"test": {"recall@20": 0.33, "ndcg@20": 0.19}, "minutes": 1, "budget": 1, "trials": 1}
    theirs = {"ALS": {"recall@20": 0.3, "ndcg@20": 0.1}, "EASE": {"recall@20": 0.1, "ndcg@20": 0.2}}
    assert "Mean gain: +10.0% / -5.0%" in own_logs.accuracy_table({"a log": (ours, theirs)})


def test_the_peer_takes_the_steps_of_our_own_lightgcn():
    pytest.importorskip("torch_geometric")
    from benchmarks.time_to_recall import TUNED_PEER, Peer

    ours = trainer_of(awkward_matrix()[:-1, :-1], TUNED_PEER | {"train.epochs": 3})
    peer = Peer(ours, torch.int32)
    for step in range(ours.total_steps):
        peer.step(step)
        ours.step(step)
    weights = torch.cat([ours.model.layer_zero()[ntype] for ntype in ("user", "item")])
    assert reference.relative_error(peer.model.embedding.weight, weights) < 1e-3


def test_the_time_to_a_recall_is_as_worked_out_by_hand():
    pytest.importorskip("torch_geometric")
    from benchmarks.time_to_recall import report

    curves = {"ours": [(10, 0.1), (20, 0.3)], "slow": [(50, 0.2), (200, 0.5)], "weak": [(10, 0.15)]}
    rows = report(curves, {"ours": 1, "slow": 0.5, "weak": 2}, [0.1, 0.3]).splitlines()
    assert rows[3] == "| slow | 500 | 50 steps, 25 s (2.5x) | 100 steps, 50 s (2.5x) | .5000: 200 steps, 100 s (5.0x) |"
    assert "| 10 steps, 20 s (2.0x) | not reached |" in rows[4]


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
