import json

import numpy as np
import pytest
from support import QUICK, flags, listed_pairs, pairs_of, stored_rows

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.records.published import FinishedRun


def test_a_warm_start_matches_rows_by_raw_id(cli, events, run, data, tmp_path):
    (tmp_path / "newer.csv").write_text(events.read_text().replace("\nu0,", "\na,") + "u1,b\n")
    train = "train", tmp_path / "newer.csv", *flags(QUICK | {"train.lr": 0})
    assert "99 of 100 users" in cli(*train, "--out", tmp_path / "warm", "--init-from", run).err
    cli(*train, "--out", tmp_path / "cold")
    cli(*train, "--out", tmp_path / "warm", "--resume")
    origin = {"path": str(run), "fingerprint": data.fingerprint}
    assert [json.loads((tmp_path / n / "run.json").read_text())["init_from"] for n in ("warm", "cold")] == [
        origin,
        None,
    ]
    for side, ntype in enumerate(("user", "item")):
        old, cold, warm = (
            dict(zip(FinishedRun(path).ids(ntype).to_pylist(), stored_rows(path, "weight")[side].tolist(), strict=True))
            for path in (run, tmp_path / "cold", tmp_path / "warm")
        )
        assert warm == {name: old.get(name, row) for name, row in cold.items()} and set(warm) - set(old)
    cli(*train, "--out", tmp_path / "wide", "--init-from", run, "--set", "model.dim=8", fails="model.dim=16")


def test_pairs_that_the_earlier_run_learned_leave_the_metrics(cli, events, run, data, tmp_path):
    resplit = read_dataset(events, DataConfig(seed=1))
    cli("split", events, "--out", tmp_path / "split", "--set", "data.seed=1")  # so that test items can be listed
    train = "train", tmp_path / "split", "--out", tmp_path, *flags(QUICK)
    leaked = pairs_of(resplit, "test") & pairs_of(data, "train")
    assert f"trained on {len(leaked)} of the {resplit.test.nnz} test pairs" in cli(*train, "--init-from", run).err
    recommender, honest = dgl_dgcnhn.load(tmp_path), pairs_of(resplit, "test") - leaked
    listed, users = listed_pairs(recommender), {user for user, _ in honest}
    recall = np.mean([np.mean([pair in listed for pair in honest if pair[0] == user]) for user in users])
    assert recommender.metrics["test"]["recall@20"] == pytest.approx(recall) and not listed & leaked
    cli(*train, "--resume")
    assert dgl_dgcnhn.load(tmp_path).metrics["test"] == recommender.metrics["test"]


def test_a_leak_passes_through_a_run_in_between(cli, events, tmp_path):
    cli("train", events, "--out", tmp_path / "0", *flags(QUICK | {"data.test": 0, "data.validation": 0}))
    for number in (1, 2):
        result = cli(
            "train", events, "--out", tmp_path / str(number), *flags(QUICK), "--init-from", tmp_path / str(number - 1)
        )
        assert "None is left, so there are no test metrics" in result.err
        assert FinishedRun(tmp_path / str(number)).metrics()["test"] == {}


def test_ids_of_another_form_get_a_warning_that_shows_both(cli, events, run, tmp_path):
    (tmp_path / "other.csv").write_text(events.read_text().replace("\nu", "\nU"))
    result = cli("train", tmp_path / "other.csv", "--out", tmp_path / "run", *flags(QUICK), "--init-from", run)
    assert "few user ids match. They look like 'U0' here, and 'u0' in that run" in result.err
    assert "few item ids" not in result.err
