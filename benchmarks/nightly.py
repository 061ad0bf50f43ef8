"""Replays real logs through `update`, period by period, and then offers it the last period broken in several ways.

python -m benchmarks.nightly DATASETS --out runs/nightly
"""

import argparse
import shutil
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import dgl_dgcnhn
from benchmarks.measure import table
from benchmarks.shop import groceries, retail

_BOT = 10**8  # an id of the usual form that no log has


def sessions(datasets: Path) -> pd.DataFrame:
    return pd.read_parquet(datasets / "logs/sessions.parquet").rename(columns={"session_id": "user"})


def movielens(datasets: Path) -> pd.DataFrame:
    ratings = pd.read_csv(datasets / "logs/movielens-small/ratings.csv")
    names = {"userId": "user", "movieId": "item", "rating": "rating", "timestamp": "time"}
    return ratings[list(names)].rename(columns=names)


class Replay(NamedTuple):
    read: Callable[[Path], pd.DataFrame]
    unit: str  # of a period, as NumPy names it
    periods: int
    settings: dict[str, Any]


REPLAYS = {
    "retail": Replay(retail, "D", 25, {"blend.repeats": True}),
    "groceries": Replay(groceries, "D", 20, {"blend.repeats": True}),
    "sessions": Replay(sessions, "D", 5, {}),
    "movielens-small": Replay(movielens, "M", 40, {"data.split": "time"}),
}


def _renamed(period: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return period.assign(**{column: "x-" + period[column].astype(str) for column in columns})


def broken_logs(earlier: pd.DataFrame, period: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns the log with its last period, by the way in which it is broken."""
    rng = np.random.default_rng(0)
    size = min(max(3 * len(period), 3000), earlier["item"].nunique())
    items = rng.choice(earlier["item"].unique(), size, replace=False)
    burst = period.sample(size, replace=True, random_state=0)  # with the usual ratings, since low ones aren't read
    burst = burst.assign(user=_BOT, item=items, time=period["time"].max() + np.arange(size) // 100)
    flood = pd.concat(period.assign(user=period["user"] + copy * _BOT) for copy in range(20))
    periods = {
        "all ids reformatted": _renamed(period, "user", "item"),
        "user ids reformatted": _renamed(period, "user"),
        "one item in every row": period.assign(item=period["item"].iloc[0]),
        "a bot's late burst": pd.concat([period, burst]),
        "twenty times the users": flood,
    }
    logs = {name: pd.concat([earlier, rows]) for name, rows in periods.items()}
    by_user = pd.concat([earlier, period]).sort_values("user", kind="stable")
    return logs | {"sorted by user and cut short": by_user[: len(by_user) * 5 // 6]}


def _saved(log: pd.DataFrame, folder: Path) -> Path:
    log.astype({"user": str, "item": str}).to_parquet(folder / "log.parquet", index=False)
    return folder / "log.parquet"


def replay(log: pd.DataFrame, how: Replay, out: Path, minutes: float) -> dict[str, str]:
    of_rows = log["time"].to_numpy().astype("int64").astype("datetime64[s]").astype(f"datetime64[{how.unit}]")
    periods, sizes = np.unique(of_rows, return_counts=True)
    if sizes[-1] < np.median(sizes) / 10:  # the log ends within it
        periods = periods[:-1]
    periods = periods[-how.periods :]
    live = out / "live"
    out.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(live, ignore_errors=True)
    first = _saved(log[of_rows < periods[0]], out)
    dgl_dgcnhn.fit(first, out / "run", minutes=minutes, trials=1, settings=how.settings, resume=True)
    dgl_dgcnhn.publish(out / "run", live)

    published = []
    broken = {}
    for period in periods:
        if period == periods[-1]:
            for name, rows in broken_logs(log[of_rows < period], log[of_rows == period]).items():
                record = dgl_dgcnhn.update(shutil.copytree(live, out / "copy"), _saved(rows, out))
                broken[name] = "PUBLISHED" if record["published"] else ", ".join(record["failed"])
                shutil.rmtree(out / "copy")
        published.append(dgl_dgcnhn.update(live, _saved(log[of_rows <= period], out))["published"])
    repeated = sum(not (one or other) for one, other in pairwise(published))
    return {
        "sound periods published": f"{sum(published)} of {len(published)}",
        "refusals in a row": str(repeated),
    } | broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--logs", nargs="+", choices=list(REPLAYS), default=list(REPLAYS))
    parser.add_argument("--minutes", type=float, default=2, help="of each first fit")
    options = parser.parse_args()
    for name in options.logs:
        figures = replay(REPLAYS[name].read(options.datasets), REPLAYS[name], options.out / name, options.minutes)
        print(table(["", name], map(list, figures.items())), flush=True)


if __name__ == "__main__":
    main()
