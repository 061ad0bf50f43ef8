"""Dislikes and returns, from the file to the lists."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from support import QUICK, assert_same_run, flags, listed_pairs, pairs_of

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.event_types import Kind, kind_of
from dgl_dgcnhn.data.feedback import Scale, usual_scale
from dgl_dgcnhn.recommender.settings import make_config

WHOLE = {"data.test": 0, "data.validation": 0}


def read(log, settings=None):
    return read_dataset(log, make_config(WHOLE | (settings or {})).data)


def disliked(data):
    users, items = data.dislikes.matrix.nonzero() if data.dislikes else ([], [])
    return {(data.ids["user"][u].as_py(), data.ids["item"][i].as_py()) for u, i in zip(users, items, strict=True)}


def mine(tmp_path, columns, rows, settings=None):
    """The items that stay likes of the user `me`, and those that it must not be shown. Another user has them all."""
    usual = {"rating": 5, "event_type": "view", "status": "paid", "is_hate": 0, "returned": 0, "is_return": 0}
    filling = ",".join(str(usual.get(name, 1)) for name in columns.split(","))
    lines = [f"user,item,{columns}", *(f"other,{item},{filling}" for item in "abcdef"), *(f"me,{x}" for x in rows)]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    data = read(tmp_path / "log.csv", settings)
    return tuple("".join(sorted(i for user, i in pairs if user == "me")) for pairs in (pairs_of(data), disliked(data)))


@pytest.mark.parametrize(
    ("ratings", "scale"),
    [
        ([1, 2, 3, 4, 5], Scale(3)),
        ([0.5, 3, 4.5], Scale(2.75)),
        (range(11), Scale(5)),
        ([2, 7, 9], Scale(5.5)),
        ([1, 4, 7], Scale(4)),
        ([0, 60, 95], Scale(50)),
        ([0] * 90 + [1], Scale(0.5)),
        ([0.1, 0.7, 0.9], Scale(0.5)),
        ([-1, 1], Scale(0)),
        ([-9.5, 0, 8], Scale(0)),
        ([0] * 50 + [1, 8, 10], Scale(5.5, unrated=0)),
        ([-1] * 50 + [1, 8, 10], Scale(5.5, unrated=-1)),
        ([1, 1, 1], None),
        ([1] * 60 + [2] * 20 + [3, 4, 5], None),
        ([1, 40, 3000], None),
    ],
)
def test_the_scale_of_ratings(ratings, scale):
    assert usual_scale(np.array([*ratings, np.nan])) == scale


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Kind.RETURN, "refund|Order Refunded|returned|RETURN|cancelled|order_canceled|cancellation|partial-refund"),
        (Kind.UNCART, "remove_from_cart|removeFromCart|cart_remove|Product Removed|removed from basket"),
        (Kind.UNSAVE, "unlike|unfavorited|remove_from_wishlist|unsubscribe"),
        (Kind.DISLIKE, "dislike|disliked|thumbs_down|not interested"),
        (Kind.ORDER, "purchase|order|transaction|Order"),
        (Kind.ORDER, "Order Completed|Placed Order|checkout_completed|purchase-complete|commerce.purchases|orders"),
        (Kind.CART, "addtocart|cart|Product Added|add|scAdd|product_added_to_cart|commerce.productListAdds|carts"),
        (Kind.UNCART, "remove|scRemove|product_removed_from_cart|commerce.productListRemovals|basket_delete"),
        (Kind.SAVE, "Product Added to Wishlist|add_to_playlist|library_add|pinned|starred|fav|add_to_list"),
        (Kind.UNSAVE, "Product Removed from Wishlist|remove_from_playlist|library_remove|unpin|unstarred"),
        (Kind.CHECKOUT, "begin_checkout|Checkout Started|InitiateCheckout|add_payment_info|cart_updated"),
        (Kind.VIEW, "view_item|Product Clicked|select_item|list_click|pv|ViewContent|view_listing|detail-page-view"),
        (Kind.IMPRESSION, "impression|view_item_list|shown|Product List Viewed|list_view|rec_served|item_exposure"),
        (Kind.IMPRESSION, "view_cart|view_promotion|view_search_results|Recommendation Displayed|impressions"),
        (Kind.OTHER, "returning|review|product|blockbuster|checkout|show|"),
    ],
)
def test_the_names_of_event_types(kind, names):
    assert {name: kind_of(name) for name in names.split("|")} == dict.fromkeys(names.split("|"), kind)


@pytest.mark.parametrize(
    ("columns", "rows", "settings", "expected"),
    [
        ("rating", "a,1 b,2.5 c,3 d, e,4/5", {}, ("cde", "ab")),
        ("rating", "a,1 b,3 c,4 d,", {"data.min_rating": 4}, ("c", "ab")),
        ("rating", "a,1 b,3", {"data.min_rating": 0}, ("ab", "")),
        ("rating", "a,1 b,3", {"data.negative_feedback": False}, ("ab", "")),
        ("rating", "a,1 a,4 b,3", {"data.negative_feedback": False, "data.min_rating": 3}, ("ab", "")),
        ("rating", "a,1 a,5 b,5 b,1", {}, ("", "ab")),
        ("rating,time", "a,5,9 a,1,2 b,1,9 b,5,2 c,,9 c,1,2", {}, ("a", "bc")),
        ("liked", "a,false b,TRUE", {}, ("b", "a")),
        ("quantity", "a,2 a,-2 b,3 b,-1 c,-1 d,(1) d,1 e,1 e,1- f,", {}, ("bf", "acde")),
        ("quantity,time", "a,-1,1 a,1,2 b,-1,2 b,1,1 c,1,5 c,-1,5 d,0.1,1 d,0.2,2 d,-0.3,3", {}, ("a", "bcd")),
        ("n", "a,2 a,-2 b,3 b,-1", {"data.weight_column": "n"}, ("b", "a")),
        ("n", "a,2 a,-2", {"data.weight_column": "n", "data.negative_feedback": False}, ("a", "")),
        ("status", "a,cancelled b,paid b,Refunded", {}, ("b", "a")),
        (
            "event_type",
            "a,cart a,remove_from_cart b,view b,remove_from_cart c,purchase c,refund d,dislike d,view e,skip",
            {},
            ("b", "cd"),
        ),
        ("event_type", "a,view a,add a,begin_checkout a,purchase a,refund b,view b,cancelled c,view", {}, ("c", "ab")),
        ("event_type", "a,add a,view_cart a,remove b,pin b,unpin c,add d,impression e,show", {}, ("c", "")),
        ("event_type", "a,view a,purchase a,purchase a,refund b,share b,purchase b,refund", {}, ("a", "b")),
        ("event_type,time", "a,buy,1 a,refund,2 a,view,3 b,buy,1 b,refund,2 b,add_to_wishlist,3", {}, ("b", "a")),
        ("event_type,quantity", "a,buy,3 a,refund, b,buy,3 b,refund,1 c,cart,2 c,remove,", {}, ("b", "a")),
        ("event_type,status", "a,view, a,order,cancelled b,view, b,order,paid", {}, ("b", "a")),
        ("event_type", "a,impression b,view", {"data.event_weights": "impression:1,view:2"}, ("ab", "")),
        ("event_type", "a,impression", {"data.event_column": "none"}, ("a", "")),
        ("label", "a,0 b,1 c,-1 d, e,0 e,1.0", {}, ("bde", "")),
        ("label", "a,0 b,1", {"data.flag_columns": []}, ("ab", "")),
        ("label", "a,0 b,Motown", {}, ("ab", "")),
        ("is_click,is_like,is_hate", "a,0,0,0 b,1,0,0 c,0,1,0 d,1,0,1", {}, ("bc", "d")),
        ("clicked,event_type", "a,true,impression b,false,impression c,false,purchase", {}, ("ac", "")),
        ("is_reviewed,first_visit,reordered", "a,0,0,0 b,1,1,1", {}, ("ab", "")),
        ("returned", "a,0 a,1 b,1 c,0", {}, ("ac", "b")),
        ("is_return", "a,0 a,1 b,0", {}, ("b", "a")),
        ("purchased", "a,0 b,1", {"data.flag_columns": "purchased"}, ("b", "")),
        ("ok", "a,no b,yes", {"data.flag_columns": "ok"}, ("b", "")),
        ("type", "a,movie b,show", {}, ("ab", "")),
        ("event_type,time", "a,dislike,1 a,purchase,2 b,dislike,1 b,view,2", {}, ("a", "b")),
        (
            "event_type",
            "a,meh a,view b,buy b,refund c,other d,skip",
            {"data.event_weights": "view:1,buy:5,meh:-1,skip:1"},
            ("d", "ab"),
        ),
    ],
)
def test_what_a_row_means(tmp_path, columns, rows, settings, expected):
    assert mine(tmp_path, columns, rows.split(), settings) == expected
    assert mine(tmp_path, columns, rows.split()[::-1], settings) == expected


def test_returns_take_from_the_latest_orders_as_a_stack_would():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": rng.integers(9, size=900), "item": rng.integers(20, size=900)})
    log = log.assign(time=rng.permutation(900), quantity=rng.choice([-3, -1, 1, 2, 5], 900))
    stacks = {}
    for user, item, time, quantity in log.sort_values("time").itertuples(index=False):
        units = stacks.setdefault((user, item), [])
        units[:] = units + [time] * quantity if quantity > 0 else units[:quantity]
    expected = {pair: (len(units), len(set(units)), max(units)) for pair, units in stacks.items() if units}
    pairs = read(log, {"data.weight_column": "quantity", "blend.repeats": True}).events["train"]
    edge_data = zip(
        pairs.edge_data["weights"].round(6), pairs.edge_data["counts"], pairs.edge_data["times"], strict=True
    )
    assert dict(zip(zip(*pairs.matrix.nonzero(), strict=True), edge_data, strict=True)) == expected
    assert disliked(read(log)) == set(stacks) - set(expected) != set()


def test_a_value_below_0_in_a_matrix_is_a_dislike():
    data = read(scipy.sparse.coo_array(([5, -3, 1, 0], ([0, 0, 1, 1], [0, 1, 1, 0]))))
    assert (pairs_of(data), disliked(data)) == ({(0, 0), (1, 1)}, {(0, 1)})
    assert data.dropped == {"value not above 0": 1, "dislike": 1}


def test_columns_that_only_have_the_name(cli, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("user,item,rating,qty\na,x,PG,some\na,y,R,\n")
    found = dgl_dgcnhn.inspect(log)
    assert found["interactions"] == 2 and set(found["reading"]["ignored"]) == {"rating", "qty"}
    log.write_text("user,item,rating\na,x,1\na,y,3000\n")
    assert "on no usual scale" in cli("inspect", log).err
    log.write_text("user,item,rating\na,x,1\na,y,5\na,z,great\n")
    cli("inspect", log, fails="'great'")
    log.write_text("user,item,quantity\na,x,1\na,x,-1\n")
    cli("inspect", log, fails="1 with returned or removed")


@pytest.fixture(scope="module")
def rated(timed_events, tmp_path_factory):
    """A log of ratings from 1 to 10, its dislikes, and a run of it. The user `grump` dislikes the popular items."""
    folder = tmp_path_factory.mktemp("rated")
    log = pd.read_csv(timed_events).drop_duplicates(["user", "item"])
    log["rating"] = np.random.default_rng(0).choice([1, 4, 7, 10], len(log), p=[0.1, 0.1, 0.4, 0.4])
    grump = pd.DataFrame({"user": "grump", "item": log["item"].value_counts().index[:5], "time": 0, "rating": 2})
    (log := pd.concat([log, grump])).to_csv(folder / "log.csv", index=False)
    dgl_dgcnhn.train(folder / "log.csv", folder / "run", settings=QUICK | {"blend.neighbours": 1})
    return folder, log, set(log.query("rating < 5.5")[["user", "item"]].itertuples(index=False, name=None))


def test_no_list_holds_what_its_user_has_rated_and_no_dislike_is_a_reason(cli, rated, tmp_path):
    folder, log, dislikes = rated
    recommender = dgl_dgcnhn.load(folder / "run")
    everything = {(user, item) for user in log["user"].unique() for item in recommender.items.to_pylist()}
    assert listed_pairs(recommender, k=999) == everything - set(zip(log["user"], log["item"], strict=True))
    rows = recommender.recommend(k=5, explain=True).to_pylist()
    reasons = {(row["user"], reason["item"]) for row in rows for reason in row["because"]}
    assert reasons and not reasons & dislikes
    recommender.export(tmp_path)
    users = pq.read_table(tmp_path / "users.parquet").to_pylist()
    barred = {(row["id"], item) for row in users for item in row["seen"] + row["hidden"]}
    assert barred == everything - listed_pairs(recommender, k=999)
    said = cli("inspect", folder / "log.csv").err
    assert "A rating under 5.5 is a dislike" in said and "data.min_rating" in said


def test_parts_keep_the_dislikes_and_train_says_what_it_trained_on(cli, rated, tmp_path):
    folder = rated[0]
    cli("partition", folder / "log.csv", "--parts", 1, "--out", tmp_path / "parts")
    out = cli("train", tmp_path / "parts", "--out", tmp_path / "run", *flags(QUICK | {"blend.neighbours": 1})).out
    assert "Trained on 81% of" in out.splitlines()[-1] and "data.test=0" in out.splitlines()[-1]
    assert_same_run(tmp_path / "run", folder / "run", 0)
    assert dgl_dgcnhn.load(tmp_path / "run").recommend() == dgl_dgcnhn.load(folder / "run").recommend()


def test_a_test_is_scored_without_the_dislikes_that_came_before_it_and_only_those(cli, rated, tmp_path):
    folder, log, _ = rated
    settings = QUICK | {"data.split": "time", "data.validation": 0}
    recommender = dgl_dgcnhn.train(folder / "log.csv", tmp_path / "run", settings=settings)
    cli("split", folder / "log.csv", "--out", tmp_path / "split", *flags(settings))
    train, test, known = (pd.read_parquet(tmp_path / f"split/{name}.parquet") for name in ("train", "test", "dislikes"))
    earlier = log.query(f"rating < 5.5 and time < {test['time'].min()}")
    earlier = earlier[earlier["item"].isin(recommender.items.to_pylist())]
    assert sorted(known.itertuples(index=False)) == sorted(earlier[["user", "item"]].itertuples(index=False))
    recalls = []
    for user, truth in test.groupby("user")["item"]:
        scores = recommender.score(user, recommender.items).to_pandas().set_index("item")["score"]
        eligible = scores.drop(pd.concat([train, known]).query("user == @user")["item"])
        recalls.append(truth.isin(eligible.nlargest(20).index).mean())
    assert recommender.metrics["test"]["recall@20"] == pytest.approx(np.mean(recalls))


def test_a_fresh_or_later_log_is_read_on_the_runs_scale(rated):
    recommender = dgl_dgcnhn.load(rated[0] / "run")
    first = recommender.recommend("u1", 3, explain=True).to_pylist()
    best, reason = first[0]["item"], first[0]["because"][0]["item"]
    fresh = pd.DataFrame({"user": "u1", "item": [best], "rating": [5]})  # alone, it would be a full five stars
    assert recommender.recommend("u1", 2, fresh=fresh)["item"].to_pylist() == [row["item"] for row in first[1:]]
    after = recommender.recommend("u1", 999, fresh=fresh.assign(item=reason), explain=True).to_pylist()
    assert reason not in json.dumps(after).replace('"', " ").split()
    shares = next(row["shares"] for row in after if row["item"] == best)
    assert shares["neighbours"] < first[0]["shares"]["neighbours"]
    assert shares["embeddings"] != first[0]["shares"]["embeddings"]
    later = pd.DataFrame({"user": "u1", "item": [best, first[1]["item"]], "rating": [5, 6]})
    assert dgl_dgcnhn.evaluate(rated[0] / "run", later)["pairs"] == 1
    assert recommender.score(fresh)["score"].to_pylist() == [pytest.approx(first[0]["score"])]


def test_with_repeats_a_returned_order_is_none_of_its_users_own(tmp_path):
    rows = [
        ("me", "a", 1),
        ("me", "a", -1),
        ("me", "b", 1),
        ("me", "c", 1),
        ("me", "c", 1),
        ("you", "a", 1),
        ("you", "d", 1),
    ]
    log = pd.DataFrame(rows, columns=["user", "item", "quantity"])
    recommender = dgl_dgcnhn.train(log, tmp_path, settings=QUICK | WHOLE | {"blend.repeats": True})
    assert recommender.recommend("me")["item"].to_pylist() == ["c", "b", "d"]
    returns = pd.DataFrame({"user": "me", "item": ["b", "c"], "quantity": -1})
    assert recommender.recommend("me", fresh=returns)["item"].to_pylist() == ["c", "d"]


def test_inspect_shows_the_split_that_fit_takes(cli, timed_events, fitted):
    found = dgl_dgcnhn.inspect(timed_events)
    by_time = dgl_dgcnhn.inspect(timed_events, settings={"data.split": "time"})
    assert found["fit"]["split"] == json.loads((fitted / "search/plan.json").read_text())["split"] == "time"
    assert found["fit"]["splits"] == by_time["splits"] and found["reading"]["ignored"] == []
    assert "split of fit        time: train" in cli("inspect", timed_events).out
