"""Globs, several paths, and the days between `data.since` and `data.until`."""

import datetime
import json

import pandas as pd
import pytest
from support import QUICK, flags, pairs_of

import dgl_dgcnhn
from dgl_dgcnhn import UserError
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

DAYS = [datetime.date(2024, 1, 29) + datetime.timedelta(n) for n in range(6)]
PERIOD = {"since": "2024-01-31", "until": "2024-02-01"}


def rows_of(day, with_times=True):
    """Each user has the day's own two items, at its first second and at its last."""
    times = {"early": ",{} 00:00:00", "late": ",{} 23:59:59"}
    return [f"{user},{day}-{when}" + time.format(day) * with_times for user in "ab" for when, time in times.items()]


def write(path, days, with_times=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["user,item" + ",time" * with_times, *(x for d in days for x in rows_of(d, with_times))]))
    return path


def days_read(data, **settings):
    dataset = read_dataset(data, DataConfig(**settings))
    days = sorted({item[:10] for _, item in pairs_of(dataset)})
    assert dataset.summary()["interactions"] == 4 * len(days) and not dataset.summary()["repeat_share"]
    return [DAYS.index(datetime.date.fromisoformat(day)) for day in days]


def test_globs_and_lists_name_files_and_folders_once_each(cli, tmp_path):
    files = [write(tmp_path / f"{day:%b}/{day:%d}.csv", [day]) for day in DAYS]
    for name in ("Jan/README.md", "Jan/_SUCCESS", "Jan/.29.csv", "Jan/_temporary/30.csv"):
        write(tmp_path / name, DAYS)
    assert days_read(f"{tmp_path}/Jan/*") == days_read(f"{tmp_path}/J*") == [0, 1, 2]
    assert days_read(f"{tmp_path}/**/?1.csv") == [2, 3]
    assert days_read([files[0], str(tmp_path / "Feb"), files[3], f"{tmp_path}/*/0[12].csv"]) == [0, 3, 4, 5]
    assert days_read(write(tmp_path / "log[1].csv", DAYS[:1])) == [0]
    assert json.loads(cli("inspect", *files[:2], "--json").out)["interactions"] == 8
    cli("inspect", f"{tmp_path}/*.parquet", fails="No file matches")
    cli("inspect", files[0], tmp_path / "none.csv", fails="none.csv does not exist")


def test_named_files_keep_their_splits(tmp_path):
    names = "train_a.csv", "train_b.csv", "test.csv", "march.csv"
    a, b, test, other = (write(tmp_path / "test_runs" / name, [day]) for name, day in zip(names, DAYS, strict=False))
    dataset = read_dataset([test, a, b], DataConfig(validation=0))
    assert {item[:10] for _, item in pairs_of(dataset, "test")} == {str(DAYS[2])} and dataset.train.nnz == 8
    with pytest.raises(UserError, match=r"test\.csv is named like a split"):
        read_dataset([other, test], DataConfig())


@pytest.mark.parametrize("with_times", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "date=%Y-%m-%d/part-0.csv",
        "dt=%Y%m%d/hour=07/part-0.csv",
        "year=%Y/month=%-m/day=%-d/part-0.csv",
        "%Y/%m/%d/events.csv",
        "export-2024-06-01/events_%Y-%m-%d.csv",
    ],
)
def test_the_files_of_other_days_are_not_opened(name, with_times, tmp_path):
    for place, day in enumerate(DAYS):
        file = write(tmp_path / day.strftime(name), [day], with_times)
        if place not in (2, 3):
            file.write_bytes(b"\xff damaged")
    assert days_read(tmp_path, **PERIOD) == days_read(f"{tmp_path}/**/*.csv", **PERIOD) == [2, 3]
    with pytest.raises(UserError, match=r"No file of .* is of a day"):
        days_read(tmp_path, since="2025-01-01")


@pytest.mark.parametrize(
    "files",
    [
        {"all.csv": range(6)},
        {"dump-2024-06-01.csv": range(6)},
        {"from-2024-01-29.csv": range(3), "from-2024-02-01.csv": range(3, 6)},
        {"to-2024-01-30.csv": range(2), "to-2024-02-03.csv": range(2, 6)},
        {"month=2024-01/part-0.csv": range(3), "month=2024-02/part-0.csv": range(3, 6)},
    ],
)
def test_a_file_of_several_days_is_cut_by_its_times(files, tmp_path):
    for name, places in files.items():
        write(tmp_path / name, [DAYS[place] for place in places])
    assert days_read(tmp_path, **PERIOD) == days_read(tmp_path, split="time", **PERIOD) == [2, 3]
    assert days_read(tmp_path, until="20240129") == [0]
    assert days_read(pd.concat(map(pd.read_csv, tmp_path.rglob("*.csv"))), since=DAYS[5]) == [5]


def test_days_that_cant_be_told_are_refused(cli, tmp_path):
    since = "--set", "data.since=2024-01-31"
    cli("inspect", write(tmp_path / "plain.csv", DAYS, False), *since, fails="has no dates for data.since")
    for times, words in (((1, 2), "has no dates"), (("01/02/2024", "01/03/2024"), "data.time_format")):
        (tmp_path / "log.csv").write_text("user,item,time\na,x,{}\na,y,{}\n".format(*times))
        cli("train", tmp_path / "log.csv", "--out", tmp_path / "run", *since, fails=words)
    cli("inspect", "demo", "--set", "data.since=yesterday", fails="such as 2024-01-31")
    cli("inspect", "demo", *since, "--set", "data.until=2024-01-30", fails="is after data.until")
    cli("inspect", "demo", *since, fails="outside data.since")


def test_a_runs_last_day_does_not_cut_later_logs(cli, tmp_path):
    cli("train", "demo", "--out", tmp_path / "run", *flags(QUICK | {"train.epochs": 1, "data.until": "2023-12-01"}))
    before = dgl_dgcnhn.load(tmp_path / "run")
    item = before.items[0].as_py()
    fresh = pd.DataFrame({"user": ["new"], "item": [item], "time": ["2024-05-05"]})
    assert before.recommend("new", 1, fresh=fresh)["source"].to_pylist() == ["model"]
    assert dgl_dgcnhn.update(tmp_path / "run", "demo", force=True)["new_events"] > 1000
