"""Times, event types and nested ids as trackers and databases export them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import QUICK, TESTS, listed_pairs, pairs_of, sequences

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.times import read_times
from dgl_dgcnhn.recommender.settings import make_config

MISREAD = TESTS / "misread"
WHOLE = {"data.test": 0, "data.validation": 0}
HOURS = pd.date_range("2024-03-13", periods=300, freq="h")
UNIX = np.arange(300) * 3600 + 1_710_288_000


def read(log, settings=None):
    return read_dataset(log, make_config(WHOLE | (settings or {})).data)


def seconds_of(times, **settings):
    return read_times(pa.chunked_array([times]), DataConfig(**settings), Reading()).seconds


@pytest.mark.parametrize(("name", "likes"), [("event-beside-type/log.jsonl", 90), ("label-zero/log.inter", 40)])
def test_rows_that_are_no_likes(name, likes):
    assert dgl_dgcnhn.inspect(MISREAD / name, settings={"blend.repeats": True})["interactions"] == likes


def test_stated_weights_find_the_column_that_has_their_types():
    settings = {"data.event_weights": "click:1,dislike:-1", "blend.repeats": True}
    assert dgl_dgcnhn.inspect(MISREAD / "event-beside-type/log.jsonl", settings=settings)["interactions"] == 90


def test_an_impression_is_no_like_and_bars_nothing(cli, tmp_path):
    log = pd.read_csv(path := MISREAD / "impressions-are-likes/log.csv", dtype=str)
    clicks = log.query("event_type == 'click'")
    for kind, rows in log.groupby("event_type"):
        (folder := tmp_path / f"event_type={kind}").mkdir()
        rows.drop(columns="event_type").to_parquet(folder / "part-0.parquet")
    for dataset in (read(path), read(tmp_path)):
        assert pairs_of(dataset) == set(zip(clicks["user_id"], clicks["item_id"], strict=True))
        assert dataset.dislikes is None and dataset.dropped["impression"] == len(log) - len(clicks)
    assert (
        f"'impression' {len(log) - len(clicks)} as impression, 'click' {len(clicks)} as view"
        in cli("inspect", path).out
    )


def test_a_flag_of_purchases_alone_is_asked_about(cli, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,purchased\na,x,0\na,y,1\n")
    cli("inspect", tmp_path / "log.csv", fails=["data.flag_columns=purchased", "data.flag_columns=[]"])


def test_a_refund_bars_its_item_in_the_log_and_in_a_request(tmp_path):
    settings = QUICK | WHOLE | {"blend.repeats": True}
    model = dgl_dgcnhn.train(MISREAD / "refund-after-view/log.csv", tmp_path, settings=settings)
    listed = listed_pairs(model, "z", 999)
    assert ("z", "105") in listed and ("z", "101") not in listed
    fresh = {"z": [{"item": "105", "type": "refund"}]}
    assert "105" not in model.recommend("z", 999, fresh=fresh)["item"].to_pylist()


@pytest.mark.parametrize("types", [["view", "buy", "buy", "meh", "share"], [1, 2, 2, 3, 4]])
def test_the_weights_of_types_and_amounts_multiply(types):
    log = pd.DataFrame({"user": "a", "item": list("xxyzw"), "action": types, "n": [None, 2, 3, 1, 1]})
    weights = dict(zip((types[0], types[1], types[3]), (1, 5, -1), strict=True))
    for column, expected in (("n", [11, 15]), ("action", [6, 5])):
        dataset = read(log, {"data.event_weights": weights, "data.weight_column": column})
        assert dataset.events["train"].edge_data["weights"].tolist() == expected


@pytest.mark.parametrize(
    ("times", "strays"),
    [
        (UNIX.tolist(), [0, -1, 2**31 - 1, 253402300799, -62135596800, 9999999999999]),
        ((UNIX * 1000).tolist(), [0, 2**31 - 1, 2**63 - 1]),
        (UNIX.astype(str).tolist(), ["0", "inf", "1e30"]),
        (list(HOURS.astype(str)), ["9999-12-31 23:59:59", "0001-01-01", "1970-01-01", "2099-12-31", "infinity", "0"]),
        (list(HOURS.strftime("%m/%d/%Y %I:%M %p")), ["1/1/0001 12:00:00 AM", "12/31/9999", "12/30/1899", "1/0/1900"]),
        ((UNIX / 86400 + 25569).round(6).tolist(), [0, 2958465]),
        (HOURS.strftime("%Y%m%d%H%M").astype(int).tolist(), [0, 999912312359, 190001010000]),
        (list(HOURS.to_pydatetime()), [pd.Timestamp(x).to_pydatetime() for x in ("0001-01-01", "9999-12-31")]),
    ],
)
def test_a_stray_time_is_missing_and_leaves_the_others_alone(times, strays):
    assert seconds_of(times).tolist() == UNIX.tolist()
    for stray in strays:
        for count in (1, 10):
            np.testing.assert_array_equal(seconds_of([stray] * count + times), [np.nan] * count + UNIX.tolist())


def test_a_stated_format_has_strays_too():
    found = seconds_of(
        ["31/12/9999 00:00", "01/01/0001 00:00", *HOURS.strftime("%d/%m/%Y %H:%M")], time_format="%d/%m/%Y %H:%M"
    )
    np.testing.assert_array_equal(found, [np.nan, np.nan, *UNIX])


@pytest.mark.parametrize(
    "times", [np.arange(0, 73_000, 7), np.arange(0, 2_600_000_000, 10**6), np.r_[UNIX - 9 * 10**8 // 3, UNIX]]
)
def test_counters_and_logs_with_a_long_pause_lose_nothing(times):
    assert seconds_of(times).tolist() == times.tolist()


def test_fit_keeps_the_times_beside_a_stray_and_refuses_those_that_it_cant_read(cli, timed_events, tmp_path):
    log = pd.read_csv(timed_events)
    log["time"] = (HOURS[0] + pd.to_timedelta(log["time"], unit="m")).astype(str)
    log.loc[:2, "time"] = "0001-01-01 00:00:00"
    found = dgl_dgcnhn.inspect(log)
    assert found["fit"]["split"] == "time" and ": 3, such as '0001" in found["reading"]["warnings"][0]
    log.loc[0, "time"] = "soon"
    log.to_csv(path := tmp_path / "log.csv")
    cli("fit", path, "--out", tmp_path / "run", fails=["'soon'", "data.time_column=none"])
    assert "It would be refused. The time 'soon'" in cli("inspect", path).out
    assert dgl_dgcnhn.inspect(path, settings={"data.time_column": "none"})["fit"]["split"] == "random"


def test_day_numbers_make_the_baskets_of_their_dates():
    log = pd.read_csv(path := MISREAD / "serial-dates/log.csv", dtype={"user_id": str})
    dated = log.assign(time=pd.to_datetime(log["time"], unit="D", origin="1899-12-30"))
    found, expected = (read(each, {"data.split": "time"}).baskets["train"] for each in (path, dated))
    assert (found != expected).nnz == 0 and found.sum(1).max() == 2


def test_a_time_of_2037_hides_no_later_event(tmp_path):
    settings = QUICK | WHOLE | {"data.split": "time", "blend.repeats": True}
    dgl_dgcnhn.train(MISREAD / "one-future-time/log.csv", tmp_path, settings=settings)
    assert dgl_dgcnhn.evaluate(tmp_path, MISREAD / "one-future-time/later.csv", minutes=1e-3)["seen_events"] == 0


@pytest.mark.parametrize("form", ["jsonl", "parquet", "table", "frame"])
def test_nested_ids_and_orders_that_list_their_items(form, tmp_path):
    records = [
        {"userId": "a", "type": "track", "event": "Product Viewed", "properties": {"product_id": "x"}},
        {"userId": "a", "type": "track", "event": "Order Completed"},
        {"userId": "b", "type": "track", "event": "Product List Viewed"},
        {"userId": "b", "type": "track", "event": "Product Viewed", "properties": {"product_id": "w"}},
    ]
    for record in records[1:3]:
        record["properties"] = {"products": [{"product_id": "y", "n": 2}, {"product_id": "z", "n": 3}]}
    (tmp_path / "jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "parquet")
    data = {"table": pa.Table.from_pylist(records), "frame": pd.DataFrame(records)}.get(form, tmp_path / form)
    assert pairs_of(read(data)) == {("a", "x"), ("a", "y"), ("a", "z"), ("b", "w")}
    named = read(
        data, {"data.item_column": "properties.products.product_id", "data.weight_column": "properties.products.n"}
    )
    assert named.events["train"].edge_data["weights"].tolist() == [2, 3]


def test_nested_ids_by_their_names():
    path = MISREAD / "nested-event-properties/log.jsonl"
    expected = {(x["distinct_id"], x["product_id"]) for x in pd.read_json(path, lines=True)["properties"]}
    named = {"data.user_column": "properties.distinct_id", "data.item_column": "properties.product_id"}
    assert pairs_of(read(path)) == pairs_of(read(path, named | {"data.split": "time"})) == expected


@pytest.mark.parametrize("spell", [list, str, lambda x: " ".join(map(str, x)), lambda x: "|".join(map(str, [*x, 0]))])
def test_a_list_of_earlier_items_counts_once(spell):
    rows = [("a", [5, 6], 7), ("a", [5], 6), ("b", [7, 5, 9], 8)]
    log = pd.DataFrame(
        [(user, spell(earlier), item) for user, earlier, item in rows], columns=["user", "history", "item"]
    )
    dataset = read(log.assign(time=[2, 1, 1]), {"blend.followers": 1})
    assert [dataset.ids["item"].take(x).to_pylist() for x in sequences(dataset.aged())] == [[5, 6, 7], [7, 5, 9, 8]]


def test_a_graph_in_which_no_two_items_share_a_user_is_refused(cli):
    path = MISREAD / "history-column/log.inter"
    assert dgl_dgcnhn.inspect(path)["interactions"] == 240
    cli("inspect", path, "--set", "data.history_column=none", fails=["item_id_list", "data.history_column"])


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", None])
def test_a_date_of_birth_is_a_number(form, tmp_path):
    users, new = (pd.read_csv(MISREAD / f"birth-dates/{x}.csv", parse_dates=["birth_date"]) for x in ("users", "new"))
    for table in (users, new) if form else ():
        table["birth_date"] = table["birth_date"].dt.strftime(form)
    settings = QUICK | WHOLE | {"data.user_features": users, "train.epochs": 1}
    lists = dgl_dgcnhn.train(MISREAD / "birth-dates/log.csv", tmp_path, settings=settings).recommend(
        k=4, attributes=new
    )
    assert {(row["user"], row["item"][:3]) for row in lists.to_pylist()} == {("old", "jaz"), ("young", "rap")}
