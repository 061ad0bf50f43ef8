import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import reference
from support import QUICK, listed_pairs, pairs_of

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.search.presets import baselines


def test_recall_is_the_share_of_each_users_items_that_recommend_lists(cli, run, fitted, data, timed_events, tmp_path):
    seen, rng = min(pairs_of(data, "train")), np.random.default_rng(0)
    later = {(f"u{user}", f"i{item}") for user, item in rng.integers(110, size=(600, 2))}
    later |= {seen, ("u1", "new"), ("stranger", "i3")}
    (tmp_path / "later.csv").write_text("item,user\n" + "".join(f"{item},{user}\n" for user, item in later))
    results = json.loads(cli("evaluate", run, fitted, "--on", tmp_path / "later.csv", "--json").out)
    seen_pairs = later & pairs_of(data)
    unseen = later - seen_pairs - pairs_of(read_dataset(timed_events, DataConfig()))
    assert (results["seen_events"], results["pairs"]) == (len(later - unseen), len(unseen))
    later, users = unseen, sorted({user for user, _ in unseen})
    for path, row in zip((run, fitted), results["runs"], strict=True):
        listed = listed_pairs(dgl_dgcnhn.load(path), users)
        recall = np.mean([np.mean([pair in listed for pair in later if pair[0] == user]) for user in users])
        low, high = row["interval"]["recall@20"]
        assert low < row["recall@20"] == pytest.approx(recall) and recall < high
    first, known = results["runs"][0], set(data.ids["user"].to_pylist())
    assert (first["unknown_users"], first["unknown_items"]) == (len(set(users) - known), 1)
    assert first["seen_pairs"] == len(seen_pairs) > 0
    assert first["gain_over_first"]["recall@20"] == [0, 0]
    text = cli("evaluate", run, fitted, "--on", tmp_path / "later.csv").out
    assert f"{first['recall@20']:.4f} [" in text and "EASE" in text and f"Against {run}" in text


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_written_split_reads_back_and_gives_the_runs_own_test_figures(cli, events, run, data, tmp_path, form):
    cli("split", events, "--out", tmp_path, "--format", form)
    assert read_dataset(tmp_path, DataConfig()).fingerprint == data.fingerprint
    results, test = dgl_dgcnhn.evaluate(run, tmp_path / f"test.{form}"), dgl_dgcnhn.load(run).metrics["test"]
    assert {name: results["runs"][0][name] for name in test} == pytest.approx(test)
    assert [row["name"] for row in results["baselines"]] == ["most popular", "item kNN", "EASE"]
    cli("split", events, "--out", tmp_path, fails="not an empty folder")


def test_a_split_by_time_keeps_its_times(cli, timed_events, tmp_path):
    cli("split", timed_events, "--out", tmp_path, "--set", "data.split=time")
    written, original = (read_dataset(path, DataConfig(split="time")) for path in (tmp_path, timed_events))
    assert written.fingerprint == original.fingerprint and np.array_equal(
        written.aged().edge_data["ages"], original.aged().edge_data["ages"]
    )


def test_integer_ids_match_their_text(tmp_path):
    log = pa.table({"user": [1, 1, 2, 2, 3], "item": [7, 8, 8, 9, 7]})
    dgl_dgcnhn.train(log, tmp_path, settings=QUICK | {"data.test": 0, "data.validation": 0})
    assert dgl_dgcnhn.evaluate([tmp_path], pa.table({"user": ["1"], "item": ["9"]}))["runs"][0]["recall@20"] == 1


def test_logs_that_cant_be_scored(cli, run, tmp_path):
    log = tmp_path / "log.csv"
    cli("evaluate", run, "--on", log, fails="does not exist")
    log.write_bytes(bytes(range(256)))
    cli("evaluate", run, "--on", log, fails="log.csv")
    log.write_text("user,item\n17,i1\n")
    cli("evaluate", run, "--on", log, fails=["shares no user", "'17'", "'u0'"])
    cli("evaluate", tmp_path, "--on", log, fails="holds no run")


def test_a_later_log_may_have_another_layout_but_never_loses_a_setting(cli, shop_run, tmp_path):
    (log := tmp_path / "log.csv").write_text("who;item;stars\na;x;5\nb;x;5\nb;y;5\nb;z;5\n")
    settings = {"data.user_column": "who", "data.delimiter": ";", "data.min_rating": 4, "data.test": 0}
    dgl_dgcnhn.train(log, run := tmp_path / "run", settings=QUICK | settings | {"data.validation": 0})
    log.write_text("user,item,stars\na,y,5\na,z,1\n")
    assert dgl_dgcnhn.evaluate(run, log)["pairs"] == 1
    assert dgl_dgcnhn.load(run).recommend("a", fresh=log)["item"].to_pylist() == []
    log.write_text("user,item,stars\na,y,5\n")
    assert dgl_dgcnhn.load(run).recommend("a", fresh=log)["item"].to_pylist() == ["z"]
    for path, text, words in (
        (run, "who;item;stars\na;y;great\na;z;1\n", "great"),
        (run, "user,item,stars\na,y,great\na,z,1\n", "great"),
        (run, "who;item\na;z\n", "data.min_rating"),
        (shop_run, "user,item\nu1,i1\n", "'amount'"),
    ):
        log.write_text(text)
        cli("evaluate", path, "--on", log, fails=words)
        cli("recommend", path, "--user", "a", "--fresh", log, fails=words)


def test_a_log_of_nothing_but_seen_events_is_refused(cli, run, fitted, events, timed_events):
    cli("evaluate", fitted, "--on", timed_events, fails="only events that")
    found = dgl_dgcnhn.evaluate(run, events)["runs"][0]  # what is left of it is the test split
    assert found["recall@20"] == pytest.approx(dgl_dgcnhn.load(run).metrics["test"]["recall@20"])


@pytest.mark.parametrize("form", ["seconds", "dates", "no times"])
def test_with_repeats_only_the_events_after_a_runs_own_count(shop, form, tmp_path):
    log = pd.read_csv(shop.log)[["user", "item", "time"]]
    is_later, is_recent = log["time"] >= 4900, log["time"] >= 4000
    # A minute apart, from 3 January into the 6th: as month and day, which alone could be day and month.
    dates = pd.Timestamp("2024-01-03") + pd.to_timedelta(log["time"], "min")
    own = later = log.drop(columns="time")
    if form == "seconds":
        own, later = log.assign(time=dates), log.assign(time=(dates - pd.Timestamp(0)) // pd.Timedelta("1ms"))
    elif form == "dates":
        own = later = log.assign(time=dates.mask(log["time"] == 0, "2023-12-31").dt.strftime("%m/%d/%Y %H:%M"))
    settings = QUICK | {"blend.repeats": True, "data.test": 0, "data.validation": 0, "train.epochs": 1}
    recommender = dgl_dgcnhn.train(own[~is_later], tmp_path, settings=settings)
    pairs = log[is_later].drop_duplicates(["user", "item"])
    listed = listed_pairs(recommender)
    hits = pd.Series([pair in listed for pair in zip(pairs["user"], pairs["item"], strict=True)], pairs.index)
    for given in (later[is_later], later, *[later[is_recent]] * (form != "no times")):
        results = dgl_dgcnhn.evaluate(tmp_path, given, minutes=1e-9)
        assert results["seen_events"] == len(given) - is_later.sum()
        assert results["runs"][0]["recall@20"] == pytest.approx(hits.groupby(pairs["user"]).mean().mean())
    with pytest.raises(dgl_dgcnhn.UserError, match="only events that"):
        dgl_dgcnhn.evaluate(tmp_path, later[is_recent & ~is_later])


@pytest.mark.parametrize("half_life", [0.0025, 0.64])
def test_the_recent_baseline_has_its_tuned_half_life(timed_events, fitted, tmp_path, half_life):
    run = shutil.copytree(fitted, tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    metrics["comparison"]["baselines"]["recently popular"]["settings"]["half_life"] = half_life
    (run / "metrics.json").write_text(json.dumps(metrics))
    data = read_dataset(timed_events, DataConfig(split="time", test=0, validation=0))
    times, seen = data.events["train"].edge_data["times"], data.train.toarray()
    recent = np.bincount(data.train.indices, 0.5 ** ((times[:, None] < times).mean(1) / half_life))
    truth = (np.random.default_rng(0).random(seen.shape) < 0.02) & ~seen
    later = pa.table({t: data.ids[t].take(x) for t, x in zip(("user", "item"), truth.nonzero(), strict=True)})
    found = next(row for row in dgl_dgcnhn.evaluate(run, later)["baselines"] if row["name"] == "recently popular")
    expected = reference.metrics(reference.top_k(np.tile(recent.round(5), (len(seen), 1)), seen, 10), truth, 10)
    assert found["ndcg@10"] == pytest.approx(expected["ndcg@10"], abs=1e-4)


def test_the_baselines_keep_to_their_time_and_say_what_they_do(cli, run, tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text("user,item\nu1,new\nu1,i7\n")
    assert "Tuning EASE for up to 20 s" in cli("evaluate", run, "--on", tmp_path / "log.csv").err
    monkeypatch.setattr(baselines, "solving_seconds", lambda _: 11)
    result = cli("evaluate", run, "--on", tmp_path / "log.csv")
    assert "EASE is left out" in result.err and "EASE" not in result.out
    assert "EASE" in cli("evaluate", run, "--on", tmp_path / "log.csv", "--minutes", 1).out
    cli("evaluate", run, "--on", tmp_path / "log.csv", "--minutes", 0, fails="above 0")
