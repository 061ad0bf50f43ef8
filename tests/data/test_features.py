import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

LOG = pa.table({"user": [1, 1, 2], "item": [7, 8, 30]})
TAGS = {7: ["red", "wool"], 8: ["red", "silk"], 9: ["wool", "red", "rare"], 10: ["silk"]}
CSV = "".join(f"{item},{'|'.join(tags)}\n" for item, tags in TAGS.items())
RECORDS = [{"tags": tags, "item_id": item} for item, tags in TAGS.items()]
FILES = {
    "items.csv": "item,tags\n" + CSV,
    "unusual-id.csv": "code,tags\n" + CSV,
    "no-header.csv": CSV,
    "titled.tsv": "Our catalogue\n\nSKU\ttags\n" + CSV.replace(",", "\t"),
    "pandas.csv": ",tags,id\n"
    + "".join(f"{n},{' | '.join(tags).upper()},{i}.0\n" for n, (i, tags) in enumerate(TAGS.items())),
    "row-for-each-tag.csv": "item;tags\n" + "".join(f"{item};{tag}\n" for item, tags in TAGS.items() for tag in tags),
    "movies.dat": CSV.replace(",", "::"),
    "items.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "items.json": json.dumps(RECORDS),
    "items.csv.gz": gzip.compress(f"\ufeffitem,tags\n{CSV}".replace("\n", "\r\n").encode()),
    "items.parquet": None,
}


def written(folder, name, content):
    if content is None:
        pq.write_table(pa.Table.from_pylist(RECORDS), folder / name)
    else:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_tf_idf_worked_by_hand(name, tmp_path):
    data = read_dataset(LOG, DataConfig(item_features=written(tmp_path, name, FILES[name])))
    assert data.ids["item"].to_pylist() == [7, 8, 9, 10, 30]
    has = np.array([[1, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 0]])  # red, silk, wool; only one item is rare
    expected = has * (np.log((1 + 5) / (1 + has.sum(0))) + 1)
    rare = np.array([0, 0, expected.max(), 0])
    expected = np.vstack([expected / np.hypot(np.linalg.norm(expected, axis=1), rare)[:, None], [0, 0, 0]])
    assert data.features.rows.toarray() == pytest.approx(expected)
    assert set(zip(*(data.train + data.valid + data.test).nonzero(), strict=True)) == {(0, 0), (0, 1), (1, 4)}


def test_each_kind_of_column_is_recognized_and_the_items_are_counted(tmp_path):
    rows = (f"{n},shelf{n % 3},a{n % 2}|b,The {n % 5} big cups,{n * 1.5},{n % 2},url{n}\n" for n in (8, *range(8, 72)))
    path = written(
        tmp_path, "items.csv", "item,shelf,tags,title,price,sale,page\n" + "".join(rows) + ",x,,,,,\nragged\n"
    )
    found = dgl_dgcnhn.inspect(LOG, settings={"data.item_features": path})
    kinds = ["item id", "tags", "tags", "text", "number", "flag", "unused"]
    assert list(found["reading"]["features"].values()) == kinds
    counts = {"in both": 2, "only in the log": 1, "only in the features": 62, "duplicate rows": 1, "dropped rows": 2}
    assert found["item_features"] == counts


def test_a_long_text_does_not_drown_a_tag_that_is_as_rare(tmp_path):
    rows = "".join(f"{n},shelf{n % 2},{' '.join(f'word{n % 2}x{at}' for at in range(50))}\n" for n in range(7, 11))
    path = written(tmp_path, "items.csv", "item,shelf,text\n" + rows)
    row = read_dataset(LOG, DataConfig(item_features=path)).features.rows.toarray()[0]
    assert [row[:2] @ row[:2], row[2:] @ row[2:]] == pytest.approx([0.5, 0.5])


def test_near_numbers_are_more_alike_than_far_ones(tmp_path):
    path = written(tmp_path, "items.csv", "item,price\n" + "".join(f"{n},{1.1**n}\n" for n in range(64)))
    rows = read_dataset(LOG, DataConfig(item_features=path)).features.rows.toarray()
    assert rows[0] @ rows[1] > rows[0] @ rows[9] > rows[0] @ rows[40] == 0


def test_an_item_that_the_k_core_dropped_does_not_come_back_as_new(tmp_path):
    log = pa.table({"user": [1, 1, 2, 2, 2], "item": [7, 8, 7, 8, 9]})
    data = read_dataset(log, DataConfig(item_features=written(tmp_path, "items.csv", CSV), k_core=2))
    assert data.ids["item"].to_pylist() == [7, 8, 10]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "says nothing"),
        ("item,tags\n", "says nothing"),
        ("item\n7\n8\n", "says nothing"),
        ("item,tags\nsku-7,red\nsku-8,red\n", "shares no item"),
        ("item,tags\n7,red\n8,blue\n", "No two items share"),
        (b"item,tags\n7,caf\xe9\n", "data.encoding"),
    ],
)
def test_features_that_cant_be_used(cli, content, words, tmp_path):
    log = written(tmp_path, "log.csv", "user,item\n1,7\n1,8\n")
    cli("inspect", log, "--set", f"data.item_features={written(tmp_path, 'items.csv', content)}", fails=words)
    cli("inspect", log, "--set", f"data.item_features={tmp_path / 'other.csv'}", fails="does not exist")
