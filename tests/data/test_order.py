"""Each user's events keep their turn, from the file to the parts."""

import numpy as np
import pandas as pd
import pytest
from support import TESTS, pairs_of, sequences

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.summary import same_data
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.graph.partition import Partitioner, write_parts
from dgl_dgcnhn.trainer.parts import read_part

WHOLE = {"blend.followers": 1, "data.validation": 0, "data.test": 0, "data.ties": "file"}
LOG = pd.DataFrame({"user": list("abaabaa"), "item": list("zyxzxyw"), "time": [5, 9, 1, 5, 2, 5, 3]})


def read(log, settings=WHOLE):
    return read_dataset(log, make_config(settings).data)


def spelled(dataset, pairs):
    return ["".join(dataset.ids["item"].take(items).to_pylist()) for items in sequences(pairs)]


def test_times_give_the_order_and_equal_times_or_none_leave_the_files():
    timed, timeless = read(LOG), read(LOG.drop(columns="time"))
    assert spelled(timed, timed.aged()) == ["xwzzy", "xy"]
    assert spelled(timeless, timeless.aged()) == ["zxzyw", "yx"]
    assert read(LOG, {}).aged().order is None


def test_a_dislike_and_a_catalogues_new_items_leave_the_others_in_turn(tmp_path):
    (tmp_path / "items.csv").write_text("item,tags\na,t\nx,t\nxx,t\n")
    log = LOG.assign(rating=[5, 5, 5, 5, 5, 1, 5])
    dataset = read(log, WHOLE | {"data.item_features": str(tmp_path / "items.csv")})
    assert spelled(dataset, dataset.aged()) == ["xwzz", "xy"]


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("split", ["random", "time", "leave_last"])
def test_the_splits_add_up_to_each_whole_history_and_training_holds_no_held_out_event(split, repeats, tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {name: rng.integers(most, size=600) for name, most in (("user", 30), ("item", 40), ("time", 90))}
    )
    log = log.sort_values("time", kind="stable")
    config = make_config({"blend.followers": 1, "data.split": split, "blend.repeats": repeats}).data
    dataset = read_dataset(log, config)
    whole = log.sort_values("time", kind="stable").groupby("user")["item"].agg(list).tolist()
    assert sequences(dataset.training_on("test", "train", "valid").aged()) == whole
    trained = sequences(dataset.aged())
    assert [set(items) for items in trained] == [set(np.flatnonzero(row)) for row in dataset.train.toarray()]
    assert sum(map(len, trained)) < 550
    if split != "random":
        assert [items[: len(first)] for items, first in zip(whole, trained, strict=True)] == trained

    manifest = write_parts(Partitioner(dataset, 2, "balanced"), config, tmp_path / "parts")
    for part in (read_part(tmp_path / "parts", index, manifest) for index in range(2)):
        assert sequences(part.train_pairs()) == [trained[user] for user in part.nodes["user"].owned_ids]


def test_rows_in_another_order_are_other_data_only_where_the_order_counts():
    swapped = LOG.iloc[[5, 1, 2, 3, 4, 0, 6]]
    assert not same_data(read(LOG), read(swapped))
    unordered = {"blend.trend": 1, "data.validation": 0, "data.test": 0}
    assert same_data(read(LOG, unordered), read(swapped, unordered))


def visits():
    """Sixty visits of four clicks, in their true order. Each has one time."""
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.choice(200, 4, replace=False) for _ in range(60)])
    return pd.DataFrame({"user": np.arange(240) // 4 % 20, "item": items, "time": np.arange(240) // 4})


def histories(log):
    dataset = read(log, WHOLE | {"data.ties": "auto"})
    return [dataset.ids["item"].take(items).to_pylist() for items in sequences(dataset.aged())]


@pytest.mark.parametrize("by_user", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_ties_follow_the_direction_of_the_file(by_user, step):
    log = visits()
    exported = log[::step].sort_values("user", kind="stable") if by_user else log[::step]
    assert histories(exported) == log.groupby("user")["item"].agg(list).tolist()
    ties = dgl_dgcnhn.inspect(exported)["reading"]["ties"]
    assert ties["events"] == 240 and ("newest first" in ties["taken"]) == (step < 0)


@pytest.mark.parametrize("columns", [["user", "item", "time"], ["user", "item"]])
def test_ties_that_are_sorted_by_item_have_no_order(columns):
    log = visits()[columns]
    expected = histories(log.sort_values([*columns[2:], "item"]))
    assert histories(log.sort_values([*columns[2:], "item"], ascending=False)) == expected
    assert histories(log.sort_values("item", key=lambda items: items.astype(str))) == expected
    assert 0.4 < np.mean(np.concatenate([np.diff(items) > 0 for items in expected])) < 0.6


def test_the_last_item_of_a_sorted_basket_is_any_of_it(cli):
    path = TESTS / "misread/ties-sorted-by-item/log.csv"
    highest = pd.read_csv(path, dtype=str).groupby("customer_id")["article_id"].max()
    held_out = pairs_of(read(path, {"data.split": "leave_last"}), "test")
    assert len(held_out) == 200 and 8 < len(held_out & set(highest.items())) < 35  # one in ten
    said = cli("inspect", path).out
    assert "2,000 share their user and time" in said and "sorts them by item" in said


def test_a_column_of_steps_orders_a_tie_unless_it_starts_again_within_one():
    held_out = pairs_of(read(TESTS / "misread/day-and-offset/log.csv", {"data.split": "leave_last"}), "test")
    assert len(held_out) == 30 and all(item.endswith("part4") for _, item in held_out)
    log = visits()
    assert histories(log.assign(step=np.arange(240) % 2)) == log.groupby("user")["item"].agg(list).tolist()
