"""Ordinary inputs that are easy to misread. They follow the layouts of public data sets and common tools."""

import json
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
from support import QUICK, TESTS, execute, flags, pairs_of

import dgl_dgcnhn
from dgl_dgcnhn import UserError
from dgl_dgcnhn.data import ids, sources, values
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

MISREAD = TESTS / "misread"
BY_TIME = {"split": "time", "validation": 0}
WHOLE = QUICK | {"data.test": 0, "data.validation": 0, "train.epochs": 1}


def read(path, **settings):
    return read_dataset(path, DataConfig(**{"validation": 0} | settings))


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(contents))


@pytest.mark.parametrize(
    ("name", "sizes"), [("named-splits", (3, 3)), ("ignored-test", (3, 3)), ("recbole-splits", (2, 1))]
)
def test_given_splits_stay_as_given(name, sizes):
    dataset = read(MISREAD / name)
    assert (dataset.train.nnz, dataset.test.nnz) == sizes and ("a", "3") in pairs_of(dataset, "test")


@pytest.mark.parametrize(
    "names",
    [
        "TrainSet.csv ValidSet.csv TestSet.csv",
        "training.csv dev.csv holdout.csv",
        "test_shop_train.csv test_shop_val.csv test_shop_test.csv",
        "data/train-00000-of-00002.csv,data/train-00001-of-00002.csv data/val-0-of-1.csv data/test-0-of-1.csv",
        "train/1.csv,train/2.csv valid/1.csv test/1.csv",
        "day=1/split=train/a.csv,day=2/split=train/a.csv day=2/split=valid/a.csv day=2/split=test/a.csv",
        "u1.base u1.valid u1.test",
    ],
)
def test_other_names_of_splits(tmp_path, names):
    expected = [{("u", name) for name in group.split(",")} for group in names.split()]
    write(tmp_path, {name: f"user,item\nu,{name}\n" for group in expected for _, name in group} | {"train.py": "pass"})
    assert [pairs_of(read_dataset(tmp_path, DataConfig()), split) for split in ("train", "valid", "test")] == expected


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("events.csv events_test.csv", "no train file"),
        ("fold1_train.csv fold2_train.csv", "holds both"),
        ("a.txt b.txt", "Name the file"),
    ],
)
def test_folders_with_two_readings_are_refused(cli, tmp_path, names, words):
    write(tmp_path, dict.fromkeys(names.split(), "user,item\na,b\n"))
    cli("inspect", tmp_path, fails=words)


@pytest.mark.parametrize("names", ["group=test/a.csv group=control/a.csv", "000000_0 000001_0", "dev-1.csv prod-1.csv"])
def test_parts_of_one_table_are_pooled(tmp_path, names):
    write(tmp_path, {name: f"user,item\nu,{name}\n" for name in names.split()})
    assert read(tmp_path, test=0).train.nnz == 2


def test_inspect_shows_what_it_decided_and_train_a_short_form(cli, tmp_path):
    rows = "when,SKU,Customer ID\n1,s1,c1\n2,s2,c2\n"
    write(tmp_path / "data", dict.fromkeys(["train.csv", "train_old.csv", "README.md", "_SUCCESS"], rows))
    reading = json.loads(cli("inspect", tmp_path / "data", "--json").out)["reading"]
    assert (reading["files"], reading["skipped"]) == ({"train": ["train.csv"]}, ["README.md", "train_old.csv"])
    assert (reading["columns"], reading["ignored"]) == ({"user": ["Customer ID"], "item": ["SKU"]}, ["when"])
    text = " ".join(cli("inspect", tmp_path / "data").out.split())
    assert "skipped files README.md, train_old.csv" in text and "some item ids 's1', 's2'" in text
    for command in ("train", "fit"):
        err = cli(command, tmp_path / "data", "--out", tmp_path / command, *flags(WHOLE)).err
        assert "Read train.csv as train: user from 'Customer ID', such as 'c1'; item from 'SKU'" in err
        assert err.count("not read: train_old.csv.") == 1


def test_files_without_a_header(cli, tmp_path):
    cli("inspect", MISREAD / "amazon2018.csv", fails="data.columns=item,user,rating,timestamp")
    assert read(MISREAD / "amazon2018.csv", columns="item,user,rating,timestamp").train.shape == (2, 1)
    assert "set data.columns" in cli("inspect", write(tmp_path, {"a.csv": "x,y,5,1400000000\n"})).err
    cli("inspect", write(tmp_path, {"a.txt": "item_1\tuser_1\nitem_1\tuser_2\n"}), fails="data.columns=item,user")
    assert pairs_of(read(write(tmp_path, {"a.csv": "userId,itemId\na,b\n"}), columns="user,item")) == {("a", "b")}

    cli("inspect", MISREAD / "snap.txt", fails="data.columns")
    assert read(MISREAD / "snap.txt", columns="user,time,_,_,item", **BY_TIME).train.shape == (2, 2)
    for form in ("table", "adjacency"):
        assert "look like times" in cli("inspect", MISREAD / "snap.txt", "--set", f"data.format={form}").err


def test_a_space_after_a_tab(cli, tmp_path):
    assert pairs_of(read(MISREAD / "tab-pairs.txt")) == {("u1", "green tea"), ("u2", "black tea"), ("u1", "oat milk")}
    assert pairs_of(read(write(tmp_path, {"a.txt": "1\t7 8\n2\t9\n"}))) == {("1", "7"), ("1", "8"), ("2", "9")}
    assert pairs_of(read(write(tmp_path, {"a.txt": "a b\tc d\te\nf\tg\n"}))) == {
        ("a b", "c d"),
        ("a b", "e"),
        ("f", "g"),
    }
    cli("inspect", write(tmp_path, {"a.txt": "a\tgreen tea\nb\tmilk\n"}), fails=["data.columns", "data.format"])
    write(tmp_path / "splits", {"train.txt": "a\tx y\na\tz\n", "test.txt": "a\toat milk\n"})
    assert pairs_of(read(tmp_path / "splits"), "test") == {("a", "oat milk")}


def test_quote_marks(cli, tmp_path):
    cli("inspect", MISREAD / "stray-quotes.tsv", fails=["Line 2", "data.quoted"])
    assert len(pairs_of(read(MISREAD / "stray-quotes.tsv", quoted=False))) == 4
    assert len(pairs_of(read(MISREAD / "stray-quotes.tsv", escape="double"))) == 2
    assert pairs_of(read(MISREAD / "backslash.csv")) == {("u1", '12" pan'), ("u2", "pot")}
    assert pairs_of(read(write(tmp_path, {"a.tsv": 'user\titem\na\t"Weird Al" Y\n'}))) == {("a", '"Weird Al" Y')}
    cli("inspect", write(tmp_path, {"a.csv": 'user,item\na,"Weird Al" Y\n'}), fails="data.quoted")
    assert pairs_of(read(write(tmp_path, {"a.csv": 'user,item,note\na,b,"so" good\n'}))) == {("a", "b")}
    assert pairs_of(read(write(tmp_path, {"a.csv": 'user,item\n"C:\\",b\n'}))) == {("C:\\", "b")}


def test_ids_that_are_a_mistake_or_look_like_one(cli, tmp_path):
    assert pairs_of(read(MISREAD / "float-ids")) == {("17850", "A"), ("17850", "B")}
    for rounded in ("9.78044E+12", "9,78044E+12", "1e+15"):
        cli("inspect", write(tmp_path, {"a.csv": f'user,item\na,b\nc,"{rounded}"\n'}), fails=[rounded, "as text"])
    rows = "user,item\n" + "".join(f"{n % 100},{n % 97}\n" for n in range(900))
    assert "of the rows" not in cli("inspect", write(tmp_path, {"a.csv": rows})).err
    rows += "".join(f"-1,{n % 97}\n" for n in range(100))
    assert "the user '-1' has 10% of the rows" in cli("inspect", write(tmp_path, {"a.csv": rows})).err


def test_one_id_is_one_id_in_every_file_request_and_filter(cli, tmp_path):
    log = write(tmp_path, {"log.csv": "user,item\n1.0,i1  \n2.0,i2\n2.0,i3  \n2.0,4.0\n", "block": "i3\n 4\n"})
    items = write(tmp_path, {"items.csv": "item,tags\n i1,a\ni2 ,a\ni3,b\n4.0,b\nNULL,b\n"})
    recommender = dgl_dgcnhn.train(log, tmp_path / "run", settings=WHOLE | {"data.item_features": items})
    assert (recommender.users.to_pylist(), recommender.items.to_pylist()) == (["1", "2"], ["4", "i1", "i2", "i3"])
    assert recommender.recommend(1) == recommender.recommend(" 1.0") == recommender.recommend(np.float32(1))
    result = cli("recommend", tmp_path / "run", "--user", 1, "--exclude-items", tmp_path / "block")
    assert [row.split(",")[2] for row in result.out.splitlines()] == ["item", "i2"] and not result.err


def test_a_run_that_stored_its_ids_as_typed_keeps_them_and_knows_their_other_spellings(cli, tmp_path, monkeypatch):
    log = write(tmp_path, {"log.csv": "user,item\n1.0,a \n2.0,b \n2.0,c \n", "later.csv": "user,item\n1.0,b \n"})
    with monkeypatch.context() as patch:
        patch.setattr(values, "canonical_ids", lambda text: text)
        dgl_dgcnhn.train(log, tmp_path / "old", settings=WHOLE)
    lists = dgl_dgcnhn.load(tmp_path / "old").recommend([1, "1.0"], exclude={"1": "c"})
    assert (
        lists.select(["user", "item", "source"]).to_pylist() == [{"user": "1.0", "item": "b ", "source": "model"}] * 2
    )
    (scored,) = dgl_dgcnhn.evaluate(tmp_path / "old", tmp_path / "later.csv")["runs"]
    assert (scored["recall@20"], scored["unknown_users"], scored["unknown_items"]) == (1, 0, 0)
    warm = cli("train", log, "--out", tmp_path / "new", "--init-from", tmp_path / "old", *flags(WHOLE)).err
    assert "2 of 2 users" in warm and "3 of 3 items" in warm
    cli("publish", tmp_path / "new", "--to", tmp_path / "old")


@pytest.mark.parametrize(
    ("mark", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_table_that_keeps_its_deleted_rows_is_refused_from_above_and_within(cli, events, tmp_path, mark, name):
    write(tmp_path / "lake/train", {mark: "{}", "data/part-0.csv": "user,item\ndeleted,a\n"})
    for folder in ("lake", "lake/train", "lake/train/data"):
        cli("inspect", tmp_path / folder, fails=[name, "current version"])
    cli("inspect", events, "--set", f"data.item_features={tmp_path / 'lake/train'}", fails=name)


@pytest.mark.parametrize(("name", "latest"), [("sec-and-ms.csv", "new"), ("utc.csv", "2"), ("one-bad-time.csv", "y")])
def test_the_latest_event(name, latest, caplog):
    dataset = read(MISREAD / name, **BY_TIME)
    assert [item for _, item in pairs_of(dataset, "test")] == [latest]
    assert dataset.dropped == ({"missing time": 1} if "bad" in name else {})
    assert ("mixed units" in caplog.text) == ("ms" in name)


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("1400000000000000000", "1700000000000"),
        ("1400000000000", "1700000000.5"),
        ("45355,25", "45355,5"),
        ("1.4e9", "1.5e9"),
        ("2019-10-01 00:00:00.5 UTC", "2019-10-01 00:00:01 UTC"),
        ("2019-10-01 05:00:00 +0300 MSK", "2019-10-01 03:00:00 +0000 UTC"),
        ("2019-10-01 05:00:00+03", "2019-10-01 03:00:00+00"),
        ("2019-10-01T05:00:00+02:00[Europe/Paris]", "2019-10-01T04:00:00Z"),
        ("2019-10-01 05:00:00,100", "2019-10-01 05:00:00,200"),
        ("Wed Apr 04 18:00:09 +0000 2012", "Tue Apr 10 18:00:09 +0000 2012"),
        ("Wed, 02 Oct 2019 00:00:00 GMT", "Tue, 08 Oct 2019 00:00:00 GMT"),
        ("30/Sep/2000:13:55:36 -0700", "10/Oct/2000:13:55:36 -0700"),
        ("12 13, 2009", "01 2, 2010"),
    ],
)
def test_times_as_tools_write_them(tmp_path, early, late):
    path = write(tmp_path, {"a.csv": f'user,item,time\na,late,"{late}"\na,none,\\N\na,early,"{early}"\n'})
    assert pairs_of(read(path, **BY_TIME), "test") == {("a", "late")}


@pytest.mark.parametrize("good", ["140000000{}", "2020-01-0{}", "2{}/01/2020 10:00"])
@pytest.mark.parametrize("place", [0, 8])
def test_a_refusal_quotes_the_bad_time(cli, tmp_path, good, place):
    rows = "".join(f"a,{n},{'soon' if n == place else good.format(n + 1)}\n" for n in range(9))
    cli("inspect", write(tmp_path, {"a.csv": "user,item,time\n" + rows}), "--set", "data.split=time", fails="'soon'")


def test_a_json_array():
    assert pairs_of(read(MISREAD / "records.json")) == {("1", "2"), ("2", "2")}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_folder_partitioned_by_user(tmp_path, suffix):
    for user in ("a%40b.example", "__HIVE_DEFAULT_PARTITION__"):
        (folder := tmp_path / f"user={user}").mkdir()
        getattr(pd.DataFrame({"item": ["x"], "n": [1]}), f"to_{suffix}")(folder / f"part-0.{suffix}", index=False)
    dataset = read(tmp_path)
    assert pairs_of(dataset) == {("a@b.example", "x")} and dataset.dropped == {"missing user": 1}


def test_values_of_a_matrix_that_are_no_likes_are_dropped_and_counted():
    matrix = scipy.sparse.coo_array(([2, -3, 0, np.nan], ([0, 0, 1, 1], [0, 1, 0, 1])))
    assert pairs_of(read(matrix)) == {(0, 0)} and read(matrix).dropped == {"value not above 0": 2, "dislike": 1}
    assert pairs_of(read(matrix, min_rating=-5)) == {(0, 0), (0, 1)}


@pytest.mark.parametrize(
    "users",
    [
        [1.0, None, 2.0],
        np.array([1, np.nan, 2], "f"),
        [b"a", None, b"b"],
        [Decimal(1), None, Decimal(2)],
        [uuid.UUID(int=1), None, uuid.UUID(int=2)],
    ],
    ids=["floats", "float32", "bytes", "decimals", "UUIDs"],
)
def test_an_id_is_accepted_in_the_form_in_which_training_took_it(tmp_path, users):
    frame = pd.DataFrame({"user": users, "item": [5.0, 6.0, 7.0]})
    recommender = dgl_dgcnhn.train(frame, tmp_path, settings=WHOLE)
    asked = frame.user.dropna()
    for form in (asked, asked.unique(), list(asked), iter(asked.to_numpy()), pa.array(asked)):
        assert recommender.recommend(form, exclude_items=torch.tensor([5.0])).to_pydict() | {"score": 0} == (
            recommender.recommend(exclude_items=5).to_pydict() | {"score": 0}
        )
    assert recommender.similar(7.0) == recommender.similar("7.0") == recommender.similar(7)


def test_lists_are_utf_8_in_an_ascii_locale(tmp_path):
    dgl_dgcnhn.train(pa.table({"user": ["zoë", "b"], "item": ["x", "thé"]}), tmp_path, settings=WHOLE)
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = execute(
        [sys.executable, "-m", "dgl_dgcnhn", "recommend", tmp_path, "--all-users"], env=env, encoding="utf-8"
    )
    assert "\nzoë,1,thé," in result.stdout


def test_arguments_that_are_not_text(cli, run, tmp_path):
    cli("recommend", run, "--user", "u\udcff", fails="not UTF-8")
    (tmp_path / "log\udcff.csv").write_text("user,item\na,b\n")
    cli("inspect", tmp_path / "log\udcff.csv", fails="not text in this locale")
    with pytest.raises(UserError, match="not UTF-8"):
        dgl_dgcnhn.load(run).recommend([b"\xff"])


def test_ids_past_32_bit_offsets_serve_alike(cli, events, run, tmp_path, monkeypatch):
    monkeypatch.setattr(ids, "MOST_STRING_BYTES", 100)
    recommender = dgl_dgcnhn.train(events, tmp_path / "run", settings=QUICK)
    assert recommender.recommend()["item"].type == pa.large_string()
    for command, *rest in (
        ("recommend", "--all-users"),
        ("recommend", "--user", "u1", "x"),
        ("similar", "--item", "i1"),
    ):
        assert cli(command, tmp_path / "run", *rest).out == cli(command, run, *rest).out
    cli("export", tmp_path / "run", "--out", tmp_path / "export")
    assert "100 of 100 users" in cli("train", events, "--out", tmp_path / "warm", "--init-from", run, *flags(QUICK)).err


def test_a_parquet_folder_past_the_limit_is_refused_unread(cli, tmp_path, monkeypatch):
    for name in ("a", "b"):
        pq.write_table(pa.table({"user": [1, 2], "item": [3, 4]}), tmp_path / f"{name}.parquet")
    monkeypatch.setattr(sources, "MAX_ROWS", 3)
    monkeypatch.setattr(pq.ParquetFile, "read", None)
    cli("inspect", tmp_path, fails="4 rows, past the limit of 3")
