"""`update` and `forget`."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from support import QUICK, TESTS, execute, stored_rows, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records import published
from dgl_dgcnhn.recommender.records.published import FinishedRun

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


def with_a_bot(log):
    return pd.concat([log, pd.DataFrame({"user": "u3", "item": [f"i{n % 100}" for n in range(900)], "time": 4999})])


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
        (lambda log: shuffled_since(log, 3600), {}, "pass --skip known-items"),
        (lambda log: log.assign(user=log["user"].mask(log["time"] >= 3600, "C-" + log["user"])), {}, "known form"),
        (lambda log: log.assign(item=log["item"].mask(log["time"] >= 3600, "i1")), {}, "check largest-item"),
        (lambda log: with_a_bot(log), {}, "check largest-user: the user 'u3'"),
        (lambda log: log.sort_values("user")[: len(log) * 5 // 6], {}, "served users are gone"),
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


def test_a_check_is_skipped_by_itself(cli, live, log):
    cli("update", live, "demo", "--skip", "everything", fails=["no check 'everything'", "known-users"])
    log = with_a_bot(log).sort_values("user")[500:]
    assert dgl_dgcnhn.update(live, log, skip="vanished")["why"].endswith("pass --skip largest-user")
    record = dgl_dgcnhn.update(live, log, skip=["vanished", "largest-user"])
    assert record["published"] and record["failed"] == ["vanished", "largest-user"]
    assert "'u3'" in records(live)[0]["why"]
    dgl_dgcnhn.forget(live, "u3")
    assert "a forgotten user has" in records(live)[0]["why"] and "u3" not in records(live)[0]["why"]


def test_a_binge_stops_only_one_update_but_a_broken_day_every_later_one(live, log):
    later = log.query("time >= 4500").assign(time=lambda rows: rows["time"] + 500)
    broken = log.assign(item=log["item"].mask(log["time"] >= 3600, "i1"))
    logs = broken, pd.concat([broken, later]), with_a_bot(log), with_a_bot(log), pd.concat([with_a_bot(log), later])
    assert [dgl_dgcnhn.update(live, each)["published"] for each in logs] == [False, False, False, False, True]


def test_news_is_published_night_after_night_though_yesterdays_model_knows_none_of_it(tmp_path):
    rng = np.random.default_rng(0)
    days = np.arange(24).repeat(200)
    log = pd.DataFrame(
        {"user": rng.integers(300, size=len(days)), "item": 10 * days + rng.integers(10, size=len(days))}
    )
    log["time"] = 1_700_000_000 + 432 * np.arange(len(days))
    settings = QUICK | {"data.split": "time", "data.test": 0, "data.validation": 0, "blend.trend": 5}
    dgl_dgcnhn.train(log[days < 20], tmp_path, settings=settings | {"train.epochs": 1})
    assert all(dgl_dgcnhn.update(tmp_path, log[days <= day])["published"] for day in range(20, 24))


@pytest.mark.parametrize(("sessions", "words"), [(200, "new sessions' next items"), (3, "users' earlier items")])
def test_without_returning_users_a_bad_candidate_is_still_found_out(tmp_path, sessions, words):
    visit, step = np.divmod(np.arange(3 * (800 + sessions)), 3)
    log = pd.DataFrame({"user": visit, "item": (7 * visit + step) % 200, "time": np.arange(len(visit))})
    settings = QUICK | {"data.split": "time", "data.test": 0, "data.validation": 0, "blend.neighbours": 9}
    dgl_dgcnhn.train(log[visit < 800], tmp_path, settings=settings | {"train.epochs": 1, "blend.embeddings": 0})
    bad = dgl_dgcnhn.update(tmp_path, log, settings={"blend.neighbours": 0, "blend.popularity": 1})
    good = dgl_dgcnhn.update(tmp_path, log)
    assert bad["failed"] == ["model"] and good["published"] and words in bad["why"] and words in good["why"]


def test_models_that_cannot_be_compared_are_no_pass(tmp_path):
    log = pd.DataFrame({"user": [0, *range(59)], "item": np.arange(60) % 7})
    dgl_dgcnhn.train(log[:50], tmp_path, settings=QUICK | {"data.test": 0, "data.validation": 0})
    record = dgl_dgcnhn.update(tmp_path, log)
    assert not record["published"] and "check model: the models can't be compared" in record["why"]


def test_a_time_in_the_future_hides_no_later_repeat(log, tmp_path):
    old = log.query("time < 4000").copy()
    old.loc[old.index[0], "time"] = 10**7
    again = old[1:400].assign(time=range(4000, 4399))
    model = dgl_dgcnhn.train(old, tmp_path, settings=SETTINGS | {"data.test": 0, "train.epochs": 1})
    pair = again.iloc[0][["user", "item"]]
    plain, with_old, with_new = (x.score(*pair)["score"] for x in (model, *map(model.with_fresh, (old, again))))
    assert plain == with_old != with_new
    assert dgl_dgcnhn.evaluate(tmp_path, pd.concat([old, again]), minutes=1e-3)["seen_events"] == len(old)
    assert dgl_dgcnhn.update(tmp_path, pd.concat([old, again]), force=True)["new_events"] == len(again)


def test_the_encoder_catches_up_on_new_items(tmp_path):
    visit, step = np.divmod(np.arange(4 * 1800), 4)
    is_new = (visit >= 1500) & (visit % 2 == 1)
    items = np.where(is_new, 1000 + visit // 2 % 20, 7 * visit % 100) + step
    log = pd.DataFrame({"user": visit, "item": items, "time": np.arange(len(visit))})
    settings = QUICK | {"data.split": "time", "data.test": 0, "data.validation": 0, "train.epochs": 1}
    settings |= {"blend.embeddings": 0, "blend.sequence": 1, "blend.sequence_dim": 32}
    dgl_dgcnhn.train(log[visit < 1500], tmp_path, settings=settings)
    assert dgl_dgcnhn.update(tmp_path, log)["published"]
    model = dgl_dgcnhn.load(tmp_path)
    for first in (0, 1000):
        right = [model.fold_in([at, at + 1], 1)["item"][0].as_py() == at + 2 for at in range(first, first + 20)]
        assert np.mean(right) >= 0.8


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


def test_forgetting_keeps_the_model_to_go_back_to(monday, run, tmp_path, monkeypatch):
    live = tmp_path / "live"
    for source in (run, monday):
        dgl_dgcnhn.publish(source, live, force=True)
    with monkeypatch.context() as patch:  # it is killed just after the step that readers see
        patch.setattr(published, "_move_in", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            dgl_dgcnhn.forget(live, "u7")
    version = dgl_dgcnhn.forget(live, "u7")
    assert dgl_dgcnhn.publish(monday, live) == dgl_dgcnhn.publish(monday, live) == version
    dgl_dgcnhn.rollback(live)
    back = dgl_dgcnhn.load(live)
    assert back.recommend("u1") == dgl_dgcnhn.load(run).recommend("u1") and "u7" not in back.users.to_pylist()


@pytest.mark.parametrize("source", ["v1", "v2", "v3", "v4", "fitted"])
def test_any_stored_run_can_forget(source, fitted, tmp_path):
    shutil.copytree(fitted if source == "fitted" else TESTS / "stored" / source / "run", run := tmp_path / "run")
    first, *others = dgl_dgcnhn.load(run).users.to_pylist()
    expected = dgl_dgcnhn.load(run).recommend(others)
    dgl_dgcnhn.forget(run, [first, "unknown"])
    assert dgl_dgcnhn.load(run, preload=True).recommend() == expected
    assert not list(run.glob("search/*.arrow")) and not (run / "checkpoints").exists()
