"""Lists from times, repeats, strengths and features."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import reference
from support import COLOURS, DEVICES, QUICK, QUICK_FIT, assert_same_run, flags, stored_rows

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.settings import make_config

WHOLE = QUICK | {"data.test": 0, "data.validation": 0, "train.epochs": 1}
# Others buy a with x, and b with y.
OTHERS = [(f"{item}{n}", item, n, 1) for n in range(3) for item in "ab"]
OTHERS += [(user, {"a": "x", "b": "y"}[item], time, 1) for user, item, time, _ in OTHERS]


def listed(rows, folder, settings, **options):
    log = pd.DataFrame(OTHERS + [("me", *row) for row in rows], columns=["user", "item", "time", "plays"])
    recommender = dgl_dgcnhn.train(log, folder, settings=WHOLE | {"blend.embeddings": 0} | settings)
    return "".join(recommender.recommend("me", **options)["item"].to_pylist())


@pytest.mark.parametrize(("first", "second", "expected"), [("a", "b", "yx"), ("b", "a", "xy")])
def test_the_later_or_the_stronger_of_two_items_leads_the_list(first, second, expected, tmp_path):
    rows, near = [(first, 0, 1), (second, 9, 5)], {"blend.neighbours": 1}
    assert listed(rows, tmp_path / "later", near | {"blend.history_half_life": 0.5}) == expected
    assert (
        listed(rows, tmp_path / "stronger", near | {"data.weight_column": "plays", "blend.strength": 0.5}) == expected
    )
    config = make_config({"data.weight_column": "plays"})
    assert config.blend.shared.strength == config.train.strength == 0
    assert listed([*rows, (second, 0, 1)], tmp_path / "repeated", near | {"blend.strength": 1}) == expected


def test_own_items_rank_by_how_often_and_how_lately(tmp_path):
    rows = [("a", 0, 1), ("b", 9, 1), ("y", 8, 1), ("y", 7, 1), ("y", 0, 1)]
    assert listed(rows, tmp_path / "all", {"blend.repeats": True}) == "ybax"
    assert listed(rows, tmp_path / "new", {"blend.repeats": True}, new_only=True) == "x"


@pytest.fixture(scope="module")
def dense(shop, shop_run):
    """The run's score, worked out from the log with its stored vectors, neighbour weights and tf-idf rows."""
    run, log = FinishedRun(shop_run), pd.read_csv(shop.log)
    ids, numbers = {t: run.ids(t).to_pylist() for t in ("user", "item")}, np.arange(120)

    def table(events, column, how):
        return events.pivot_table(column, "user", "item", how).reindex(ids["user"], columns=ids["item"]).to_numpy()

    train, known = log[log["time"] < 4050], log[log["time"] < 4500]
    trained = table(train, "time", "max")

    def faded(times, half_life):
        return np.where(np.isnan(times), 0, 0.5 ** ((trained[trained >= 0] > times[..., None]).mean(2) / half_life))

    amounts, latest = table(known, "amount", "sum"), table(known, "time", "max")
    history = np.nan_to_num(faded(latest, 0.3) * np.sqrt(amounts / np.nanmean(amounts, 1, keepdims=True)))
    own = np.log1p(np.nan_to_num(table(known, "time", "count")) * faded(latest, 0.5))
    features = run.model.item_features.take_sparse(numbers, run.model.vocabulary.size).toarray()
    profiles, new = history @ features, ~(trained >= 0).any(0)
    cosines = profiles @ features.T / np.linalg.norm(profiles, axis=1, keepdims=True)
    users, items = stored_rows(shop_run)
    scores = (
        users @ items.T + 2 * history @ run.model.item_table("neighbours").take_sparse(numbers, 120).toarray() + 6 * own
    )
    scores += 0.1 * np.log1p(faded(trained, 0.04).sum(0)) + np.where(new, 4 * cosines - 1, 0.5 * cosines)
    truth = table(log[log["time"] >= 4500], "time", "count") > 0
    return {"scores": scores, "had": latest >= 0, "truth": truth, "features": features, "degree": (trained >= 0).sum(0)}


def as_matrix(table, users=300):
    rows = table.to_pandas()
    scores = np.full((users, 120), np.nan)
    scores[rows["user"].str[1:].astype(int), rows["item"].str[1:].astype(int)] = rows["score"]
    return scores


@pytest.mark.parametrize("device", DEVICES)
def test_lists_follow_the_dense_score_with_and_without_repeats(shop_run, dense, device):
    recommender = dgl_dgcnhn.load(shop_run, device)
    everything = recommender.recommend(k=999)
    assert as_matrix(everything) == pytest.approx(dense["scores"], abs=1e-4)
    new_only = np.where(dense["had"] | dense["truth"], np.nan, dense["scores"])
    assert as_matrix(recommender.recommend(k=999, new_only=True)) == pytest.approx(new_only, abs=1e-4, nan_ok=True)
    marked = everything.to_pandas().query("source == 'features'")["item"]
    assert set(marked) == {f"i{item}" for item in range(100, 120)}


def test_new_and_repeated_items_are_reported_apart(cli, shop, shop_run, dense, tmp_path):
    lists, found = reference.top_k(dense["scores"], dense["had"] & False, 20), dgl_dgcnhn.load(shop_run).metrics
    pd.read_csv(shop.log).query("time >= 4500").to_csv(tmp_path / "later.csv", index=False)
    later = json.loads(cli("evaluate", shop_run, "--on", tmp_path / "later.csv", "--json").out)
    truths = {"new": dense["truth"] & ~dense["had"], "repeated": dense["truth"] & dense["had"]}
    for kind, truth in truths.items():
        expected = reference.metrics(lists, truth, 20)
        for scores in (found["by_kind"][kind], later["runs"][0]["by_kind"][kind]):
            assert scores["pairs"] == truth.sum() and scores["ndcg@20"] == pytest.approx(expected["ndcg@20"], abs=1e-4)
    assert found["test"]["recall@20"] == pytest.approx(reference.metrics(lists, dense["truth"], 20)["recall@20"])
    assert "own recent items" in found["comparison"]["baselines"].keys() & {row["name"] for row in later["baselines"]}


def test_vectors_from_features_are_a_weighted_ridge_regressions(shop, shop_run, dense, tmp_path):
    dgl_dgcnhn.train(
        shop.log, tmp_path, settings=QUICK | shop.settings | {"blend.feature_prior": 0, "train.eval_every": 99}
    )
    dgl_dgcnhn.train(shop.log, tmp_path / "prior", settings=QUICK | shop.settings | {"train.eval_every": 99})
    plain, degree = stored_rows(tmp_path)[1].astype(float), dense["degree"]
    inputs, trust = np.c_[dense["features"], np.ones(120)], np.sqrt(degree) * dense["features"].any(1)
    weighted = inputs.T * trust / trust[trust > 0].mean()
    guessed = inputs @ np.linalg.solve(weighted @ inputs + np.diag([1] * 11 + [0]), weighted @ plain)
    share = (2 / (2 + degree) * dense["features"].any(1))[:, None]
    assert plain[100:] == pytest.approx(guessed[100:], abs=1e-5)
    assert stored_rows(tmp_path / "prior")[1] == pytest.approx(share * guessed + (1 - share) * plain, abs=1e-5)


def test_new_items_are_listed_and_found_by_their_colour(cli, shop_run, tmp_path):
    (tmp_path / "added.csv").write_text(
        "sku,tags\n" + "".join(f"{c} hat,{c}|size3|unheard-of\n" for c in COLOURS) + "i1,x\ntwin,red|size3\n"
    )
    recommender = dgl_dgcnhn.load(shop_run)
    wider, hats = recommender.with_items(tmp_path / "added.csv"), [f"{colour} hat" for colour in COLOURS]
    for user, hat in enumerate(hats):
        assert (
            int(recommender.recommend(f"u{user}", 1, items=[f"i{n}" for n in range(100, 120)])["item"][0].as_py()[1:])
            % 4
            == user
        )
        assert wider.recommend(f"u{user}", 1, items=hats)["item"].to_pylist() == [hat]
        assert wider.fold_in(f"i{100 + user}", 1, items=hats)["item"].to_pylist() == [hat]
    twins = wider.recommend("u0", items=["i108", "twin"])["score"].to_pylist()
    assert twins[0] == pytest.approx(twins[1], abs=1e-5) and len(recommender.recommend("u0", 999)) == 120
    found = cli("similar", shop_run, "--item", "twin", "-k", 1, "--new-items", tmp_path / "added.csv")
    assert found.out.splitlines()[1].split(",")[2::2] == ["i108", "features"] and "1 of the new items" in found.err


def test_the_export_repeats_the_score(cli, shop_run, dense, tmp_path):
    (tmp_path / "added.csv").write_text("item,tags\nhat,red|size3\n")
    cli("export", shop_run, "--out", tmp_path, "--new-items", tmp_path / "added.csv")
    users, items, links = (
        pq.read_table(tmp_path / f"{n}.parquet").to_pandas() for n in ("users", "items", "neighbours")
    )
    number, (weights, tokens, history, own) = pd.Index(items["id"]).get_indexer, np.zeros((4, 300, 121))
    weights[number(links["source"]), number(links["target"])] = links["weight"]
    for row, item in items.iterrows():
        tokens[row, item["tokens"]] = item["token_values"]
    for row, user in users.iterrows():
        history[row, number(user["seen"])], own[row, number(user["seen"])] = user["seen_weight"], user["seen_score"]
    profiles = history @ tokens[:121]
    scores = np.stack(users["embedding"]) @ np.stack(items["embedding"]).T + history @ weights[:121] + own
    cosines = profiles @ tokens[:121].T / np.linalg.norm(profiles, axis=1, keepdims=True)
    scores += items["bias"].to_numpy() + items["profile_weight"].to_numpy() * cosines
    assert scores == pytest.approx(dense["scores"][:, [*range(120), 108]], abs=1e-4)
    assert items["source"].tolist() == ["model"] * 100 + ["features"] * 21
    assert json.loads((tmp_path / "blend.json").read_text())["repeats"]


@pytest.mark.parametrize("repeats", [True, False])
def test_no_event_after_the_cut_changes_any_score(shop, repeats, tmp_path):
    log, settings = pd.read_csv(shop.log), QUICK | shop.settings | {"blend.repeats": repeats}
    other = log.assign(amount=np.where(log["time"] < 4950, log["amount"], 99))
    # The same pairs, so that the cut stays where it is, but repeated by others, at other times and in other amounts.
    repeated = (log["time"] >= 4950) & log.sort_values("time").duplicated(["user", "item"])
    other.loc[repeated, ["user", "item"]] = log[log["time"] < 100][["user", "item"]][: repeated.sum()].to_numpy()
    other.loc[log["time"] >= 4950, "time"] += 10**6
    first, second = (dgl_dgcnhn.train(x, tmp_path / name, settings=settings) for name, x in (("a", log), ("b", other)))
    assert repeated.sum() > 10 and first.recommend(k=999) == second.recommend(k=999)


def test_parts_store_all_of_it(cli, shop, shop_run, tmp_path):
    items = shop.items.read_text()
    (tmp_path / "items.csv").write_text(items)
    settings = shop.settings | {"data.item_features": tmp_path / "items.csv"}
    cli("partition", shop.log, "--parts", 1, "--out", tmp_path / "parts", *flags(settings))
    (tmp_path / "items.csv").unlink()
    blend = {key: value for key, value in settings.items() if not key.startswith(("data.", "blend.repeats"))}
    train = "train", tmp_path / "parts", "--out", tmp_path / "run", *flags(QUICK | blend)
    cli(*train, "--set", "blend.repeats=false", fails="partition again")
    cli(*train)
    assert_same_run(tmp_path / "run", shop_run, 0)


def test_fit_chooses_the_weights_and_reports_each_kind_of_item(cli, shop, tmp_path):
    settings = QUICK_FIT | {"blend.repeats": True, "data.item_features": shop.items, "data.weight_column": "amount"}
    result = cli("fit", shop.log, "--out", tmp_path, "--trials", 1, *flags(settings | {"eval.monitor": "ndcg@3"}))
    run = FinishedRun(tmp_path)
    assert run.config.blend.weights["own"] > 0 and run.config.train.strength == 0
    new = run.metrics()["new_items"]
    assert new["test"]["ndcg@3"] > 2 * 3 / new["items"] and "than a tf-idf profile" in new["verdict"]
    cli("report", tmp_path, "--out", tmp_path / "page.html")
    for words in ("New to the user:", "Repeated:", "From features alone"):
        assert words in result.out and words in (tmp_path / "page.html").read_text()
    again = dgl_dgcnhn.train(shop.log, tmp_path / "again", config=tmp_path / "config.yaml")
    assert again.recommend() == dgl_dgcnhn.load(tmp_path).recommend()


def test_what_needs_features_says_so(cli, events, run, shop, shop_run, tmp_path):
    cli("train", events, "--out", tmp_path / "run", "--set", "blend.profile=1", fails="data.item_features")
    cli("recommend", run, "--user", "u1", "--new-items", shop.items, fails="data.item_features")
    (tmp_path / "added.csv").write_text("item,colour\nhat,red\n")
    cli("recommend", shop_run, "--user", "u1", "--new-items", tmp_path / "added.csv", fails="'tags'")
