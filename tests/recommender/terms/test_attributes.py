"""Users' attributes. In the shop, a user's colour is the remainder of its number, and the table tells it."""

import csv
import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from support import COLOURS, QUICK_FIT, execute, flags, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun


@pytest.fixture(scope="module")
def recommender(described_run):
    return dgl_dgcnhn.load(described_run, "cpu")


def colours(lists):
    return {int(item[1:]) % 4 for item in lists["item"].to_pylist()}


def test_the_lifts_are_those_of_a_ridge_regression(described_run):
    model = StoredModel(FinishedRun(described_run), torch.device("cpu"))
    users = model.users(np.flatnonzero(model.degree(np.arange(len(model.ids["user"])))))
    users = users[users.described]
    had = users.history.matrix.toarray().astype(float)
    shares = had / had.sum(1, keepdims=True)
    rows = users.attributes.toarray().astype(float)
    usual = shares.mean(0)
    lifts = (Ridge(32).fit(rows, shares).predict(rows) - usual) / (usual + 0.25 * usual @ usual)
    fading = 5 / (5 + had.sum(1, keepdims=True))
    found = model.scorers["attributes"].at(users, np.tile(model.all_items, (len(users), 1)))
    assert found == pytest.approx(fading * lifts, abs=1e-5) and np.abs(lifts).max() > 0.5


def test_a_user_with_attributes_alone_gets_a_list_of_its_own(recommender):
    for number in range(300, 304):
        lists = recommender.recommend(f"u{number}", 10, explain=True)
        assert colours(lists) == {number % 4} and set(lists["source"].to_pylist()) == {"attributes"}
        assert [sum(x.values()) for x in lists["shares"].to_pylist()] == pytest.approx(lists["score"].to_pylist())
    lists = recommender.recommend(["u300", "u1", "nobody", "u301"], 10, allow_unknown=True).to_pandas()
    assert lists.groupby("user", sort=False)["source"].first().tolist() == [
        "attributes",
        "model",
        "popular",
        "attributes",
    ]
    assert lists["item"][30:].tolist() == recommender.recommend("u301", 10)["item"].to_pylist()
    scores = recommender.score(lists["user"], lists["item"], allow_unknown=True)["score"]
    assert scores.to_numpy() == pytest.approx(lists["score"], abs=1e-4)
    assert recommender.cold_users(["u300", "u1", "nobody"]).to_pylist() == ["nobody"]


def test_attributes_in_a_request_count_as_stored_ones_do(recommender, described_run, cli, tmp_path):
    stored = recommender.recommend("u302", 10).drop_columns("user")
    row = {"user": "visitor", "Likes": "BLUE", "age": 20 + 302 % 9}
    for table in ([row], pd.DataFrame([row]), pd.DataFrame([row]).set_index("user")):
        assert recommender.recommend(attributes=table, k=10).drop_columns("user") == stored
    assert recommender.recommend("u300", 10, attributes=[row | {"user": "u300"}]).drop_columns("user") == stored
    pd.DataFrame([row]).to_csv(tmp_path / "visitor.csv", index=False)
    (tmp_path / "pairs.csv").write_text(f"user,item\nvisitor,{stored['item'][0]}\n")
    given = "--attributes", tmp_path / "visitor.csv"
    for command in (("recommend", described_run), ("score", described_run, "--pairs", tmp_path / "pairs.csv")):
        first = next(csv.DictReader(io.StringIO(cli(*command, *given).out)))
        assert (first["item"], first["source"]) == (stored["item"][0].as_py(), "attributes")
        assert float(first["score"]) == pytest.approx(stored["score"][0].as_py())


def test_they_fade_as_the_history_grows(recommender):
    def share(events):
        history = [f"i{item}" for item in range(1, events + 1)]
        return recommender.score("u300", ["i40"], fresh={"u300": history}, explain=True)["shares"][0]["attributes"]

    first, later = share(1).as_py(), share(25).as_py()
    assert first > 0 and later == pytest.approx(first * (5 + 1) / (5 + 25))


def test_what_does_not_fit_is_refused(recommender, run, shop, cli, tmp_path):
    with pytest.raises(dgl_dgcnhn.UserError, match=r"data\.user_features"):
        dgl_dgcnhn.load(run).recommend(attributes=[{"user": "a", "likes": "red"}])
    with pytest.raises(dgl_dgcnhn.UserError, match="none of the users"):
        recommender.recommend("u1", attributes=[{"user": "a", "likes": "red"}])
    with pytest.raises(dgl_dgcnhn.UserError, match="'likes'"):
        recommender.recommend(attributes=[{"user": "a", "colour": "red"}])
    with pytest.raises(dgl_dgcnhn.UserError, match="Give each row one"):
        recommender.recommend(attributes=[{"user": " ", "likes": "red"}])
    cli("inspect", shop.log, "--set", f"data.user_features={shop.items}", fails="user")
    cli("inspect", shop.log, "--set", "blend.attributes=1", fails="data.user_features")
    assert (
        "'likes' as tags, 'age' as number" in cli("inspect", shop.log, "--set", f"data.user_features={shop.users}").out
    )


def test_the_export_gives_the_list_of_a_user_without_events(recommender, tmp_path):
    recommender.export(tmp_path)
    user = pd.read_parquet(tmp_path / "users.parquet").set_index("id").loc["u303"]
    items = pd.read_parquet(tmp_path / "items.parquet")
    scores = items["cold_score"] * (1 + np.stack(items["attributes"]) @ user["attributes"])
    assert user["cold"] and user["source"] == "attributes"
    assert scores.to_numpy() == pytest.approx(recommender.score("u303", items["id"])["score"].to_numpy(), abs=1e-3)


def test_a_forgotten_user_has_none_even_after_an_update(described_run, recommender, shop, tmp_path):
    live = shutil.copytree(described_run, tmp_path / "live")
    dgl_dgcnhn.forget(live, ["u300", "u4"])
    kept = recommender.recommend("u301", 5)
    assert dgl_dgcnhn.load(live).recommend("u301", 5) == kept
    for _ in ("now", "after an update"):
        after = dgl_dgcnhn.load(live)
        assert after.cold_users(["u300", "u301", "u4"]).to_pylist() == ["u300", "u4"]
        assert not {"u300", "u4"} & set(after.users.to_pylist())
        assert dgl_dgcnhn.update(live, shop.log, force=True)["published"]


def test_parts_on_two_ranks_give_the_same_lists(described_run, recommender, shop, cli, tmp_path):
    config = "--config", described_run / "config.yaml"
    cli("partition", shop.log, "--parts", 2, "--out", tmp_path / "parts", *config)
    execute(torchrun(2, "-m", "dgl_dgcnhn", "train", tmp_path / "parts", "--out", tmp_path / "run", *config))
    ours, theirs = (each.recommend(k=3).to_pandas() for each in (dgl_dgcnhn.load(tmp_path / "run"), recommender))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)


def test_fit_judges_them_on_users_that_it_holds_out_whole(shop, cli, tmp_path):
    settings = QUICK_FIT | {"data.user_features": shop.users, "data.split": "random", "ranker.candidates": 0}
    out = cli("fit", shop.log, "--out", tmp_path, "--trials", 1, *flags(settings)).out
    fitted = dgl_dgcnhn.load(tmp_path)
    verdict = fitted.metrics["new_users"]
    assert 40 < verdict["users"] < 80 and verdict["verdict"] in out
    assert verdict["baselines"]["the most popular items"]["gain"]["recall@20"][0] > 0.2
    assert FinishedRun(tmp_path).config.blend.weights["attributes"] > 0
    assert colours(fitted.fold_in(["i1"], 5, attributes=[{"id": "a", "likes": COLOURS[1]}])) == {1}
