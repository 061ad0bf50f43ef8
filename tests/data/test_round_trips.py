"""A log in any form, with hostile ids, reads back as the same pairs or is refused; and no row goes uncounted."""

import csv
import gzip
import io
import json
import random
import re
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import pairs_of

from dgl_dgcnhn import UserError
from dgl_dgcnhn.cli.lists import write_lists
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

PIECES = [
    "a",
    "7",
    "007",
    ".0",
    "NA",
    "null",
    "é",
    "書",
    "😀",
    " ",
    ",",
    ";",
    "\t",
    "|",
    "::",
    '"',
    "'",
    "\\",
    "\n",
    "\r",
]
PIECES += ["=", "#", "%40", "/", "{", "[", "-1", "1e3", "\u2028", "\x85", "\ufeff"]


def rows_of(seed, banned):
    rng = random.Random(seed)
    pieces = rng.sample([piece for piece in PIECES if not set(piece) & set(banned)], 5)
    ids = [text for _ in range(12) if (text := "".join(rng.choices([*pieces, "x"], k=rng.randint(1, 4)))).strip()]
    ids += [""] * (" " not in banned)
    return [("x", "y"), *((rng.choice(ids), rng.choice(ids)) for _ in range(rng.randint(1, 40)))]


def as_read(text):
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text.strip())
    return "" if text == "null" else text


def frame(rows):
    return pd.DataFrame(rows, columns=["user", "item"])


def text_file(name, make):
    def write(rows, folder):
        content = make(rows).encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return folder / name

    return write


def python_csv(name, **dialect):
    def make(rows):
        csv.writer(text := io.StringIO(), **dialect).writerows([("user", "item"), *rows])
        return text.getvalue()

    return text_file(name, make)


def lines(name, template, header=""):
    return text_file(name, lambda rows: header + "".join(template.format(*row) + "\n" for row in rows))


def by_library(name, write):
    return lambda rows, folder: write(pa.table(frame(rows)), folder / name) or folder / name


def pandas_json(orient):
    return text_file("a.json", lambda rows: frame(rows).to_json(orient=orient, force_ascii=False))


LINE_ENDS = "\r\n"
# The writer, the characters that the form can't hold, and the setting that says what a refusal asks.
FORMS = {
    "csv": (python_csv("a.csv"), "", {"escape": "double"}),
    "tsv.gz": (python_csv("a.tsv.gz", delimiter="\t"), "", {"escape": "double"}),
    "all quoted": (python_csv("a.csv", delimiter=";", quoting=csv.QUOTE_ALL), "", {"escape": "double"}),
    "backslashes": (
        python_csv("a.csv", doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
        "\\",
        {"escape": "backslash"},
    ),
    "arrow's csv": (by_library("a.csv", pyarrow.csv.write_csv), "", {"escape": "double"}),
    "our own csv": (
        by_library("a.csv", lambda table, path: write_lists([table], path, False)),
        "",
        {"escape": "double"},
    ),
    "parquet": (by_library("a.parquet", pq.write_table), "", None),
    "hive": (
        by_library("hive", lambda table, path: pq.write_to_dataset(table, path, partition_cols=["user"])),
        "",
        None,
    ),
    "json lines": (text_file("a.jsonl", lambda rows: frame(rows).to_json(orient="records", lines=True)), "", None),
    "pretty json": (
        text_file("a.json", lambda rows: json.dumps({"events": frame(rows).to_dict("records")}, indent=1)),
        "",
        None,
    ),
    "json lists": (text_file("a.json", lambda rows: json.dumps(frame(rows).to_dict("list"))), "", None),
    **{
        f"json {orient}": (pandas_json(orient), "", None)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "plain tsv": (lines("a.inter", "{}\t{}", "user_id:token\titem_id:token\n"), '\t"' + LINE_ENDS, None),
    "double colons": (lines("a.dat", "{}::{}::5::978300760"), ": \t" + LINE_ENDS, None),
    "pairs": (lines("a.txt", "{} {}"), " \t" + LINE_ENDS, {"columns": "user,item", "delimiter": "space"}),
    "a frame": (lambda rows, folder: frame(rows), "", None),
}


@pytest.mark.parametrize("form", FORMS)
def test_round_trip(form, tmp_path):
    (write, banned, answer), refused = FORMS[form], 0
    for seed in range(30):
        (folder := tmp_path / str(seed)).mkdir()
        data = write(rows := rows_of(seed, banned), folder)
        try:
            dataset = read_dataset(data, DataConfig())
        except UserError as error:
            assert answer and f"data.{next(iter(answer))}" in str(error) and "\n" not in str(error), (seed, error)
            dataset, refused = read_dataset(data, DataConfig(**answer)), refused + 1
        rows = [tuple(map(as_read, row)) for row in rows]
        reasons = Counter(
            "empty row" if not (u or i) else "missing user" if not u else "missing item"
            for u, i in rows
            if not (u and i)
        )
        whole = [row for row in rows if all(row)]
        assert pairs_of(dataset) == set(whole), seed
        assert dataset.dropped == reasons + Counter({"repeated pair": len(whole) - len(set(whole))}), seed
    assert refused < (20 if form == "pairs" else 10)  # without a header, ids full of commas leave the delimiter open


@pytest.mark.parametrize("seed", range(20))
def test_every_row_of_a_damaged_file_is_kept_or_counted(seed, tmp_path):
    rng = random.Random(seed)
    faults = [
        "u,i",
        "u,i,1,2,3",
        ",,",
        ",,,",
        ",i,1,1",
        "u,,1,1",
        "u,i,NULL,1",
        "u,i,1,",
        "\ufeffuser,item,time,rating",
    ]
    rows = [f"u{rng.randrange(9)},i{rng.randrange(9)},{n},{rng.randint(1, 5)}" for n in range(80)] + rng.choices(
        faults, k=20
    )
    rng.shuffle(rows)
    (tmp_path / "a.csv").write_text("\n".join(["user,item,time,rating", *rows, ""]), encoding="utf-8")
    dataset = read_dataset(tmp_path / "a.csv", DataConfig(split="time", min_rating=2, k_core=rng.choice([0, 3])))
    assert len(pairs_of(dataset)) + sum(dataset.dropped.values()) == len(rows)
