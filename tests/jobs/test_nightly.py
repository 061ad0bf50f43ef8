"""`update` and `forget`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import QUICK, TESTS, execute, stored_rows, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.store.published import FinishedRun

SETTINGS = QUICK | {"train.epochs": 12, "data.split": "time", "data.validation": 0, "blend.repeats": True}
SETTINGS |= {"blend.neighbours": 2, "blend.followers": 0.1, "blend.sequence": 0.1, "blend.sequence_epochs": 1}
SETTINGS |= {"blend.sequence_dim": 8}


@pytest.fixture(scope="module")
def log(shop):
    log = pd.read_csv(shop.log).drop(columns="amount")
    arrivals = pd.DataFrame([("late", "i1", 4500), ("late", "cap", 4999), ("u1", "cap", 4998)], columns=log.columns)
    return pd.concat([log, arrivals], ignore_index=True)


@pytest.fixture(scope="module")
def monday(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("monday")
    dgl_dgcnhn.train(log.query("time < 4000"), out, settings=SETTINGS)
    return out


@pytest.fixture
def live(monday, tmp_path):
    dgl_dgcnhn.publish(monday, tmp_path / "live")
    return tmp_path / "live"


def saved(log, folder):
    log.to_csv(folder / "log.csv", index=False)
    return folder / "log.csv"


def records(live):
    return [json.loads(line) for line in (live / "updates.jsonl").read_text().splitlines()]


def test_an_update_publishes_a_model_of_all_events_under_the_same_settings(cli, live, log, monday, tmp_path):
    before = dgl_dgcnhn.load(live)
    (line,) = cli("update", live, saved(log, tmp_path)).out.splitlines()
    after = dgl_dgcnhn.load(live)
    (record,) = records(live)
    assert line == record["why"] and line.startswith(f"Published model {after.version}: on {record['users']} users")
    assert (record["before"], record["after"]) == (before.version, after.version) and before.version != after.version
    assert FinishedRun(live).summary["interactions"] == len(log) and "cap" in after.items.to_pylist()
    assert after.recommend("late", 1)["source"].to_pylist() == ["model"]
    assert FinishedRun(live).config.settings() == FinishedRun(monday).config.settings() | {
        "data.test": 0,
        "runtime.device": "auto",
    }
    assert not (live / ".update").exists() and dgl_dgcnhn.rollback(live) == before.version

    # The served model's own test split, 400 events, is new to it too. The later half of all new ones judges.
    new = log.query("time >= 3600")
    latest = new[new["time"] >= new["time"].quantile(0.5, "lower")].query("user != 'late'")
    lists = before.recommend(latest["user"].unique()).to_pandas().groupby("user")["item"].agg(set)
    recalls = [len(items & lists[user]) / len(items) for user, items in latest.groupby("user")["item"].agg(set).items()]
    assert record["served"]["recall@20"] == pytest.approx(np.mean(recalls))


def shuffled_since(log, time):
    late = log["time"] >= time
    return log.assign(item=log["item"].mask(late, "i" + (100 + log["time"] % 500).astype(str)))


@pytest.mark.parametrize(
    ("spoil", "settings", "words"),
    [
        (lambda log: log[::2], {}, "of the pairs"),
        (lambda log: log.assign(item=log["item"].str.upper()), {}, "only 0%"),
        (lambda log: pd.concat([log, log]), {}, "times as many events"),
        (lambda log: log[:0], {}, "no events"),
        (lambda log: log.query("time < 3600"), {}, "no event that it has not seen"),
        (lambda log: shuffled_since(log, 3600), {}, "latest events look broken"),
        (lambda log: log, {"blend.own": 0, "blend.popularity": -50}, "worse than the model before"),
        (lambda log: log, {"train.lr": 1e37}, "diverged"),
    ],
)
def test_an_update_keeps_the_served_model(live, log, tmp_path, capsys, spoil, settings, words):
    from dgl_dgcnhn.cli import main

    version = dgl_dgcnhn.load(live).version
    options = [f"--set={key}={value}" for key, value in settings.items()]
    assert main(["update", str(live), str(saved(spoil(log), tmp_path)), *options]) == 3
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Kept model {version}") and words in line
    assert dgl_dgcnhn.load(live).version == version and [each["published"] for each in records(live)] == [False]


def test_force_and_two_ranks(live, log, monday, tmp_path):
    dgl_dgcnhn.publish(monday, tmp_path / "other")
    path = saved(log[::2], tmp_path)
    assert dgl_dgcnhn.update(live, path, force=True)["published"]
    execute(torchrun(2, "-m", "dgl_dgcnhn", "update", tmp_path / "other", path, "--force"))
    ours, theirs = (dgl_dgcnhn.load(x).recommend(["u1", "u2"])["score"].to_numpy() for x in (live, tmp_path / "other"))
    assert ours == pytest.approx(theirs, abs=0.01)
    assert (
        dgl_dgcnhn.load(live).together("i1", 5)["item"] == dgl_dgcnhn.load(tmp_path / "other").together("i1", 5)["item"]
    )


def has_a_trace(folder, user, *vectors):
    """Parquet files are compressed, so their ids are read."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    ids = [one for path in paths if path.name == "user-ids.parquet" for one in pd.read_parquet(path)["id"]]
    traces = [user.encode(), *(vector.tobytes() for vector in vectors)]
    return user in ids or any(trace in path.read_bytes() for path in paths for trace in traces)


def test_a_forgotten_user_is_in_no_file_and_never_comes_back(cli, log, tmp_path):
    log = log.replace({"user": {"u7": "jane@example.org"}})
    run = tmp_path / "run"
    dgl_dgcnhn.train(log.query("time < 4000"), run, settings=SETTINGS)
    shutil.copytree(run, tmp_path / "copy")
    before = dgl_dgcnhn.train(log.query("time < 4000"), run, settings={"train.epochs": 13}, resume=True)
    row = before.users.index("jane@example.org").as_py()
    vectors = [stored_rows(x, field)[0][row] for x in (run, tmp_path / "copy") for field in ("weight", "embedding")]
    others = [user for user in before.users.to_pylist() if "@" not in user]
    expected = before.recommend(others, explain=True)
    assert all(has_a_trace(run, "nobody at all", np.float32(vector)) for vector in vectors)

    version = cli("forget", run, "--user", "jane@example.org").out.strip()
    after = dgl_dgcnhn.load(run, preload=True)
    assert after.version == version != before.version and after.recommend(explain=True) == expected
    for step in (
        lambda: None,
        lambda: dgl_dgcnhn.rollback(run),
        lambda: dgl_dgcnhn.publish(tmp_path / "copy", run),
        lambda: dgl_dgcnhn.update(run, log, force=True),
    ):
        step()
        assert not has_a_trace(run, "jane@example.org", *map(np.float32, vectors))
    assert "late" in dgl_dgcnhn.load(run).users.to_pylist()
    assert dgl_dgcnhn.load(run).with_fresh(log).recommend("jane@example.org", 1)["source"].to_pylist() == ["popular"]
    assert (
        "jane@example.org" not in dgl_dgcnhn.train(log, tmp_path / "anew", config=run / "config.yaml").users.to_pylist()
    )


@pytest.mark.parametrize("source", ["v1", "v2", "v3", "fitted"])
def test_any_stored_run_can_forget(source, fitted, tmp_path):
    shutil.copytree(fitted if source == "fitted" else TESTS / "stored" / source / "run", run := tmp_path / "run")
    first, *others = dgl_dgcnhn.load(run).users.to_pylist()
    expected = dgl_dgcnhn.load(run).recommend(others)
    dgl_dgcnhn.forget(run, [first, "unknown"])
    assert dgl_dgcnhn.load(run, preload=True).recommend() == expected
    assert not list(run.glob("search/*.arrow")) and not (run / "checkpoints").exists()
