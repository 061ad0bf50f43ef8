"""A shop's lists beside their usual rivals, what rules cost, and nightly updates beside training anew.

    python -m benchmarks.shop DATASETS --out runs/shop

Each log's last three weeks are the test, and `fit` sees all before them.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array, diags_array
from threadpoolctl import threadpool_limits

import dgl_dgcnhn
from benchmarks.measure import hardware, seconds, table

_DAY = 86_400
_TEST_DAYS = 21
_MOST_QUERIES = 3000
_UPDATES = 10
_DAYS_BETWEEN_UPDATES = 3


def retail(datasets: Path) -> pd.DataFrame:
    lines = pd.read_parquet(datasets / "logs/retail.parquet").query("Quantity > 0").dropna(subset="CustomerID")
    columns = {"user": lines["CustomerID"].astype(int), "item": lines["StockCode"], "basket": lines["InvoiceNo"]}
    return pd.DataFrame(columns | {"time": lines["InvoiceDate"].astype("datetime64[s]").astype(int)})


def groceries(datasets: Path) -> pd.DataFrame:
    return pd.read_parquet(datasets / "logs/groceries/events.parquet", columns=["user", "item", "basket", "time"])


LOGS = {"retail": retail, "groceries": groceries}


def cut(log: pd.DataFrame, days: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the events up to that many days before the end, and the rest."""
    is_earlier = log["time"] < log["time"].max() - days * _DAY
    return log[is_earlier], log[~is_earlier]


def recall(lists: pd.DataFrame, truth: pd.DataFrame, whose: str, what: str) -> float:
    truth = truth[[whose, what]].drop_duplicates()
    found = truth.merge(lists[[whose, what]], how="left", indicator=True)["_merge"] == "both"
    return float(found.groupby(truth[whose].to_numpy()).mean().mean())


def _matrix(log: pd.DataFrame, rows: str, items: pd.Index) -> csr_array:
    log = log[log["item"].isin(items)].sort_values("time", kind="stable").drop_duplicates([rows, "item"])
    numbers = pd.factorize(log[rows])[0]
    return csr_array(
        (np.ones(len(log), "f"), (numbers, items.get_indexer(log["item"]))), (numbers.max() + 1, len(items))
    )


class Baskets:
    """Later baskets, each with one item hidden."""

    def __init__(self, past: pd.DataFrame, later: pd.DataFrame) -> None:
        rng = np.random.default_rng(0)
        self.items = pd.Index(past["item"].unique())
        self._past = _matrix(past, "basket", self.items)
        baskets = _matrix(later, "basket", self.items)
        self.told = baskets[rng.permutation(np.flatnonzero(np.diff(baskets.indptr) > 1))[:_MOST_QUERIES]]
        hidden = self.told.indptr[:-1] + rng.integers(np.diff(self.told.indptr))
        self.hidden = self.told.indices[hidden]
        self.told.data[hidden] = 0
        self.told.eliminate_zeros()

    def by_counts(self, source: float, target: float, half_life: float, size: float) -> float:
        """Returns Recall@10 of co-occurrence, scaled by powers of both items' counts and of a basket's size."""
        sizes = self._past.sum(1)
        weights = (0.5 ** ((1 - sizes.cumsum() / sizes.sum()) / half_life) * sizes**-size).astype("f")
        counts = self._past.T @ weights + 1e-3
        shared = self.told @ diags_array(counts**-source) @ self._past.T
        scores = (shared @ (diags_array(weights) @ self._past @ diags_array(counts**-target))).toarray()
        scores[self.told.nonzero()] = -np.inf
        return float(np.mean((scores >= scores[np.arange(len(scores)), self.hidden, None]).sum(1) <= 10))


class Shop:
    def __init__(self, log: pd.DataFrame, out: Path, options: dict[str, Any]) -> None:
        self.past, self.later = cut(log, _TEST_DAYS)
        self._out = out
        self._options = options

    def _fitted(self, name: str, log: pd.DataFrame, repeats: bool) -> dgl_dgcnhn.Recommender:
        return dgl_dgcnhn.fit(log, self._out / name, settings={"blend.repeats": repeats}, resume=True, **self._options)

    @cached_property
    def model(self) -> dgl_dgcnhn.Recommender:
        return self._fitted("repeats", self.past, True)

    @cached_property
    def _of_known(self) -> pd.DataFrame:
        return self.later[self.later["user"].isin(self.past["user"])]

    @cached_property
    def _new_pairs(self) -> pd.DataFrame:
        both = self._of_known.merge(self.past[["user", "item"]].drop_duplicates(), how="left", indicator=True)
        return both[both["_merge"] == "left_only"]

    def together(self) -> dict[str, float]:
        validation = Baskets(*cut(self.past, _TEST_DAYS))
        best = max(product((0.5, 1), (0, 0.25, 0.5), (0.2, 9), (0, 1)), key=lambda point: validation.by_counts(*point))
        test = Baskets(self.past, self.later)
        lists = (self.model.together(test.items[test.told[[row]].indices], 10) for row in range(len(test.hidden)))
        hits = [item in some["item"].to_pylist() for item, some in zip(test.items[test.hidden], lists, strict=True)]
        return {"ours": float(np.mean(hits)), "tuned co-occurrence": test.by_counts(*best)}

    def similar(self) -> dict[str, float]:
        """An item's list is to hold the other items of the users who have it in the later weeks."""

        def by_knn(past: pd.DataFrame, later: pd.DataFrame, shrink: float) -> float:
            items = pd.Index(past["item"].unique())
            users = _matrix(past, "user", items)
            queries = items.get_indexer(asked(past, later))
            roots = np.sqrt(users.sum(0))
            cosines = (users[:, queries].T @ users).toarray() / (roots[queries, None] * roots + shrink)
            cosines[np.arange(len(queries)), queries] = -1
            best = np.argpartition(-cosines, 20)[:, :20]
            return found(pd.DataFrame({"query": items[queries.repeat(20)], "item": items[best.ravel()]}), later)

        def asked(past: pd.DataFrame, later: pd.DataFrame) -> np.ndarray:
            items = later["item"][later["item"].isin(past["item"])].drop_duplicates()
            return items.sample(min(_MOST_QUERIES, len(items)), random_state=0).to_numpy()

        def found(lists: pd.DataFrame, later: pd.DataFrame) -> float:
            """Returns the mean over the lists' entries of the cosine between the two items' later users."""
            items = pd.Index(pd.concat([later["item"], lists["item"]]).unique())
            users = _matrix(later, "user", items).tocsc()
            queries, others = (users[:, items.get_indexer(lists[name])] for name in ("query", "item"))
            return float(np.mean(queries.multiply(others).sum(0) / np.sqrt(queries.sum(0) * others.sum(0)).clip(min=1)))

        shrink = max((0, 10, 50, 250), key=partial(by_knn, *cut(self.past, _TEST_DAYS)))
        ours = self.model.similar(asked(self.past, self.later)).to_pandas()
        return {"ours": found(ours, self.later), "tuned item kNN": by_knn(self.past, self.later, shrink)}

    def audience(self) -> dict[str, float]:
        """Recall@20 of an item's next buyers, and the share of the audiences that the most frequent user is in."""
        pairs = self._of_known[self._of_known["item"].isin(self.past["item"])].drop_duplicates(["user", "item"])
        counts = pairs["item"].value_counts()
        items = counts[counts >= 3].sample(300, random_state=0).index.to_numpy()
        users = self.model.users.to_numpy()
        scores = self.model.score(users.repeat(len(items)), np.tile(items, len(users))).to_pandas()
        rivals = {
            "ours": self.model.audience(items).to_pandas().rename(columns={"query": "item"}),
            "sorted by score": scores.sort_values("score", ascending=False).groupby("item").head(20),
            "the most active": pd.DataFrame(
                product(self.past["user"].value_counts().index[:20], items), columns=["user", "item"]
            ),
        }
        truth = pairs[pairs["item"].isin(items)]
        figures = {name: recall(lists, truth, "item", "user") for name, lists in rivals.items()}
        return figures | {
            f"{name}: one user's share": x["user"].value_counts().max() / len(items) for name, x in rivals.items()
        }

    def new_only(self) -> dict[str, float]:
        ours = self.model.recommend(new_only=True).to_pandas()
        theirs = self._fitted("no-repeats", self.past, False).recommend().to_pandas()
        return {
            "ours": recall(ours, self._new_pairs, "user", "item"),
            "fitted without repeats": recall(theirs, self._new_pairs, "user", "item"),
            "ours: one item's share": ours["item"].value_counts().max() / ours["user"].nunique(),
        }

    def rules(self) -> dict[str, float]:
        """The median time of one list under some rules, over that of a plain one."""
        rng = np.random.default_rng(0)
        count = len(self.model.items)
        today = {"item": self.model.items, "price": rng.integers(1, 50, count), "shelf": rng.integers(30, size=count)}
        model = self.model.with_catalogue(pd.DataFrame(today))
        rules = {"where": ["price<=30", "shelf!=3"], "at_most": "shelf=2", "boost": "shelf=5:1", "offset": 20}
        cases: dict[str, Any] = (
            {"plain": {}} | {name: {name: value} for name, value in rules.items()} | {"all four": rules}
        )
        users = rng.choice(model.users.to_numpy(), 500).tolist()
        with threadpool_limits(1):
            waits = np.median([[seconds(partial(model.recommend, u, **x)) for x in cases.values()] for u in users], 0)
        return dict(zip(cases, [1e3 * waits[0], *(waits[1:] / waits[0])], strict=True))

    def updates(self) -> dict[str, float]:
        """Recall@20 after ten updates and after training anew, and the seconds of the whole commands."""

        def command(*arguments: Any) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "dgl_dgcnhn", *map(str, arguments)], capture_output=True, check=False)
            return time.perf_counter() - start

        live, anew, log = (self._out / name for name in ("live", "anew", "log.parquet"))
        self._fitted("earlier", cut(self.past, _UPDATES * _DAYS_BETWEEN_UPDATES)[0], True)
        for folder in (live, anew):
            shutil.rmtree(folder, ignore_errors=True)
        dgl_dgcnhn.publish(self._out / "earlier", live)
        waits = []
        for left in reversed(range(_UPDATES)):
            (cut(self.past, left * _DAYS_BETWEEN_UPDATES)[0] if left else self.past).to_parquet(log)
            waits.append(command("update", live, log))
        from_scratch = command("train", log, "--config", live / "config.yaml", "--out", anew)
        records = map(json.loads, (live / "updates.jsonl").read_text().splitlines())
        ours, theirs = (
            recall(dgl_dgcnhn.load(x).recommend().to_pandas(), self._of_known, "user", "item") for x in (live, anew)
        )
        figures = {"ours": ours, "anew": theirs, "published": sum(record["published"] for record in records)}
        return figures | {
            "seconds of the longest update": max(waits),
            "of the median": float(np.median(waits)),
            "seconds anew": from_scratch,
        }


PARTS: dict[str, Callable[[Shop], dict[str, float]]] = {
    name: getattr(Shop, name) for name in ("together", "similar", "audience", "new_only", "rules", "updates")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--logs", nargs="+", choices=list(LOGS), default=list(LOGS))
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--trials", type=int, default=1, help="of each fit")
    parser.add_argument("--earlier", type=int, default=0, help="days to cut off first, to develop without the test")
    options = parser.parse_args()
    print(hardware(torch.device("cpu")))
    for name in options.logs:
        log = LOGS[name](options.datasets)
        shop = Shop(
            cut(log, options.earlier)[0] if options.earlier else log, options.out / name, {"trials": options.trials}
        )
        for part in options.only:
            figures = PARTS[part](shop)
            print(table([f"{name}: {part}", *figures], [["", *(f"{x:.4g}" for x in figures.values())]]), flush=True)


if __name__ == "__main__":
    main()
