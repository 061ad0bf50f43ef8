"""Times, repeats and weights on their way into the splits."""

import json

import pyarrow as pa
import pytest
from support import flags

from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.settings import make_config

# In the order of time, from 0. The first events of the pairs are at 0, 1, 3, 6 and 8.
LOG = ["ax", "by", "ax", "ay", "ax", "by", "bx", "ax", "az", "by"]
TABLE = pa.table({"user": [u for u, _ in LOG], "item": [i for _, i in LOG], "time": range(10), "n": range(10)})


def read(data=TABLE, **settings):
    return read_dataset(data, make_config({key.replace("_", ".", 1): value for key, value in settings.items()}).data)


def marked(dataset, pairs, name):
    users, items = (
        dataset.ids[t].take(x).to_pylist() for t, x in zip(("user", "item"), pairs.matrix.nonzero(), strict=True)
    )
    return {
        user + item: value for user, item, value in zip(users, items, pairs.edge_values(name).tolist(), strict=True)
    }


def test_a_pair_is_split_by_its_first_event_and_knows_nothing_of_those_after_the_cut():
    data = read(data_split="time", data_test=0.2, data_validation=0.25, data_weight_column="n")
    assert marked(data, data.aged(), "counts") == {"ax": 3, "ay": 1, "by": 2}
    assert marked(data, data.aged(), "weights") == {"ax": 0 + 2 + 4, "ay": 3, "by": 1 + 5}
    assert marked(data, data.aged(), "ages") == pytest.approx({"by": 0, "ax": 1 / 3, "ay": 2 / 3})
    assert [list(marked(data, data.pairs[split], "counts")) for split in ("valid", "test")] == [["bx"], ["az"]]
    known = data.training_on("train", "valid")
    assert marked(known, known.aged(), "counts") == {"ax": 4, "ay": 1, "bx": 1, "by": 2}


def test_a_users_repeats_after_its_own_last_item_are_held_back_too():
    data = read(data_split="leave_last", data_validation=0)
    assert marked(data, data.aged(), "counts") == {"ax": 4, "ay": 1, "by": 2}


@pytest.mark.parametrize("split", ["time", "leave_last"])
def test_with_repeats_each_event_is_split(split):
    data = read(data_split=split, data_test=0.2, data_validation=0.25, blend_repeats=True)
    found = [marked(data, data.pairs[name], "counts") for name in ("train", "valid", "test")]
    assert found == [{"ax": 3, "ay": 1, "by": 2}, {"ax": 1, "bx": 1}, {"az": 1, "by": 1}] and not data.dropped


def test_with_repeats_a_random_split_draws_events_and_still_reads_the_times(shop):
    data = read(shop.log, blend_repeats=True)
    assert data.summary()["events"] == {"train": 4050, "valid": 450, "test": 500} and data.has_times
    assert data.train.multiply(data.test).nnz > 100


def test_a_written_split_keeps_repeats_and_weights(cli, shop, tmp_path):
    settings = {"data.split": "time", "blend.repeats": True}
    cli("split", shop.log, "--out", tmp_path, *flags(settings | {"data.weight_column": "amount"}))
    original, written = (
        read(data, **settings, data_weight_column=name) for data, name in ((shop.log, "amount"), (tmp_path, "weight"))
    )
    assert written.fingerprint == original.fingerprint and written.event_digest == original.event_digest
    assert written.summary() == original.summary() | {"given_splits": ["valid", "test"]}


def test_inspect_gives_the_share_of_repeats_and_suggests_the_setting(cli, events, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in LOG))
    result = cli("inspect", tmp_path / "log.csv", "--json")
    assert json.loads(result.out)["repeat_share"] == 0.5 and "50% of the events" in result.err
    assert "blend.repeats=true" in result.err
    assert "blend.repeats=true" not in cli("inspect", tmp_path / "log.csv", "--set", "blend.repeats=true").err


def test_weights_that_are_missing_or_negative_are_dropped_and_counted(tmp_path):
    weights = ["2", "-1", "NA", "", "nan", "-", "NULL", '"1,5"', "0", " 3 "]
    (tmp_path / "log.csv").write_text("user,item,n\n" + "".join(f"a,{n},{x}\n" for n, x in enumerate(weights)))
    data = read(tmp_path / "log.csv", data_weight_column="n", data_test=0, data_validation=0)
    assert marked(data, data.aged(), "weights") == {"a0": 2, "a7": 1.5, "a8": 0, "a9": 3}
    assert data.dropped == {"missing weight": 5, "return, removal or skip": 1}


@pytest.mark.parametrize("mapping", ["view:1,cart:3", "view=1, cart=3", "{view: 1, cart: 3}", {"view": 1, "cart": 3}])
def test_event_types_get_their_weights(mapping):
    log = pa.table({"user": list("aaaa"), "item": list("xxyz"), "event_type": ["view", "Cart", "view", "share"]})
    data = read(log, data_event_weights=mapping, data_test=0, data_validation=0)
    assert marked(data, data.aged(), "weights") == {"ax": 4, "ay": 1}
    assert data.dropped == {"type not in data.event_weights": 1, "repeated pair": 1}


def test_weights_that_cant_be_read(cli, shop, tmp_path):
    cli("inspect", shop.log, "--set", "data.weight_column=plays", fails=["'plays'", "'amount'"])
    cli("inspect", shop.log, "--set", "data.weight_column=user", fails="is no number")
    cli("inspect", shop.log, "--set", "data.event_weights=view", fails="view:1,cart:3")
    (tmp_path / "config.yaml").write_text("data:\n  event_weights: {view: much}\n")
    cli("inspect", shop.log, "--config", tmp_path / "config.yaml", fails="data.event_weights can't be 'much'")
