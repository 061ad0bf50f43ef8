"""The second stage, on a log in which each purchase comes again after a pause of its own."""

import json
import re
import shutil

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from support import QUICK_FIT, execute, flags, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.data.order import order_of
from dgl_dgcnhn.data.pairs import picked
from dgl_dgcnhn.recommender.jobs.stated import gather_settings
from dgl_dgcnhn.recommender.model.index import Index
from dgl_dgcnhn.recommender.model.ranker import RankerInputs, as_table
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.terms import own

CPU = torch.device("cpu")
CANDIDATES = 30
SETTINGS = QUICK_FIT | {"blend.repeats": True, "eval.monitor": "recall@3", "ranker.candidates": CANDIDATES}
SETTINGS |= {"blend.sequence": 0, "blend.followers": 0.01, "blend.neighbours": 0.01}
SOME = ["u3", "u8", "u200"]


@pytest.fixture(scope="module")
def purchases():
    """Up to the time 1.1, of which the model sees up to 1."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(400):
        for item in rng.choice(90, 8, replace=False):
            pause = rng.uniform(0.15, 0.35)
            rows += [(f"u{user}", f"i{item}", time) for time in np.arange(rng.uniform(0, pause), 1.1, pause)]
    log = pd.DataFrame(rows, columns=["user", "item", "time"])
    return log.assign(time=(1e6 * log["time"]).astype(int))


@pytest.fixture(scope="module")
def folder(purchases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranked")
    purchases.query("time < 1e6").to_csv(folder / "log.csv", index=False)
    dgl_dgcnhn.fit(folder / "log.csv", folder / "run", trials=1, settings=SETTINGS)
    return folder


@pytest.fixture(scope="module")
def ranked(folder):
    return dgl_dgcnhn.load(folder / "run", "cpu")


def retrained(folder, name, settings):
    return dgl_dgcnhn.train(folder / "log.csv", folder / name, config=folder / "run/config.yaml", settings=settings)


@pytest.fixture(scope="module")
def by_sum(folder):
    return retrained(folder, "sum", {"ranker.candidates": 0})


def listed(recommender, users, k, **options):
    return recommender.recommend(users, k, **options).to_pandas().groupby("user")["item"].agg(list).to_dict()


def test_it_learns_what_is_due_which_no_sum_can_say(ranked, by_sum, purchases):
    later = purchases.query("time >= 1e6")

    def precision(recommender):
        return len(recommender.recommend(k=2).to_pandas().merge(later, on=["user", "item"])) / 800

    assert precision(ranked) > 0.85 > 0.7 > precision(by_sum)
    verdict = ranked.metrics["ranker"]
    assert verdict["kept"] and verdict["baselines"]["the sum of the terms"]["gain"]["recall@3"][0] > 0
    assert 0 < verdict["users"] < 200, "one fold is beyond doubt"
    assert ranked.metrics["test"]["recall@3"] > 1.2 * max(
        each["test"]["recall@3"] for each in ranked.metrics["comparison"]["baselines"].values()
    )


def test_it_is_left_out_where_it_has_nothing_to_learn(cli, tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": rng.integers(500, size=6000), "item": (150 * rng.random(6000) ** 2).astype(int)})
    log.to_csv(tmp_path / "log.csv", index=False)
    out = cli("fit", tmp_path / "log.csv", "--out", tmp_path / "run", "--trials", 1, *flags(QUICK_FIT)).out
    assert re.search(r"The ranker is left out. On \d+ validation users that it did not learn from: Recall", out)
    assert FinishedRun(tmp_path / "run").config.ranker.trees is None


def test_the_trees_are_lightgbms_own_text_and_have_learned_from_both_cuts(folder, cli):
    stored = gather_settings(folder / "run/config.yaml")["ranker.trees"]
    tested = json.loads((folder / "run/search/plan.json").read_text())["ranker"]["ranker.trees"]
    both, one = (lightgbm.Booster(model_str=text).dump_model()["tree_info"][0] for text in (stored, tested))
    assert 1.8 < both["tree_structure"]["internal_count"] / one["tree_structure"]["internal_count"] < 2.2
    assert not list((folder / "run/search").glob("examples*"))
    cli("report", folder / "run", "--out", folder / "report.html")
    page = (folder / "report.html").read_text()
    assert "The ranker is kept" in page and "leaf_value" not in page


def test_it_only_reorders_the_best_of_the_sum_and_explains_that(ranked):
    table = ranked.recommend(SOME, 50, explain=True).to_pandas()
    shares = pd.DataFrame(table["shares"].tolist())
    assert shares.sum(axis=1).to_numpy() == pytest.approx(table["score"], abs=1e-4)
    table = table.assign(sum=shares.drop(columns="ranker").sum(axis=1), shift=shares["ranker"])
    for _, rows in table.groupby("user"):
        first, rest = rows[:CANDIDATES], rows[CANDIDATES:]
        assert (np.diff(rows["score"]) <= 0).all() and (np.diff(first["sum"]) > 0).any()
        assert first["sum"].min() >= rest["sum"].max() - 1e-5 and not rest["shift"].any()
        assert np.sort(first["sum"]) == pytest.approx(np.sort(first["score"]), abs=0.01)


@pytest.mark.parametrize("users", [SOME[:1], [*SOME, "a stranger"]], ids=["one", "several"])
def test_pages_rules_and_scores_agree_with_the_whole_list(ranked, users):
    users_lists = listed(ranked, SOME, 90) | {"a stranger": listed(ranked, ["u3", "x"], 90, allow_unknown=True)["x"]}
    whole = {user: users_lists[user] for user in users}
    shelves = pd.DataFrame({"item": [f"i{n}" for n in range(90)], "shelf": [f"s{n % 3}" for n in range(90)]})

    def agrees(expected, k, **options):
        found = listed(ranked, users, k, allow_unknown=True, **options)
        assert found == {user: expected(items)[:k] for user, items in whole.items()}

    agrees(list, 5)
    agrees(lambda items: items[25:], 10, offset=25)
    agrees(lambda items: [x for x in items if int(x[1:]) % 3 == 1], 25, where="shelf=s1", catalogue=shelves)
    agrees(lambda items: [x for x in items if x in ("i1", "i2", "i3")], 3, items=["i1", "i2", "i3"])
    agrees(lambda items: items[1::2], 40, exclude={user: items[::2] for user, items in whole.items()})
    firsts = lambda items: sorted({int(x[1:]) % 3: x for x in items[::-1]}.values(), key=items.index)  # noqa: E731
    agrees(firsts, 9, at_most="shelf=1", catalogue=shelves)
    lists = ranked.recommend(users, 60, allow_unknown=True)
    scores = ranked.score(lists["user"], lists["item"], allow_unknown=True)["score"]
    assert scores.to_numpy() == pytest.approx(lists["score"].to_numpy(), abs=1e-4)


def test_what_was_just_bought_is_no_longer_due(ranked):
    users = ranked.users[:100].to_pylist()
    due = {user: items[0] for user, items in listed(ranked, users, 1).items()}
    after = listed(ranked, users, 1, fresh={user: [item] for user, item in due.items()})
    assert sum(after[user] == [item] for user, item in due.items()) < 10


def test_lists_of_new_items_alone_come_from_the_sum(ranked):
    assert "ranker" not in ranked.recommend("u3", 3, new_only=True, explain=True)["shares"][0].as_py()


def test_the_export_has_its_shifts(ranked, tmp_path):
    ranked.export(tmp_path)
    user = pd.read_parquet(tmp_path / "users.parquet").set_index("id").loc["u8"]
    rows = ranked.recommend("u8", CANDIDATES, explain=True).to_pylist()
    expected = {row["item"]: row["shares"]["ranker"] for row in rows}
    assert dict(zip(user["reranked"], user["reranked_shift"], strict=True)) == pytest.approx(expected, abs=1e-4)


def test_its_config_carries_it_to_an_index_and_to_any_rank_count(folder, ranked):
    settings = {"data.test": 0.1, "eval.k": 3}
    one = retrained(folder, "one", settings)
    indexed = retrained(folder, "indexed", settings | {"eval.index_items": 1, "eval.by_index": True})
    arguments = folder / "log.csv", "--config", folder / "run/config.yaml", "--out", folder / "two", *flags(settings)
    execute(torchrun(2, "-m", "dgl_dgcnhn", "train", *arguments))
    assert indexed.metrics["ranked"] == "by index"
    for other in (indexed, dgl_dgcnhn.load(folder / "two")):
        assert other.metrics["test"] == pytest.approx(one.metrics["test"], abs=2e-3)
        assert listed(other, SOME, 5) == listed(one, SOME, 5)
    assert one.metrics["test"]["recall@3"] > 0.95 * ranked.metrics["test"]["recall@3"]


def test_past_an_index_that_misses_items_the_pages_still_agree(folder, monkeypatch):
    indexed = retrained(folder, "missing", {"eval.index_items": 1})
    best = Index.best
    monkeypatch.setattr(Index, "best", lambda *arguments: tuple(each[1::2] for each in best(*arguments)))
    long = listed(indexed, SOME, 80)
    assert listed(indexed, SOME, 10) == {user: items[:10] for user, items in long.items()}
    assert listed(indexed, SOME, 10) != listed(indexed, SOME, 10, exact=True)


def test_an_update_keeps_it(folder, purchases):
    dgl_dgcnhn.publish(folder / "run", folder / "live")
    assert dgl_dgcnhn.update(folder / "live", purchases)["published"]
    assert dgl_dgcnhn.load(folder / "live").recommend("u3", 1, explain=True)["shares"][0]["ranker"].as_py()


def test_trees_that_are_damaged_or_do_not_suit_say_so(cli, folder, events, tmp_path, caplog):
    config = folder / "run/config.yaml"
    assert "trees: ranker.trees.txt" in config.read_text() and len(config.read_text().splitlines()) < 200
    text = (folder / "run/ranker.trees.txt").read_text()
    train = "train", folder / "log.csv", "--out", tmp_path / "run", "--config", shutil.copy(config, tmp_path)
    cli(*train, fails=["ranker.trees.txt", "Copy that file"])
    for damaged in (text[:-2000], text.replace("left_child=", "left_child=9", 1)):
        (tmp_path / "ranker.trees.txt").write_text(damaged)
        assert len(cli(*train, fails="not as `fit` wrote them").err) < 200
    (tmp_path / "ranker.trees.txt").write_bytes(text.replace("\n", " \r\n").encode())
    resaved = dgl_dgcnhn.train(folder / "log.csv", tmp_path / "resaved", config=tmp_path / "config.yaml")
    assert resaved.recommend("u3", 1, explain=True)["shares"][0]["ranker"].as_py()
    untimed = {"data.split": "random"}
    cli("train", events, "--out", tmp_path / "untimed", "--config", config, *flags(untimed), fails="candidates=0")
    lacking = retrained(folder, "lacking", {"blend.followers": 0, "blend.new_only": None})
    assert "ranker" not in lacking.recommend("u3", 1, explain=True)["shares"][0].as_py()
    assert "reads followers" in caplog.text


def test_the_inputs_are_the_same_for_one_user_and_for_many(ordered_run):
    model = StoredModel(FinishedRun(ordered_run), CPU)
    inputs = RankerInputs(model.items, model.config.blend, model.scorers, True)
    users = model.users(np.arange(40))
    lists = model.lists(users, 12)
    items, sums = lists.items.numpy(), lists.scores.numpy()
    items[3, 5:] = -1
    together = inputs(users, items, sums)
    assert {"sequence_like_last", "profile_standard", "followers_behind", "overdue", "rise_0"} <= set(together)
    for row, length in ((0, 12), (3, 5), (39, 12)):
        alone = inputs(users[row : row + 1], items[row : row + 1, :length], sums[row : row + 1, :length])
        expected = as_table(together, list(together))[row, :length]
        assert as_table(alone, list(together))[0] == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_a_users_habits_are_as_worked_by_hand():
    """Of 10,000 events, user 1 comes four times. It has item 7 twice at first, and in its second and third visit."""
    places = np.array([500, 1000, 1001, 1002, 3000, 7000, 7001, 9000])
    order = order_of(np.array([0, 1, 1, 1, 1, 1, 1, 1]), np.array([7, 7, 2, 7, 7, 7, 5, 2]), places, 3)
    habits = own._habits(order, 10_000, np.array([[2, 7, 9], [7, 5, 9], [7, 2, 5]]))
    nan = np.nan
    expected = {"own_visits": [3, 1, 0], "own_age": [0.3, 0.3, nan], "gap": [0.3, nan, nan], "overdue": [1, nan, nan]}
    expected |= {"visits": [4], "visits_since": [1, 1, nan], "own_share_since_first": [0.75, 0.5, nan]}
    for name, values in expected.items():
        assert habits[name][1] == pytest.approx(values, abs=2e-3, nan_ok=True), name
    assert habits["own_visits"][[0, 2]].tolist() == [[0, 1, 0], [0, 0, 0]]


def test_picked_values_are_those_of_the_dense_matrix():
    rng = np.random.default_rng(0)
    for _ in range(60):
        dense = rng.normal(size=(5, 40)) * (rng.random((5, 40)) < rng.choice([0, 0.03, 0.4, 1], (5, 1)))
        rows = rng.integers(5, size=(rng.integers(1, 4), 1))
        columns = rng.integers(40, size=(len(rows), 30))
        assert picked(csr_array(dense), rows, columns).tolist() == dense[rows, columns].tolist()
        assert picked(csr_array(dense.T), columns, rows).tolist() == dense[rows, columns].tolist()
