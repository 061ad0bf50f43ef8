"""A log of views, carts and purchases, of which only the purchases count."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from support import QUICK, QUICK_FIT

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.fit_split import read_for_fit
from dgl_dgcnhn.data.pairs import TARGET, TYPES
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.evaluation.next_event import later_sessions
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.to_target import links_to_target
from dgl_dgcnhn.trainer.validation.holdout import Holdout

CPU = torch.device("cpu")
COLUMNS = ["user", "item", "event_type", "timestamp"]
START = 1_700_000_000
DAY = 86_400


def funnel(days, seed=0):
    """A visit views two showpieces, which nobody buys, and an item of the user's taste. Half of those are carted, and
    bought 1 to 20 days later. A few more are bought unseen."""
    rng = np.random.default_rng(seed)
    rows = []
    for visit in range(30 * days):
        user = rng.integers(300)
        time = START + visit * DAY // 30
        item, unseen = (f"i{user % 5 + 5 * n}" for n in rng.integers(60, size=2))
        rows += [(f"u{user}", f"showpiece{n}", "view", time + n) for n in rng.integers(12, size=2)]
        rows.append((f"u{user}", item, "view", time + 20))
        if rng.random() < 0.5:
            rows.append((f"u{user}", item, "add_to_cart", time + 30))
            rows.append((f"u{user}", item, "purchase", time + rng.integers(DAY, 20 * DAY)))
        if rng.random() < 0.2:
            rows.append((f"u{user}", unseen, "purchase", time + 40))
    return pd.DataFrame(rows, columns=COLUMNS).sort_values("timestamp", ignore_index=True)


EVENTS = funnel(100)
PAST = EVENTS[EVENTS.timestamp < START + 90 * DAY]
LATER = EVENTS[EVENTS.timestamp.between(START + 90 * DAY, START + 100 * DAY)]


def pairs(events, *types):
    events = events[events.event_type.isin(types)] if types else events
    return set(zip(events.user, events.item, strict=True))


def listed(table):
    return set(zip(table["user"].to_pylist(), table["item"].to_pylist(), strict=True))


def named(dataset, matrix):
    users, items = (
        dataset.ids[ntype].take(x).to_pylist() for ntype, x in zip(dataset.ids, matrix.nonzero(), strict=True)
    )
    return set(zip(users, items, strict=True))


def recall(lists, wanted):
    wanted = pd.DataFrame(wanted, columns=["user", "item"]).assign(hit=[pair in lists for pair in wanted])
    return wanted.groupby("user")["hit"].mean().mean()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("target") / "run"
    dgl_dgcnhn.fit(PAST, path, trials=1, settings=QUICK_FIT)
    return path


@pytest.fixture(scope="module")
def shop(run):
    return dgl_dgcnhn.load(run)


def test_a_split_by_time_holds_out_purchases_and_trains_on_nothing_after_the_cut():
    dataset = read_dataset(PAST, DataConfig(split="time", target_event="purchase", validation=0))
    firsts = PAST[PAST.event_type == "purchase"].drop_duplicates(["user", "item"])
    held = firsts.tail(round(0.1 * len(firsts)))
    before = PAST[PAST.timestamp < held.timestamp.min()]
    assert named(dataset, dataset.test) == pairs(held)
    assert named(dataset, dataset.train) == pairs(before)
    assert named(dataset, dataset.pairs["train"].targets) == pairs(before, "purchase")
    assert dataset.pairs["train"].edge_values("cart_counts").sum() == np.sum(before.event_type == "add_to_cart")


@pytest.mark.parametrize("split", ["random", "leave_last"])
def test_a_held_out_purchase_takes_the_events_of_its_visit_along(split):
    rows = [
        (user, 10 * user + n, kind, START + DAY * n + seconds)
        for user in range(50)
        for n in range(4)
        for kind, seconds in (("view", -5 * DAY), ("cart", -60), ("purchase", 0), ("like", 9))
    ]
    dataset = read_dataset(pd.DataFrame(rows, columns=COLUMNS), DataConfig(split=split, target_event="purchase"))
    train = dataset.pairs["train"]
    held = train.among(dataset.valid + dataset.test)
    assert held.sum() == dataset.valid.nnz + dataset.test.nnz > 30
    assert [name for at, name in enumerate(TYPES) if train.has(at)[held].any()] == ["view"]


def test_without_times_a_purchase_is_held_out_alone_even_if_it_is_its_users_only_one():
    rows = [(user, user % 7, kind) for user in range(200) for kind in ("view", "buy")] + [(0, 1, "view")]
    dataset = read_dataset(pd.DataFrame(rows, columns=COLUMNS[:3]), DataConfig(target_event="purchase"))
    assert (dataset.train.nnz, dataset.valid.nnz, dataset.test.nnz) == (201, 18, 20)
    assert dataset.pairs["train"].has(TARGET).sum() == 162


def test_fit_finds_the_target_unless_there_is_nothing_else_or_it_is_told_not_to(cli, tmp_path):
    def target(events, stated=()):
        return read_for_fit(events, DataConfig(), stated).dataset.target

    assert target(PAST.replace("purchase", "Order Completed")) == "Order Completed"
    assert target(PAST[PAST.event_type == "purchase"]) is None
    assert target(PAST[PAST.event_type != "purchase"]) is None
    assert target(PAST[:400]) is None  # too few purchases
    assert read_for_fit(PAST, DataConfig(), ["data.split"]).dataset.has_times
    PAST.to_csv(log := tmp_path / "log.csv", index=False)
    assert "target of fit       'purchase'" in cli("inspect", log).out
    assert "target of fit" not in cli("inspect", log, "--set", "data.target_event=none").out
    cli("inspect", log, "--set", "data.target_event=signup", fails=["data.target_event=signup", "'add_to_cart'"])
    cli("train", log, "--out", tmp_path / "run", "--set", "blend.carted=1", fails="data.target_event")
    PAST.replace({"view": "1", "add_to_cart": "3", "purchase": "4"}).to_csv(log, index=False)
    assert "target of fit       '4'" in cli("inspect", log, "--set", "data.target_event=4").out


def test_links_to_the_target_are_cosines_between_the_users_of_two_types():
    dataset = read_dataset(PAST, DataConfig(target_event="purchase", validation=0, test=0))
    links = links_to_target(TrainingLog.of(dataset, CPU))

    def dense(kind):
        counts = pd.crosstab(*(PAST[PAST.event_type == kind][column] for column in ("user", "item")))
        return counts.reindex(dataset.ids["user"].to_pylist(), columns=dataset.ids["item"].to_pylist()).gt(0).to_numpy()

    carts, bought = (dense(kind).astype(float) for kind in ("add_to_cart", "purchase"))
    expected = carts.T @ bought / np.sqrt(np.outer(carts.sum(0) + 5, bought.sum(0) + 5))
    np.fill_diagonal(expected, 0)
    assert links["cart_to_target"].toarray() == pytest.approx(expected, abs=1e-6)


def test_the_baseline_lists_carts_then_views_and_no_purchase():
    kinds = {"a": ["view"], "b": ["view", "cart"], "c": ["cart", "purchase"], "d": ["view"]}
    rows = [("me", item, kind) for item in kinds for kind in kinds[item]] + [("you", x, "purchase") for x in "de"]
    dataset = read_dataset(
        pd.DataFrame(rows, columns=COLUMNS[:3]), DataConfig(target_event="buy", validation=0, test=0)
    )
    model = baselines.baseline(TrainingLog.of(dataset, CPU), baselines.BASELINES[baselines.OPEN].start)
    best = Holdout.of_dataset(dataset, dataset.train, [4], CPU).rank(model).lists[0]
    assert dataset.ids["item"].take(best.numpy()).to_pylist() == ["b", "d", "a", "e"]


def test_a_session_is_told_all_that_came_before_its_last_purchase_and_nothing_after():
    rows = [("old", item, "purchase", time) for time, item in enumerate("abcdefghijklmnopqr")]
    session = [("d", "purchase"), ("a", "view"), ("b", "cart"), ("b", "purchase"), ("c", "view")]
    rows += [("new", *event, 20 + time) for time, event in enumerate(session)]
    dataset = read_dataset(
        pd.DataFrame(rows, columns=COLUMNS), DataConfig(target_event="purchase", split="time", test=0)
    )
    holdout = later_sessions(dataset, dataset.training_on("train", "valid").events["train"], (1,), CPU)
    assert holdout.truth.indices.tolist() == [1]
    assert holdout.history.matrix.indices.tolist() == [0, 1, 3]
    assert holdout.history.has(TARGET).tolist() == [False, False, True]


def test_lists_hide_purchases_and_hold_open_carts_and_no_showpieces(shop):
    lists = listed(shop.recommend(k=10))
    assert not lists & pairs(PAST, "purchase")
    open_carts = pairs(PAST, "add_to_cart") - pairs(PAST, "purchase")
    assert len(lists & open_carts) > 0.95 * len(open_carts)
    assert not listed(shop.recommend(k=10, new_only=True)) & pairs(PAST)
    others = shop.trending(), shop.similar(["i0", "i7"]), shop.recommend("stranger", allow_unknown=True)
    for table in (shop.recommend(k=10), shop.recommend(k=10, new_only=True), *others):
        assert np.mean([item.startswith("showpiece") for item in table["item"].to_pylist()]) < 0.02
    user, item = min(open_carts)
    assert user in shop.audience(item, 5)["user"].to_pylist()
    assert user not in shop.audience(item, 300, new_only=True)["user"].to_pylist()


def test_a_catalogues_unsold_items_do_not_flood_the_lists_of_new_items(tmp_path):
    """The carts' weight puts the main lists' scores on a far larger scale than theirs."""
    items = pd.DataFrame({"item": [f"i{n}" for n in range(320)], "tag": [f"t{n % 5}" for n in range(320)]})
    users = pd.DataFrame({"user": [f"u{n}" for n in range(300)], "group": [f"g{n % 5}" for n in range(300)]})
    settings = QUICK_FIT | {"data.item_features": items, "data.user_features": users, "blend.repeats": True}
    lists = dgl_dgcnhn.fit(PAST, tmp_path, trials=1, settings=settings).recommend(new_only=True).to_pandas()
    assert (lists["source"] == "features").mean() < 0.2
    assert (
        lists["item"].str.extract(r"(\d+)")[0].astype(int) % 5 == lists["user"].str[1:].astype(int) % 5
    ).mean() > 0.8


def test_fresh_events_carry_their_types(shop):
    user = "u7"
    fresh, bought = sorted({f"i{2 + 5 * n}" for n in range(60)} - set(PAST[PAST.user == user].item))[:2]

    def rows(*events, **options):
        return {x["item"]: x for x in shop.recommend(user, 400, fresh={user: events}, **options).to_pylist()}

    carted = rows({"item": fresh, "type": "add_to_cart"}, {"item": bought, "type": "buy"}, explain=True)
    assert carted[fresh]["rank"] <= 3 and bought not in carted
    assert {key: carted[fresh]["because"][0][key] for key in ("item", "state")} == {
        "item": fresh,
        "state": "in your cart",
    }
    assert rows({"item": fresh, "type": "view"})[fresh]["rank"] > carted[fresh]["rank"]
    assert fresh not in rows(fresh)  # an event without a type is a purchase
    assert fresh not in rows({"item": fresh, "type": "view"}, new_only=True)
    assert shop.fold_in([{"item": fresh, "type": "add_to_cart"}], 1)["item"].to_pylist() == [fresh]
    lists = listed(shop.with_fresh(EVENTS).recommend(k=10))
    assert not lists & pairs(EVENTS, "purchase")


def test_evaluate_judges_purchases_alone_and_new_items_apart(run, shop):
    (found,) = (results := dgl_dgcnhn.evaluate(run, LATER))["runs"]
    wanted = pairs(LATER, "purchase") - pairs(PAST, "purchase")
    assert results["pairs"] == len(wanted) and results["best_baseline"] == baselines.OPEN
    assert found["recall@20"] == pytest.approx(recall(listed(shop.recommend()), sorted(wanted)))
    new_only = listed(shop.recommend(new_only=True))
    assert found["new_only"]["recall@20"] == pytest.approx(recall(new_only, sorted(wanted - pairs(PAST))))
    assert found["by_kind"]["reminded"]["pairs"] == len(wanted & pairs(PAST))
    assert "With --new-only" in found["verdict"] and "With --new-only" in shop.metrics["comparison"]["verdict"]
    assert dgl_dgcnhn.evaluate(run, LATER, next_event=True)["pairs"] == len({user for user, _ in wanted})
    with pytest.raises(dgl_dgcnhn.UserError, match=r"No event .* data\.target_event=purchase"):
        dgl_dgcnhn.evaluate(run, LATER[LATER.event_type == "view"])


def test_an_update_is_judged_on_purchases_and_learns_the_new_carts(run, tmp_path):
    dgl_dgcnhn.publish(run, tmp_path / "live")
    longer = pd.concat([PAST, LATER])
    record = dgl_dgcnhn.update(tmp_path / "live", longer)
    assert record["published"] and record["new_events"] == pytest.approx(len(LATER), abs=1)  # a repeat may precede them
    assert record["users"] <= LATER[LATER.event_type == "purchase"].user.nunique()
    lists = listed(dgl_dgcnhn.load(tmp_path / "live").recommend(k=10))
    open_carts = pairs(LATER, "add_to_cart") - pairs(longer, "purchase")
    assert not lists & pairs(longer, "purchase") and len(lists & open_carts) > 0.95 * len(open_carts)
    assert not dgl_dgcnhn.update(tmp_path / "live", longer)["published"]


def test_the_export_hides_what_the_lists_do(shop, tmp_path):
    shop.export(tmp_path)
    users = pq.read_table(tmp_path / "users.parquet").to_pylist()
    assert json.loads((tmp_path / "blend.json").read_text())["repeats"]
    assert {(row["id"], item) for row in users for item in row["hidden"]} == pairs(PAST, "purchase")


@pytest.mark.baselines
def test_parts_give_the_same_test_as_the_log(cli, tmp_path):
    PAST.to_parquet(log := tmp_path / "log.parquet")
    settings = {"data.target_event": "purchase", "data.split": "time"}
    cli("partition", log, "--parts", 2, "--out", tmp_path / "parts", *(f"--set={k}={v}" for k, v in settings.items()))
    of_log = dgl_dgcnhn.train(log, tmp_path / "a", settings=QUICK | settings).metrics
    of_parts = dgl_dgcnhn.train(tmp_path / "parts", tmp_path / "b", settings=QUICK).metrics
    assert of_parts["test"] == pytest.approx(of_log["test"], abs=1e-3)
    assert of_parts["comparison"]["new_only"]["test"] == pytest.approx(
        of_log["comparison"]["new_only"]["test"], abs=1e-2
    )
    dataset = read_dataset(log, DataConfig(split="time", target_event="purchase"))
    assert sum(kind["pairs"] for kind in of_log["by_kind"].values()) == dataset.test.nnz
