"""Fits logs that have an order, and looks for each user's last item, beside the count of followers and SASRec."""

import argparse
import logging
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

import dgl_dgcnhn
from benchmarks.measure import hardware, kept, seconds, table
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.lists.recommender import Recommender
from dgl_dgcnhn.recommender.search.presets.baselines import FOLLOWERS
from dgl_dgcnhn.recommender.settings import make_config

_K = 10
_TIMED_EVENTS = 50
TIMED_LISTS = 1000


class Task(NamedTuple):
    """Each table has user, item and time, and is in turn."""

    past: pd.DataFrame  # to fit
    later: pd.DataFrame  # of which each user's last row is to be found
    settings: Settings


def last_items(path: Path) -> Task:
    log = pd.read_parquet(path).sort_values(["user", "time"], kind="stable")
    is_last = log.groupby("user").cumcount(ascending=False) == 0
    return Task(log[~is_last], log[is_last], {"data.split": "leave_last"})


def with_catalogue(path: Path) -> Task:
    task = last_items(path)
    return task._replace(settings=task.settings | {"data.item_features": path.with_name("items.parquet")})


def later_sessions(path: Path) -> Task:
    """The earlier four fifths of the first clicks on an item, and the sessions of known items that begin after them."""
    log = pd.read_parquet(path).rename(columns={"session_id": "user"}).sort_values("time", kind="stable")
    log = log.drop_duplicates(["user", "item"])
    past = log[log["time"] < log["time"].quantile(0.8)]
    later = log[~log["user"].isin(past["user"]) & log["item"].isin(past["item"])]
    return Task(past, later[later.groupby("user")["item"].transform("size") > 1], {})


TASKS: dict[str, tuple[Callable[[Path], Task], str]] = {
    "beauty": (last_items, "logs/beauty/events.parquet"),
    "beauty-with-catalogue": (with_catalogue, "logs/beauty/events.parquet"),
    "ml-1m": (last_items, "logs/ml-1m/events.parquet"),
    "sessions": (later_sessions, "logs/sessions.parquet"),
}


def _told_and_sought(task: Task) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_last = task.later.groupby("user").cumcount(ascending=False) == 0
    return task.later[~is_last], task.later[is_last]


def accuracy(lists: pd.DataFrame, sought: pd.DataFrame) -> list[float]:
    """Returns the hit rate and the NDCG."""
    ranks = lists.merge(sought, on=["user", "item"])["rank"]
    return [len(ranks) / len(sought), float((1 / np.log2(ranks + 1)).sum() / len(sought))]


def without_the_ranker(run: Path) -> Recommender:
    """Returns the same model, ranking by the sum of its terms alone."""
    recommender = dgl_dgcnhn.load(run, "cpu")
    model = recommender._model  # noqa: SLF001
    model.config = make_config(model.config.settings() | {"ranker.candidates": 0})
    return recommender


def waits(run: Path, ask: Callable[[Recommender, Any], object], requests: Sequence[Any]) -> str:
    """Returns the median and the 99th percentile of the milliseconds for a list, without the ranker and with it."""
    models = without_the_ranker(run), dgl_dgcnhn.load(run, "cpu")
    with threadpool_limits(1):  # as the service has
        for model in models:
            ask(model, requests[0])
        times = [[seconds(partial(ask, model, request)) for model in models] for request in requests]
    return "; ".join("{:.1f} / {:.1f}".format(*pair) for pair in 1e3 * np.quantile(times, [0.5, 0.99], 0).T)


def _waits_of_new_users(run: Path) -> str:
    items = dgl_dgcnhn.load(run).items.to_pylist()
    histories = np.random.default_rng(0).choice(items, (TIMED_LISTS, _TIMED_EVENTS)).tolist()
    return waits(run, Recommender.fold_in, histories)


def _ours(task: Task, folder: Path, minutes: float) -> dict[str, Any]:
    told, sought = _told_and_sought(task)
    start = time.perf_counter()
    model = dgl_dgcnhn.fit(task.past, folder / "run", minutes=minutes, settings=task.settings)
    results: dict[str, Any] = {"minutes": (time.perf_counter() - start) / 60}
    for name, each in (("fit", model), ("sum", without_the_ranker(folder / "run"))):
        lists = each.recommend(sought["user"], _K, fresh=told if len(told) else None).to_pandas()
        results[name] = accuracy(lists, sought)
    judged = dgl_dgcnhn.evaluate(folder / "run", task.later, next_event=True, minutes=0.05, settings={"eval.k": [_K]})
    (count,) = (row for row in judged["baselines"] if row["name"] == FOLLOWERS)
    return results | {"count": [count[f"recall@{_K}"], count[f"ndcg@{_K}"]]}


def _sasrec(task: Task, folder: Path, minutes: float, python: Path) -> list[float]:
    told, sought = _told_and_sought(task)
    files = [folder / f"{name}.csv" for name in ("past", "histories", "lists")]
    task.past.to_csv(files[0])
    (told if len(told) else task.past).to_csv(files[1])
    subprocess.run([python, "-P", Path(__file__).with_name("sasrec.py"), *files, str(minutes)], check=True)
    return accuracy(pd.read_csv(files[2]), sought)


def _row(name: str, options: argparse.Namespace) -> list[str]:
    make, file = TASKS[name]
    task = make(options.datasets / file)
    folder = options.out / name
    ours = kept(folder / "ours.json", lambda: _ours(task, folder, options.minutes))
    peer = None
    if options.rectools_python:
        peer = kept(folder / "sasrec.json", lambda: _sasrec(task, folder, options.minutes, options.rectools_python))
    figures = [
        "{:.4f} / {:.4f}".format(*pair) if pair else "" for pair in (ours["count"], peer, ours["sum"], ours["fit"])
    ]
    return [name, *figures, f"{ours['minutes']:.1f}", _waits_of_new_users(folder / "run")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rectools-python", type=Path, help="the Python of an environment with rectools[torch]")
    options = parser.parse_args()
    logging.basicConfig(format="%(relativeCreated)d %(message)s")
    logging.getLogger("dgl_dgcnhn").setLevel(logging.INFO)
    rows = [_row(name, options) for name in options.only]
    header = [f"hit rate / NDCG@{_K}", FOLLOWERS, "SASRec", "the sum alone", "fit", "minutes"]
    header.append(f"ms for a list from {_TIMED_EVENTS} events: the sum; fit")
    print(hardware(torch.device("cpu")), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
