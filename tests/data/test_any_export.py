"""A clean log and catalogue, written out in any mix of ways, give the same events and tokens."""

import csv
import json
import random
import unicodedata

import numpy as np
import pandas as pd
import pytest
from support import pairs_of

from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

TAGS = ["com\u00e9die", "drama", "noir", "\u0932\u093e\u0932"]
SETTINGS = {"split": "time", "weight_column": "plays"}


def clean(rng):
    numbered = rng.random() < 0.5
    ids = [str(n) if numbered else f"th\u00e9-{n}" for n in rng.sample(range(1, 60), 24)]
    pairs = rng.sample([(user, item) for user in range(15) for item in ids[:20]], 120)
    log = pd.DataFrame(pairs, columns=["user", "item"])
    log["time"] = pd.Timestamp("2024-03-01") + pd.to_timedelta([6 * rng.randrange(160) for _ in pairs], unit="h")
    log["plays"] = [rng.randrange(1, 3000) for _ in pairs]
    items = pd.DataFrame({"item": ids, "tags": [rng.sample(TAGS, rng.randint(1, 3)) for _ in ids]})
    items["price"] = [rng.choice([500.5, 999, 1200.25, 2500]) for _ in ids]
    items["year"] = [rng.randrange(1990, 1994) for _ in ids]
    return log, items


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def decomposed(text):
    return unicodedata.normalize("NFD", text)


IDS = [str, decomposed, lambda x: f"{x}.0" if x.isdigit() else x, " {} ".format, "'{}'".format]
NUMBERS = [str, "{:,}".format, german, lambda x: f"{x:,}".replace(",", "\u202f"), "{:.2f}".format]
PRICES = [*NUMBERS, "${:,.2f}".format, lambda x: f"{german(x)} \u20ac"]
LISTS = ["|".join, ",".join, "; ".join, str, json.dumps, lambda x: str(np.array(x)), lambda x: f"{{{','.join(x)}}}"]
DAYS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%a %b %d %Y", "%d.%m.%Y"]
CLOCKS = [" %H:%M", " %I:%M:%S %p", " %H:%M:%S GMT+0000 (UTC)"]


def save(frame, folder, name, rng):
    frame = frame.rename(columns=rng.choice([str, str.upper, str.title]))
    frame = frame[rng.sample(list(frame), frame.shape[1])]
    form = rng.choice(["csv", "csv", "jsonl", "parquet"])
    path = folder / f"{name}.{form}"
    if form == "csv":
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        frame.to_csv(path, sep=rng.choice(",;\t"), index=rng.random() < 0.5, quoting=quoting)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_parquet(path)
    return path


def exported_log(log, rng):
    day, clock = rng.choice(DAYS), rng.choice(CLOCKS)
    times = [time.strftime(day + clock * bool(time.hour)) for time in log["time"]]
    out = log.assign(item=log["item"].map(rng.choice(IDS)), plays=log["plays"].map(rng.choice(NUMBERS)), time=times)
    if rng.random() < 0.3:
        out["date"] = log["time"].dt.strftime("%Y%m%d")
    if rng.random() < 0.3:
        out["customer_id"] = [f"c{user}" if user < 3 else None for user in log["user"]]
    return out


def exported_items(items, rng):
    as_list = rng.choice(LISTS)
    spell = rng.choice([str, decomposed])
    out = items.assign(
        item=items["item"].map(rng.choice(IDS[:4])),
        tags=[as_list(list(map(spell, tags))) for tags in items["tags"]],
        price=items["price"].map(rng.choice(PRICES)),
        year=items["year"].map(rng.choice([str, "{}.0".format])),
    )
    if rng.random() < 0.25:
        out = out.assign(tags=items["tags"]).melt("item", var_name="feature").explode("value", ignore_index=True)
    elif rng.random() < 0.3:
        out.loc[len(out)] = {"item": "Total", "price": "12345"}
    return out.rename(columns={"item": rng.choice(["item", "ref", "id", "artikelnummer"])})


def content(log, items):
    dataset = read_dataset(log, DataConfig(item_features=items, **SETTINGS))
    features = dataset.features
    tokens = [(column.name.lower(), token) for column in features.vocabulary.columns for token in column.idf]
    ids = [str(one) for one in dataset.ids["item"].to_pylist()]
    return (
        [{tuple(map(str, pair)) for pair in pairs_of(dataset, split)} for split in ("train", "valid", "test")],
        dataset.events["train"].edge_data["weights"].tolist(),
        {(ids[item], tokens[token]) for item, token in zip(*features.rows.nonzero(), strict=True)},
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_reads_as_the_clean_files(seed, tmp_path):
    rng = random.Random(seed)
    log, items = clean(rng)
    items.to_parquet(tmp_path / "clean.parquet")
    expected = content(log, tmp_path / "clean.parquet")
    shared = {(item, ("tags", tag)) for item, tags in zip(items["item"], items["tags"], strict=True) for tag in tags}
    assert {entry for entry in expected[2] if entry[1][0] == "tags"} == shared
    files = save(exported_log(log, rng), tmp_path, "log", rng), save(exported_items(items, rng), tmp_path, "items", rng)
    assert content(*files) == expected
