"""A shop's lists and rules, against plain Python over all scores."""

import gc
import json
import random
import sys
import weakref
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from support import QUICK, QUICK_FIT

import dgl_dgcnhn
from dgl_dgcnhn import UserError
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.terms.baskets import count_shared
from dgl_dgcnhn.trainer.validation.holdout import Holdout

WHOLE = QUICK | {"data.validation": 0, "data.test": 0}


@pytest.fixture(scope="module")
def today():
    """Items 3 and 4 are no longer on offer."""
    rng = random.Random(0)
    rows = [
        (
            f"i{n}",
            rng.choice([None, *range(1, 9)]),
            "|".join(rng.sample("abcdef", rng.randint(0, 2))),
            f"2024-01-{n % 9 + 1:02}",
        )
        for n in range(120)
        if n not in (3, 4)
    ]
    return pd.DataFrame(rows, columns=["item", "price", "shelf", "since"])


@pytest.fixture(scope="module")
def model(shop_run):
    return dgl_dgcnhn.load(shop_run)


LISTS = {
    "a user": lambda model, **x: model.recommend("u3", **x),
    "a cold one": lambda model, **x: model.recommend("nobody", **x),
    "one of several": lambda model, **x: (t := model.recommend(["nobody", "u1", "u3"], **x)).filter(
        np.array(t["user"]) == "u3"
    ),
    "a session": lambda model, **x: model.fold_in(["i5", "i9"], **x),
    "similar": lambda model, **x: model.similar("i5", **x),
    "together": lambda model, **x: model.together(["i5", "i9"], **x),
    "trending": lambda model, **x: model.trending(**x),
}


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize(
    ("where", "keeps", "boost", "most"),
    [
        ([], lambda row: True, 0, None),
        (["price<=5", "shelf!=b"], lambda row: row.price <= 5 and "b" not in row.shelf, 0, None),
        (["Price > 2", "price\u22647"], lambda row: 2 < row.price <= 7, -0.5, None),
        (
            ["shelf=a", "shelf=B", "since>=2024-01-04"],
            lambda x: set(x.shelf) & set("ab") and x.since >= "2024-01-04",
            0,
            4,
        ),
        ("price!=1", lambda row: row.price != 1, 1.5, 1),
    ],
)
def test_every_list_obeys_every_rule_on_every_page(model, today, kind, where, keeps, boost, most):
    plain = {row["item"]: row["score"] for row in LISTS[kind](model, k=999).to_pylist()}
    shelves = {row.item: set(row.shelf.split("|")) - {""} for row in today.itertuples() if keeps(row)}
    rules = {"where": where, "boost": {"shelf=a": boost} if boost else None, "at_most": most and f"shelf={most}"}
    pages = [LISTS[kind](model, k=9, offset=offset, catalogue=today, **rules).to_pylist() for offset in (0, 9, 18, 500)]
    found = [row for page in pages for row in page]
    scores = {row["item"]: row["score"] for row in found}
    assert [row["rank"] for row in found] == list(range(1, len(scores) + 1)) and scores.keys() <= shelves.keys()
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    # One amount, of the boost's sign, is added to the items of that shelf and to no others.
    lift = next((scores[x] - plain[x] for x in scores if "a" in shelves[x]), None)
    assert lift is None or np.sign(round(lift, 5)) == np.sign(boost)
    lifted = {x: plain[x] + ("a" in shelves[x] and (-np.inf if lift is None else lift)) for x in plain.keys() & shelves}
    assert scores == pytest.approx({x: lifted[x] for x in scores}, abs=1e-4)
    assert max(Counter(shelf for x in scores for shelf in shelves[x]).values()) <= (most or 27)
    # An item that is missing comes after the last page, or better ones have filled one of its shelves.
    for item in lifted.keys() - scores:
        better = [x for x in scores if scores[x] >= lifted[item] - 1e-4]
        assert len(better) == 27 or any(sum(shelf in shelves[x] for x in better) == most for shelf in shelves[item])


def test_a_boost_of_one_lifts_an_item_from_the_hundredth_place_to_the_tenth(model, today):
    plain = model.recommend("u3", k=100).to_pylist()
    marked = today.assign(special=today["item"] == plain[99]["item"]).astype({"special": int})
    lifted = model.recommend("u3", k=11, catalogue=marked, boost="special=1:1").to_pylist()
    assert {row["item"]: row["score"] for row in lifted}[plain[99]["item"]] == pytest.approx(plain[9]["score"])


def test_similar_items_by_vectors_alone_have_their_cosines(run):
    model = dgl_dgcnhn.load(run)
    vectors = FinishedRun(run).model.embeddings.items.embedding.take(np.arange(len(model.items))).astype(float)
    vectors = dict(zip(model.items.to_pylist(), vectors / np.linalg.norm(vectors, axis=1, keepdims=True), strict=True))
    cosines = {item: vector @ vectors["i5"] for item, vector in vectors.items() if item != "i5"}
    found = model.similar("i5", 5).to_pydict()
    assert found["item"] == sorted(cosines, key=cosines.get, reverse=True)[:5]
    assert found["score"] == pytest.approx([cosines[item] for item in found["item"]], abs=1e-5)


def test_a_boost_means_the_same_at_any_scale_and_is_explained(shop, today, tmp_path):
    lists = []
    for scale in (1, 64):
        model = dgl_dgcnhn.train(shop.log, tmp_path / str(scale), settings=WHOLE | {"blend.embeddings": scale})
        lists.append(model.recommend("u3", catalogue=today, boost="shelf=a:0.3", explain=True).to_pylist())
    assert [row["item"] for row in lists[0]] == [row["item"] for row in lists[1]]
    assert [sum(row["shares"].values()) for row in lists[0]] == pytest.approx(
        [row["score"] for row in lists[0]], abs=1e-5
    )
    assert len({row["shares"]["boost"] for row in lists[0]}) == 2


def test_the_commands_and_their_refusals(cli, model, shop_run, today, tmp_path):
    today.to_csv(path := tmp_path / "today.csv")
    rules = "--catalogue", path, "--where", "tags=red", "--at-most", "shelf=1", "--boost", "price<3:2", "--offset", 1
    options = {"catalogue": path, "where": "tags=red", "at_most": {"shelf": 1}, "boost": "price<3:2", "offset": 1}
    for arguments, table in (
        (["together", shop_run, "--item", "i5", "i9", *rules], model.together(["i5", "i9"], **options)),
        (["recommend", shop_run, *rules], model.trending(**options)),
        (["audience", shop_run, "--item", "i5", "i9", "--offset", 2], model.audience(["i5", "i9"], offset=2)),
    ):
        header, *lines = cli(*arguments).out.splitlines()
        assert header.split(",") == table.column_names and lines
        column = table.column_names.index("score") - 1
        assert [line.split(",")[column] for line in lines] == table[column].to_pylist()
    for option, value, words in (
        ("--where", "shelf<c", "numbers"),
        ("--where", "price=>3", "price<=5"),
        ("--where", "price~=3", "Can't read"),
        ("--at-most", "shelf", "category=2"),
        ("--at-most", "shelf=0.5", "whole number"),
        ("--boost", "shelf=a", "category=bag:1"),
        ("--boost", "shelf=a:nan", "category=bag:1"),
        ("--offset", "-1", "first page"),
    ):
        cli("recommend", shop_run, "--catalogue", path, option, value, fails=words)
    strangers = model.recommend("nobody", 3)["item"].to_pylist()
    lines = cli("together", shop_run, "--item", "nothing", "-k", 3).out.splitlines()[1:]
    assert [line.split(",")[1::2] for line in lines] == [[item, "popular"] for item in strangers]
    with pytest.raises(UserError, match="shares no item"):
        model.with_catalogue(today.assign(item="x" + today["item"]))


def orders():
    """Each customer buys pairs of an even item and the next, in orders an hour apart."""
    rng = random.Random(0)
    rows = [
        (user, 2 * pair + part, f"o{user}-{order}", 1_700_000_000 + 3600 * order + 60 * part)
        for user in range(60)
        for order, pair in enumerate(rng.sample(range(10), 9))
        for part in (0, 1)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "Order ID", "time"])


@pytest.mark.parametrize(("without", "settings"), [("time", {}), ("Order ID", {"data.split": "time"})])
def test_what_is_bought_together_follows_the_baskets_and_not_the_users(tmp_path, without, settings):
    model = dgl_dgcnhn.train(orders().drop(columns=without), tmp_path, settings=WHOLE | settings)
    assert [model.together(item, 1)["item"][0].as_py() for item in range(20)] == [item ^ 1 for item in range(20)]
    basket = model.together([0, 3, 0], 99)["item"].to_pylist()
    assert set(basket[:2]) == {1, 2} and len(basket) == 18
    assert model.similar(range(20), 1)["item"].to_pylist() == [item ^ 1 for item in range(20)]


def test_shared_baskets_are_counted_as_dense_algebra_does():
    baskets = read_dataset(orders(), DataConfig(split="time", validation=0, test=0)).baskets["train"]
    dense = baskets.toarray().astype(float)
    assert dense.shape == (540, 20) and set(dense.sum(1)) == {2}
    weights = 0.5 ** ((1 - np.arange(1, 541) / 540) / 0.3)
    shared = dense.T @ (dense * (weights / weights.mean())[:, None])
    own = shared.diagonal() + 10
    expected = shared * (1 - np.eye(20)) / own[:, None] ** 0.75 / own**0.25
    assert count_shared(5, baskets, np.arange(20)).toarray() == pytest.approx(expected, rel=1e-4)


def test_an_audience_is_of_the_users_for_whom_the_item_stands_out(shop, tmp_path):
    log = pd.read_csv(shop.log)
    heavy = pd.DataFrame(
        [(f"heavy{n}", f"i{item}") for n in range(20) for item in range(8, 100)], columns=["user", "item"]
    )
    settings = WHOLE | {"blend.neighbours": 5, "train.epochs": 8}
    model = dgl_dgcnhn.train(pd.concat([log[["user", "item"]], heavy]), tmp_path, settings=settings)
    audiences = model.audience(["i0", "i1", "i2"], 15).to_pandas()
    assert not len(audiences.merge(log, left_on=["query", "user"], right_on=["item", "user"]))
    keeps_to_its_colour = [
        user[0] == "u" and int(user[1:]) % 4 == int(item[1:]) for item, user in audiences[["query", "user"]].values
    ]
    assert np.mean(keeps_to_its_colour) > 0.85


def test_new_items_have_weights_of_their_own(shop, tmp_path):
    weights = {"blend.embeddings": 0.5, "blend.neighbours": 3, "blend.popularity": -0.2}
    apart = dgl_dgcnhn.train(shop.log, tmp_path / "a", settings=WHOLE | {"blend.repeats": True} | weights)
    new_only = ",".join(f"{key.removeprefix('blend.')}:{value}" for key, value in weights.items())
    both = dgl_dgcnhn.train(
        shop.log, tmp_path / "b", settings=WHOLE | {"blend.repeats": True, "blend.new_only": new_only}
    )
    assert both.recommend(new_only=True) == apart.recommend(new_only=True) and both.recommend() != apart.recommend()
    with pytest.raises(UserError, match="no weight 'ridge'"):
        dgl_dgcnhn.inspect(shop.log, settings={"blend.new_only": "ridge:1"})


def test_fit_chooses_those_weights_on_the_pairs_that_are_new(shop, tmp_path, monkeypatch):
    seen = []
    users = Holdout.users
    monkeypatch.setattr(Holdout, "users", lambda self, *x: seen.append(self) or users(self, *x))
    dgl_dgcnhn.fit(shop.log, tmp_path, trials=1, settings=QUICK_FIT | {"blend.repeats": True})
    chosen = json.loads((tmp_path / "search/plan.json").read_text())["chosen"]
    assert "own" not in chosen["blend.new_only"] and any(chosen["blend.new_only"].values())
    (holdout,) = (each for each in seen if not each.repeats)
    assert holdout.truth.nnz and not holdout.truth.multiply(holdout.history.matrix).nnz


def test_a_standing_log_comes_before_a_requests_events_and_skips_what_was_trained_on(ordered_run, shop):
    model = dgl_dgcnhn.load(ordered_run)
    known = pd.read_csv(shop.log).query("time < 4000")
    since = pd.DataFrame(
        {"user": ["u1", "new", "u1"], "item": ["i8", "i2", "i6"], "time": [7002, 7001, 7000], "amount": 1}
    )
    standing = model.with_fresh(pd.concat([known, since]))
    assert standing.recommend(["u1", "new", "u2"]) == model.recommend(["u1", "new", "u2"], fresh=since)
    later = since[:1].assign(item="i9", time=7003)
    found, expected = standing.recommend("u1", fresh=later), model.recommend("u1", fresh=pd.concat([since, later]))
    assert found["item"] == expected["item"] != standing.recommend("u1")["item"]
    assert torch.allclose(*(torch.tensor(each["score"].to_numpy()) for each in (found, expected)))


def test_a_notebook_shows_progress_and_the_verdict(fitted, events, tmp_path, monkeypatch, capsys):
    model = dgl_dgcnhn.load(fitted)
    assert model.metrics["comparison"]["verdict"] in repr(model) and "Recall@20 is" in model._repr_html_()
    dgl_dgcnhn.train(events, tmp_path / "script", settings=QUICK)
    assert not capsys.readouterr().err
    kernel = type("Shell", (), {"kernel": None})()
    monkeypatch.setitem(sys.modules, "IPython", type("IPython", (), {"get_ipython": lambda: kernel}))
    dgl_dgcnhn.train(events, tmp_path / "notebook", settings=QUICK)
    assert "epoch 2: loss" in (shown := capsys.readouterr().err) and "\rtraining" in shown


def test_a_model_that_has_answered_is_freed_without_a_collection(shop_run, today):
    model = dgl_dgcnhn.load(shop_run, preload=True).with_catalogue(today)
    model.recommend("u1", where="price<3", at_most="shelf=1", boost="shelf=a:1")
    model.audience("i1")
    alive = weakref.ref(model._model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_one_huge_order_costs_no_more_links_than_one_of_a_thousand_lines():
    links = count_shared(10**6, csr_array(np.ones((1, 3000), bool)), np.arange(3000))
    assert links.nnz == 1000 * 999
