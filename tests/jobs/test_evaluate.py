import json

import numpy as np
import pyarrow as pa
import pytest
from support import QUICK, listed_pairs, pairs_of

import dgl_dgcnhn
from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.dataset import read_dataset


def test_recall_is_the_share_of_each_users_items_that_recommend_lists(cli, run, fitted, data, tmp_path):
    seen, rng = min(pairs_of(data, "train")), np.random.default_rng(0)
    later = {(f"u{user}", f"i{item}") for user, item in rng.integers(110, size=(600, 2))}
    later |= {seen, ("u1", "new"), ("stranger", "i3")}
    (tmp_path / "later.csv").write_text("item,user\n" + "".join(f"{item},{user}\n" for user, item in later))
    results = json.loads(cli("evaluate", run, fitted, "--on", tmp_path / "later.csv", "--json").out)
    users = sorted({user for user, _ in later})
    for path, row in zip((run, fitted), results["runs"], strict=True):
        listed = listed_pairs(dgl_dgcnhn.load(path), users)
        recall = np.mean([np.mean([pair in listed for pair in later if pair[0] == user]) for user in users])
        low, high = row["interval"]["recall@20"]
        assert low < row["recall@20"] == pytest.approx(recall) and recall < high
    first, known = results["runs"][0], set(data.ids["user"].to_pylist())
    assert (first["unknown_users"], first["unknown_items"]) == (len(set(users) - known), 1)
    assert first["seen_pairs"] == len(later & pairs_of(data, "train", "valid")) > 0
    assert first["gain_over_first"]["recall@20"] == [0, 0]
    text = cli("evaluate", run, fitted, "--on", tmp_path / "later.csv").out
    assert f"{first['recall@20']:.4f} [" in text and "EASE" in text and f"Against {run}" in text


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_written_split_reads_back_and_gives_the_runs_own_test_figures(cli, events, run, data, tmp_path, form):
    cli("split", events, "--out", tmp_path, "--format", form)
    assert read_dataset(tmp_path, DataConfig()).fingerprint() == data.fingerprint()
    results, test = dgl_dgcnhn.evaluate(run, tmp_path / f"test.{form}"), dgl_dgcnhn.load(run).metrics["test"]
    assert {name: results["runs"][0][name] for name in test} == pytest.approx(test)
    assert [row["name"] for row in results["baselines"]] == ["most popular", "item kNN", "EASE"]
    cli("split", events, "--out", tmp_path, fails="not an empty folder")


def test_a_split_by_time_keeps_its_times(cli, timed_events, tmp_path):
    cli("split", timed_events, "--out", tmp_path, "--set", "data.split=time")
    written, original = (read_dataset(path, DataConfig(split="time")) for path in (tmp_path, timed_events))
    assert written.fingerprint() == original.fingerprint() and np.array_equal(
        written.aged().marks["ages"], original.aged().marks["ages"]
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
