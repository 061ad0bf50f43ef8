import bz2
import gzip
import io
import json
import os
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from support import INPUTS, pairs_of

from dgl_dgcnhn import UserError
from dgl_dgcnhn.data import sources
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

LIKES = {"007": "a1 b2 c3", "7": "a1 c3", "NA": "b2 d4 e5", "zoë": "a1 d4", "9007199254740993": "e5 c3"}
PAIRS = [(user, item) for user, items in LIKES.items() for item in items.split()]
CLEAN = (INPUTS / "clean.csv").read_text(encoding="utf-8")


def rows(template):
    return "".join(template.format(user, item) + "\n" for user, item in PAIRS)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="data.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / name, DataConfig(**settings))

    return write_and_read


@pytest.mark.parametrize("path", sorted(INPUTS.iterdir()), ids=lambda path: path.name)
def test_every_layout_gives_the_same_data(path):
    dataset = read_dataset(path, DataConfig(format="table" if path.name == "triples.txt" else "auto"))
    assert pairs_of(dataset) == set(PAIRS) and dataset.train.shape == (5, 5)
    assert dataset.fingerprint == read_dataset(INPUTS / "clean.csv", DataConfig()).fingerprint


def test_inspect_counts_dropped_rows_by_reason(cli):
    summary = json.loads(cli("inspect", INPUTS / "repeats.csv", "--json").out)
    assert (summary["users"], summary["items"], summary["interactions"]) == (5, 5, 12)
    assert summary["dropped"] == {"repeated pair": 2, "missing item": 1}
    assert [summary["degrees"]["users"][name] for name in ("min", "median", "max")] == [2, 2, 3]
    assert "missing item 1, repeated pair 2" in cli("inspect", INPUTS / "repeats.csv").out


def test_triples_name_both_readings(cli):
    cli("inspect", INPUTS / "triples.txt", fails=["data.format=table", "data.format=adjacency"])
    assert read_dataset(INPUTS / "triples.txt", DataConfig(format="adjacency")).train.shape == (5, 6)


FORMS = {
    "gzip": ("a.csv.gz", gzip.compress(CLEAN.encode()), {}),
    "bzip2": ("a.tsv.bz2", bz2.compress(CLEAN.replace(",", "\t").encode()), {}),
    "zstd json": ("a.jsonl.zst", pa.compress((INPUTS / "events.jsonl").read_bytes(), "zstd", asbytes=True), {}),
    "named encoding": ("a.csv", CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "capitals and pipes": ("a.txt", "PRODUCT-ID|Customer Id\n" + rows("{1}|{0}"), {}),
    "a label beside an id": ("a.csv", "product,user_id,product_id\n" + rows("x,{0},{1}"), {}),
    "named columns": ("a.csv", "who,what\n" + rows("{},{}"), {"user_column": "Who", "item_column": "what"}),
    "no header": ("a.csv", rows("{1},5,{0}"), {"columns": "item,rating,user"}),
    "quoted, with line breaks": ("a.csv", '"user","note","item"\n' + rows('"{}","a,\n""b""","{}"'), {}),
    "plain quote marks": ("a.tsv", "note\tuser\titem\n" + rows('"x\t{}\t{}'), {"quoted": False}),
    "spaces after commas": ("a.csv", "user, item\n" + rows("{}, {}"), {}),
    "trailing commas": ("a.csv", "user,item\n" + rows("{},{},"), {}),
    "joined with cat": ("a.csv", CLEAN + CLEAN, {}),
    "a title that names a column": ("a.csv", "User item export\nCustomer,ACME\n\n" + CLEAN, {}),
    "pandas index": ("a.csv", ",user,item\n" + rows("0,{},{}"), {}),
    "aligned columns": ("a.txt", "user   item\n" + rows("{:20}{}"), {}),
    "pairs": ("a.txt", "# a comment\n" + rows("{} {}"), {}),
    "movielens 100k": ("u.data", rows("{}\t{}\t3\t881250949"), {}),
    "json numbers": (
        "a.jsonl",
        rows('{{"userId": "{}", "sku": "{}"}}').replace('"7"', "7").replace('"9007199254740993"', "9007199254740993"),
        {},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms(read, form):
    name, content, settings = FORMS[form]
    assert pairs_of(read(content, name, **settings)) == set(PAIRS)


def parquet_bytes(table):
    file = io.BytesIO()
    pq.write_table(pa.table(table), file)
    return file.getvalue()


FAULTS = {
    "empty": ("a.csv", "", "is empty"),
    "only a header": ("a.csv", "user,item\n", "is empty"),
    "unknown names": ("a.csv", "src,dst\n1,2\n3,4\n", "data.user_column"),
    "unknown names and spaces": ("a.txt", "src dst\n1 2\n3 4\n", "data.user_column"),
    "unknown names and dates": ("a.txt", "a,b,c d\n1,2,2024-01-01 10:00\n", "data.user_column"),
    "no header": ("a.csv", "1,2\n3,4\n", "data.columns"),
    "no item": ("a.csv", "user,colour\n1,2\n", "data.item_column"),
    "two users": ("a.csv", "user_id,customer_id,item\n1,2,3\n", "'user_id' and 'customer_id'"),
    "triples with a short line": ("a.txt", rows("{} {} 1") + "7 b2\n", "data.format=table"),
    "an open quote": ("a.csv", 'user,item\n1,"2\n3,4\n5,6\n', "never closed"),
    "an open quote in another column": ("a.csv", 'user,item,note\n1,2,"a\n3,4,b\n5,6,c\n', "never closed"),
    "mostly ragged": ("a.csv", "user,item\n1,2,3\n4,5,6\n7,8\n", "2 fields"),
    "another encoding": ("a.csv", CLEAN.encode("cp1252"), "data.encoding"),
    "binary": ("a.csv", bytes(range(256)), "data.encoding"),
    "cut gzip": ("a.csv.gz", gzip.compress(CLEAN.encode())[:-20], "Can't read"),
    "cut parquet": ("a.parquet", parquet_bytes({"user": [1], "item": [2]})[:-9], "Can't read"),
    "cut json": ("a.jsonl", '{"user": 1, "item": 2}\n{"user": 3, "it', "Line 2"),
    "json under a title": ("a.jsonl", '// events\n{"user": 1, "item": 2}\n', "Line 1"),
    "rounded ids": ("a.parquet", parquet_bytes({"user": [2.0**60], "item": [2]}), "floating-point"),
    "a pickle": ("a.pkl", b"anything", "export it as CSV"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_end_in_one_line(cli, tmp_path, fault):
    name, content, words = FAULTS[fault]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    cli("inspect", tmp_path / name, fails=[name, words])


def test_ragged_and_empty_rows_are_counted(read):
    dataset = read(CLEAN + "a,b,c,d\n,,\n ,x,1\n")
    assert pairs_of(dataset) == set(PAIRS)
    assert dataset.dropped == {"wrong number of fields": 1, "empty row": 1, "missing user": 1}


def test_ids_keep_their_case_signs_and_zeros_but_no_padding_and_no_floats_ending(read):
    kept = {"a", "A", "a b", "1", "01", "+1", "-1", "1.5", "v1.0", "1e3", "NA", "Nan", "x,y"}
    respelled = [" a", "a\xa0 ", "a\0\0", "1.0", "1.00 ", "-1.0"]
    missing = ["NULL", "null", "\\N", "nan", "NaN", "N/A", "(null)", " (not set)"]
    dataset = read("user,item\n" + "".join(f'"{user}",i\n' for user in (*kept, *respelled, *missing)))
    assert pairs_of(dataset) == {(user, "i") for user in kept}
    assert dataset.dropped == {"repeated pair": len(respelled), "missing user": len(missing)}


def test_a_rating_threshold_then_a_k_core(read):
    text = "user;item;Rating\na;x;5\na;y;4,5\nb;x;4\nb;y;5\nb;z;5\nc;z;5\nc;x;1\nd;x;\n"
    dataset = read(text, min_rating=4, k_core=2)
    assert pairs_of(dataset) == {("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")} and dataset.train.shape == (2, 2)
    assert dataset.dropped == {"missing rating": 1, "rating under data.min_rating": 1, "outside data.k_core": 2}


def test_a_hive_folder_with_mixed_id_types(tmp_path):
    for day, users in ((1, [1, 2]), (2, ["2", "x"])):
        (tmp_path / f"date={date(2024, 1, day)}").mkdir()
        pq.write_table(pa.table({"user": users, "item": [day, day]}), tmp_path / f"date={date(2024, 1, day)}/p.parquet")
    dataset = read_dataset(tmp_path, DataConfig(split="time", test=0.5, validation=0))
    assert pairs_of(dataset, "test") == {("2", 2), ("x", 2)} and pairs_of(dataset, "train") == {("1", 1), ("2", 1)}


def test_folders_that_would_be_misread(cli, tmp_path):
    (tmp_path / "ratings.csv").write_text("user,item,rating\n1,2,5\n")
    (tmp_path / "tags.csv").write_text("user,item,tag\n1,3,dull\n")
    cli("inspect", tmp_path, fails="different columns")
    (tmp_path / "train.txt").write_text("a x 1\nb y 1\n")
    cli("inspect", tmp_path, fails="data.format=table")
    os.mkfifo(tmp_path / "pipe")
    cli("inspect", tmp_path / "pipe", fails="read only once")


def test_a_benchmark_folder(tmp_path):
    for name, text in {"train": "0 1 2\n1 2 3\n", "valid": "0 3\n1 \n", "test": "0 1 4\n9 2 5\n"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    dataset = read_dataset(tmp_path, DataConfig())
    assert pairs_of(dataset, "valid") == {("0", "3")} and pairs_of(dataset, "test") == {
        ("0", "4"),
        ("9", "2"),
        ("9", "5"),
    }
    assert dataset.dropped == {"missing item": 1, "repeated pair": 1}
    assert dataset.summary()["unseen_in_training"] == {"users": 1, "items": 2}
    assert read_dataset(tmp_path, DataConfig(validation=0)).summary()["splits"] == {"train": 5, "valid": 0, "test": 3}
    assert read_dataset(tmp_path, DataConfig(validation=0, test=0)).train.nnz == 8


def test_tables_frames_and_matrices():
    expected, config = {(0, 2), (3, 1)}, DataConfig()
    frame = pd.DataFrame({"itemId": pd.Categorical([2, 1, 1]), "userId": [0, 3, None], "extra": [object()] * 3})
    matrix = scipy.sparse.csr_matrix(([1, 0, 4], ([0, 1, 3], [2, 2, 1])))
    for data in (pa.table({"user": [0, 3], "item": [2, 1]}), frame, matrix):
        assert pairs_of(read_dataset(data, config)) == expected
    with pytest.raises(UserError, match="Pass a path"):
        read_dataset(3.5, config)


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROWS", 11)
    with pytest.raises(UserError, match="past the limit of 11"):
        read_dataset(INPUTS / "clean.csv", DataConfig())


class TestSplits:
    @staticmethod
    def log(seed):
        rng = np.random.default_rng(seed)
        nanoseconds = 1_700_000_000 * 10**9 + rng.integers(400, size=900)  # float64 would merge these
        return pd.DataFrame({"user": rng.integers(40, size=900), "item": rng.integers(60, size=900), "ts": nanoseconds})

    @pytest.mark.parametrize("seed", range(4))
    def test_a_time_split_leaks_nothing(self, seed):
        log = self.log(seed)
        dataset, first = read_dataset(log, DataConfig(split="time", test=0.2)), log.groupby(["user", "item"]).ts.min()
        train, valid, test = (first[list(pairs_of(dataset, split))] for split in ("train", "valid", "test"))
        assert train.max() < valid.min() and valid.max() < test.min()
        assert len(train) + len(valid) + len(test) == len(first)
        assert len(test) / len(first) == pytest.approx(0.2, abs=0.01)

    def test_leave_last_takes_each_users_last_two(self):
        log = self.log(0)
        dataset = read_dataset(log, DataConfig(split="leave_last", ties="file"))
        ordered = log.sort_values("ts", kind="stable").drop_duplicates(["user", "item"]).groupby("user")
        for split, place in (("test", -1), ("valid", -2)):
            assert pairs_of(dataset, split) == set(
                ordered.nth(place)[["user", "item"]].itertuples(index=False, name=None)
            )

    def test_a_random_split_takes_a_share_of_each_user_whatever_the_row_order(self):
        log, config = self.log(0), DataConfig(test=0.25)
        dataset = read_dataset(log, config)
        total = np.diff((dataset.train + dataset.valid + dataset.test).indptr)
        assert np.abs(np.diff(dataset.test.indptr) - total / 4).max() < 1
        assert total.sum() == dataset.summary()["interactions"]
        assert read_dataset(log[::-1], config).fingerprint == dataset.fingerprint
        assert pairs_of(read_dataset(log, DataConfig(test=0.25, seed=1)), "test") != pairs_of(dataset, "test")
        assert np.diff(read_dataset(log, DataConfig(test=0.99, validation=0.99)).train.indptr).min() == 1

    @pytest.mark.parametrize(
        ("early", "late"),
        [
            ("999999999", "1000000000"),
            ("1700000000.000000001", "1700000000.000000002"),
            ("2024-01-01 10:00:00.000000001", "2024-01-01T10:00:00.000000002"),
            ("2024-01-01T12:00:00+05:00", "2024-01-01T08:00:00Z"),
            ("31/01/2024 23:59", "01/02/2024 00:00"),
            ("12/31/2023 9:00 PM", "1/1/2024 1:00 AM"),
        ],
    )
    def test_forms_of_time(self, read, early, late):
        dataset = read(f"user,item,time\na,late,{late}\na,early,{early}\n", split="time", validation=0)
        assert pairs_of(dataset, "test") == {("a", "late")}

    def test_ambiguous_dates_name_the_setting(self, read):
        text = "user,item,date\na,x,01/02/2024\na,y,02/01/2024\n"
        with pytest.raises(UserError, match=r"data\.time_format=%d/%m/%Y"):
            read(text, split="leave_last")
        assert pairs_of(read(text, split="leave_last", time_format="%d/%m/%Y"), "test") == {("a", "x")}
