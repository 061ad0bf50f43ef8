"""What the ranker adds to the next three weeks, a text's vectors to new items, and attributes to new users.

    python -m benchmarks.second_stage DATASETS --out runs/second-stage

The vectors need sentence-transformers, and LightFM the package lightfm-next.
"""

import argparse
import fnmatch
import logging
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_matrix

import dgl_dgcnhn
from benchmarks import shop
from benchmarks.measure import figure, hardware, kept, table
from benchmarks.next_item import TIMED_LISTS, waits, without_the_ranker
from benchmarks.signals import LIGHTFM_AXES, LIGHTFM_START, HeldOutItems, recalls_of, with_catalogue
from dgl_dgcnhn.recommender.climbing import Point, climb
from dgl_dgcnhn.recommender.evaluation.compare import resampled_means

Recalls = dict[str, list[float]]  # by method, of each user. The first is what the others are set against
Fit = Callable[..., Any]

_K = 20
_DATES = {"groceries": "2017-11-01", "retail": "2011-07-07"}
_THREE_WEEKS = 21 * 86_400
_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_LIGHTFM_TRIALS = 8


def _recalls(lists: Any, truth: pd.DataFrame) -> list[float]:
    return recalls_of(lists if isinstance(lists, pd.DataFrame) else lists.to_pandas(), truth).tolist()


def next_weeks(name: str, datasets: Path, out: Path, fit: Fit) -> Recalls:
    log = shop.LOGS[name](datasets)[["user", "item", "time"]].drop_duplicates()
    cut = pd.Timestamp(_DATES[name]).timestamp()
    past = log[log["time"] < cut]
    truth = log[log["time"].between(cut, cut + _THREE_WEEKS, "left") & log["user"].isin(past["user"])]
    models = {"fit": fit(past, out / "run", settings={"blend.repeats": True})}
    models = {"the sum alone": without_the_ranker(out / "run")} | models
    return {name: _recalls(model.recommend(truth["user"].unique(), _K), truth) for name, model in models.items()}


def _with_texts(name: str, datasets: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    if name == "retail":
        log, items = with_catalogue(name, datasets)
        return log, items.rename(columns={"Description": "text"})
    items = pd.read_parquet(datasets / "logs/beauty/items.parquet", columns=["item", "title"])
    return pd.read_parquet(datasets / "logs/beauty/events.parquet"), items.rename(columns={"title": "text"})


def new_items(name: str, datasets: Path, out: Path, fit: Fit) -> Recalls:
    from sentence_transformers import SentenceTransformer

    log, texts = _with_texts(name, datasets)
    test = HeldOutItems(log[["user", "item"]], 0)
    vectors = SentenceTransformer(_TEXT_MODEL).encode(texts["text"].fillna("").tolist())
    both = texts.assign(meaning=list(vectors))
    results = {}
    for method, items in (("tf-idf", texts), ("vectors", both.drop(columns="text")), ("both", both)):
        model = fit(test.rest, out / method, settings={"data.item_features": items})
        results[method] = _recalls(model.recommend(test.truth["user"].unique(), _K, items=test.items), test.truth)
    return results


class HeldOutUsers:
    def __init__(self, log: pd.DataFrame, attributes: pd.DataFrame, fifth: int) -> None:
        held = log["user"].map(lambda user: zlib.crc32(str(user).encode()) % 5) == fifth
        self.rest = log[~held]
        self.truth = log[held]
        self.users = self.truth["user"].unique()
        self._items = pd.Index(self.rest["item"].unique())
        self._attributes = pd.get_dummies(attributes.set_index("user").astype(str), dtype=np.float32)

    def by_scores(self, scores: np.ndarray) -> list[float]:
        best = np.argsort(-np.broadcast_to(scores, (len(self.users), len(self._items))), kind="stable")[:, :_K]
        return _recalls(pd.DataFrame({"user": self.users.repeat(_K), "item": self._items[best.ravel()]}), self.truth)

    def by_popularity(self) -> list[float]:
        return self.by_scores(np.bincount(self._items.get_indexer(self.rest["item"])))

    def by_lightfm(self, point: Point) -> list[float]:
        from lightfm import LightFM

        rows, known = pd.factorize(self.rest["user"])
        pairs = csr_matrix((np.ones(len(rows)), (rows, self._items.get_indexer(self.rest["item"]))))
        settings = {key.replace("item_", "user_"): value for key, value in point.items() if key != "epochs"}
        model = LightFM(loss="warp", random_state=0, **settings)
        model.fit(pairs, user_features=csr_matrix(self._attributes.loc[known]), epochs=point["epochs"])
        _, vectors = model.get_user_representations(csr_matrix(self._attributes.loc[self.users]))
        return self.by_scores(vectors @ model.item_embeddings.T + model.item_biases)


def new_users(datasets: Path, out: Path, fit: Fit) -> Recalls:
    log, attributes = (pd.read_parquet(datasets / f"logs/ml-1m/{name}.parquet") for name in ("events", "users"))
    test = HeldOutUsers(log[["user", "item"]], attributes, 0)
    is_known = attributes["user"].isin(test.rest["user"])
    model = fit(test.rest, out / "run", settings={"data.user_features": attributes[is_known]})
    validation = HeldOutUsers(test.rest, attributes, 1)
    start = LIGHTFM_START | {"no_components": 32, "epochs": 5}
    best = climb(LIGHTFM_AXES, start, lambda x: float(np.mean(validation.by_lightfm(x))), lambda n: n < _LIGHTFM_TRIALS)
    return {
        "most popular": test.by_popularity(),
        "LightFM": test.by_lightfm(best),
        "fit": _recalls(model.recommend(test.users, _K, attributes=attributes[~is_known]), test.truth),
    }


EXPERIMENTS: dict[str, Callable[[Path, Path, Fit], Recalls]] = {
    **{f"weeks/{name}": partial(next_weeks, name) for name in _DATES},
    **{f"vectors/{name}": partial(new_items, name) for name in ("beauty", "retail")},
    "attributes/ml-1m": new_users,
}


def rows_of(name: str, recalls: Recalls) -> list[list[str]]:
    """Returns each method's recall, and its gain over the first with a 95% interval over users."""
    values = np.array(list(recalls.values())).T
    samples = resampled_means(values)
    ends = np.quantile(samples / samples[:, :1] - 1, [0.025, 0.975], 0).T
    means = values.mean(0)
    gains = [
        f"{mean / means[0] - 1:+.1%} [{low:+.1%}, {high:+.1%}]" for mean, (low, high) in zip(means, ends, strict=True)
    ]
    return [[name, *row] for row in zip(recalls, map(figure, means), ["", *gains[1:]], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="of the experiments' names")
    parser.add_argument("--minutes", type=float, help="for each fit, in place of its default")
    options = parser.parse_args()
    logging.basicConfig(format="%(relativeCreated)d %(message)s")
    logging.getLogger("dgl_dgcnhn").setLevel(logging.INFO)
    fit = partial(dgl_dgcnhn.fit, minutes=options.minutes)
    rows = []
    timed = []
    for name, experiment in EXPERIMENTS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.only):
            out = options.out / name
            rows += rows_of(name, kept(out / "results.json", partial(experiment, options.datasets, out, fit)))
            if name.startswith("weeks/"):
                users = np.random.default_rng(0).choice(dgl_dgcnhn.load(out / "run").users, TIMED_LISTS).tolist()
                timed.append([name, waits(out / "run", lambda model, user: model.recommend([user]), users)])
    tables = table(["", "", f"Recall@{_K}", "gain"], rows), table(["", "ms for a list: the sum; fit"], timed)
    print(hardware(torch.device("cpu")), *tables, sep="\n\n")


if __name__ == "__main__":
    main()
