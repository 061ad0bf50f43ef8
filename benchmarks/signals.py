"""What time, repeats, strength, item features and fresh history add to `fit`. `own_logs` runs these."""

import sys
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import TfidfVectorizer

import dgl_dgcnhn
from benchmarks.measure import figure, table
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.climbing import Ladder, Point, climb
from dgl_dgcnhn.recommender.evaluation.compare import resampled_means
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.storage import files

Fit = Callable[[Path, Settings, Path], object]  # of DATA, settings and RUN
Results = dict[str, Any]

RETAIL, MOVIES, LASTFM = "logs/retail.parquet", "logs/movielens-small", "logs/lastfm/user_artists.dat"
DATES = ("2011-07-08", "2011-09-01", "2011-10-14", "2011-11-18")
_WEEKS, _K, _RECALL = pd.Timedelta(weeks=3), 20, "recall@20"
LIGHTFM_START = {"no_components": 64, "epochs": 10, "item_alpha": 0.0, "learning_rate": 0.05}
LIGHTFM_AXES = {
    "epochs": Ladder([2, 5, 10, 20, 40]),
    "no_components": Ladder([16, 32, 64, 128]),
    "item_alpha": Ladder([0.0, 1e-6, 1e-5, 1e-4]),
    "learning_rate": Ladder([0.01, 0.025, 0.05, 0.1]),
}


def _purchases(datasets: Path) -> pd.DataFrame:
    names = {"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time"}
    return pd.read_parquet(datasets / RETAIL).rename(columns=names).dropna(subset="user").query("Quantity > 0")


def _around(log: pd.DataFrame, date: pd.Timestamp, repeats: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The log until then, and what its customers bought in the next weeks."""
    before = log[log["time"] < date]
    after = log[(log["time"] >= date) & (log["time"] < date + _WEEKS) & log["user"].isin(before["user"])]
    pairs = (pd.MultiIndex.from_frame(each[["user", "item"]]) for each in (after, before))
    return before, after if repeats else after[~next(pairs).isin(next(pairs))]


def recalls_of(listed: pd.DataFrame, truth: pd.DataFrame) -> np.ndarray:
    found = truth[["user", "item"]].drop_duplicates().merge(listed[["user", "item"]], how="left", indicator=True)
    return (found["_merge"] == "both").groupby(found["user"]).mean().to_numpy()


def recall_of(listed: pd.DataFrame, truth: pd.DataFrame) -> float:
    return float(recalls_of(listed, truth).mean())


def own_purchases(log: pd.DataFrame, date: pd.Timestamp, days: int) -> float:
    """Each customer's items by their purchases, of which each halves in that many days. Nothing fills a short list."""
    before, after = _around(log, date, True)
    faded = 0.5 ** ((date - before["time"]) / pd.Timedelta(days=days))
    best = faded.groupby([before["user"], before["item"]]).sum().sort_values(ascending=False, kind="stable")
    return recall_of(best.groupby("user").head(_K).rename("score").reset_index(), after)


def _fitted(log: pd.DataFrame, settings: Settings, out: Path, fit: Fit) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    log.to_parquet(out / "log.parquet", index=False)
    fit(out / "log.parquet", settings, out / "run")
    return out / "run"


def next_weeks(date: str, repeats: bool, datasets: Path, out: Path, fit: Fit) -> Results:
    log, cut = _purchases(datasets), pd.Timestamp(date)
    before, after = _around(log, cut, repeats)
    scored = dgl_dgcnhn.evaluate(_fitted(before, {"blend.repeats": repeats}, out, fit), after)
    results = {row["name"]: row[_RECALL] for row in scored["baselines"]} | {"fit": scored["runs"][0][_RECALL]}
    if repeats:
        days = max((15, 30, 60, 120, 240, 480), key=partial(own_purchases, log, cut - _WEEKS))
        results["own purchases alone"] = own_purchases(log, cut, days)
    return results


class HeldOutItems:
    """A fifth of a log's items, for the users of the others."""

    def __init__(self, log: pd.DataFrame, fifth: int) -> None:
        held = log["item"].map(lambda item: zlib.crc32(str(item).encode()) % 5) == fifth
        self.rest = log[~held]
        self.truth = log[held & log["user"].isin(self.rest["user"])]
        self.users, self.items = pd.Index(self.rest["user"].unique()), self.truth["item"].unique()

    def history(self, ids: pd.Index) -> csr_matrix:
        pairs = self.users.get_indexer(self.rest["user"]), ids.get_indexer(self.rest["item"])
        return csr_matrix((np.ones(len(self.rest), bool), pairs), (len(self.users), len(ids))).astype(np.float32)

    def recall(self, scores: np.ndarray) -> float:
        best = self.items[np.argsort(-scores, kind="stable")[:, :_K].ravel()]
        return recall_of(
            pd.DataFrame({"user": self.users.repeat(len(best) // len(self.users)), "item": best}), self.truth
        )

    def by_profile(self, rows: csr_matrix, ids: pd.Index) -> float:
        return self.recall((self.history(ids) @ rows @ rows[ids.get_indexer(self.items)].T).toarray())

    def by_lightfm(self, rows: csr_matrix, ids: pd.Index, point: Point) -> float:
        from lightfm import LightFM

        known, settings = pd.Index(self.rest["item"].unique()), dict(point)
        model = LightFM(loss="warp", random_state=0, **{k: v for k, v in settings.items() if k != "epochs"})
        model.fit(self.history(known), item_features=rows[ids.get_indexer(known)], epochs=settings["epochs"])
        bias, vectors = model.get_item_representations(rows[ids.get_indexer(self.items)])
        print(
            f"LightFM {point}: {(recall := self.recall(model.user_embeddings @ vectors.T + bias)):.4f}", file=sys.stderr
        )
        return recall


def with_catalogue(name: str, datasets: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    if name == "retail":
        log = _purchases(datasets)
        return log[["user", "item", "time"]], log[["item", "Description"]].drop_duplicates("item")
    names = {"userId": "user", "movieId": "item"}
    log, movies = (
        pd.read_csv(datasets / MOVIES / f"{file}.csv").rename(columns=names) for file in ("ratings", "movies")
    )
    return log.query("rating >= 4"), movies


def new_items(name: str, datasets: Path, out: Path, fit: Fit) -> Results:
    log, catalogue = with_catalogue(name, datasets)
    test, features = HeldOutItems(log, 0), out / "items.csv"
    files.write_text(features, catalogue.to_csv(index=False))
    run = _fitted(test.rest, {"data.item_features": features}, out, fit)
    listed = dgl_dgcnhn.load(run).recommend(test.truth["user"].unique(), _K, items=test.items).to_pandas()
    words = TfidfVectorizer().fit_transform(catalogue.drop(columns="item").fillna("").agg(" ".join, axis=1))
    data = read_dataset(test.rest, DataConfig(item_features=str(features)))
    assert data.features is not None
    ours = csr_matrix(data.features.rows), pd.Index(data.ids["item"].to_pylist())
    results = {
        "tf-idf profile of all words": test.by_profile(words, pd.Index(catalogue["item"])),
        "tf-idf profile of our tokens": test.by_profile(*ours),
    }
    try:
        validation = partial(HeldOutItems(test.rest, 1).by_lightfm, *ours)
        results["LightFM"] = test.by_lightfm(*ours, climb(LIGHTFM_AXES, LIGHTFM_START, validation, lambda n: n < 14))
    except ImportError:
        print("LightFM is not installed; lightfm-next has wheels of it.", file=sys.stderr)
    return results | {"fit": recall_of(listed, test.truth)}


def strength(name: str, datasets: Path, out: Path, fit: Fit) -> Results:
    """The fit's own settings, trained again with other strengths, so that nothing else differs."""
    if name == "retail":
        (before, after), column = _around(_purchases(datasets), pd.Timestamp(DATES[-1]), False), "Quantity"
    else:
        log, column = pd.read_csv(datasets / LASTFM, sep="\t"), "weight"
        before, after = log[kept := np.random.default_rng(0).random(len(log)) > 0.1], log[~kept]
    run = _fitted(before, {"data.weight_column": column}, out, fit)
    config, runs = FinishedRun(run).config, []
    for sampler, neighbours in ((0, 0), (0.5, 0), (0, 0.5)):
        files.remove(again := out / f"strength-{sampler}-{neighbours}")
        settings = {"train.strength": sampler, "blend.strength": neighbours}
        dgl_dgcnhn.train(out / "log.parquet", again, config=run / "config.yaml", settings=settings)
        runs.append(again)
    off, *others = dgl_dgcnhn.evaluate([*runs, run], after)["runs"]
    gains = [
        [x / off[_RECALL] for x in (row[_RECALL] - off[_RECALL], *row["gain_over_first"][_RECALL])] for row in others
    ]
    return {"off": off[_RECALL], "gains": gains, "chosen": [config.train.strength, config.blend.shared.strength]}


def fresh_history(name: str, datasets: Path, out: Path, fit: Fit) -> Results:
    """Of each user's next new items, the first half is told to the model, and the second half is to be found."""
    log = with_catalogue(name, datasets)[0].rename(columns={"timestamp": "time"})
    if name == "retail":
        before, after = _around(log, pd.Timestamp(DATES[1]), False)
    else:  # few of its users return after any one date, so each one's last fifth is held back
        late = log.groupby("user")["time"].rank(method="first", pct=True) > 0.8
        before, after = log[~late], log[late]
    after = after.sort_values("time", kind="stable").drop_duplicates(["user", "item"])[["user", "item"]]
    told = after.groupby("user").cumcount() < after.groupby("user")["item"].transform("size") // 2
    fresh, truth = after[told], after[~told & after["user"].isin(after["user"][told])]
    recommender, users = dgl_dgcnhn.load(_fitted(before, {}, out, fit)), truth["user"].unique()
    lists = recommender.recommend(users, _K, exclude=fresh), recommender.recommend(users, _K, fresh=fresh)
    recalls = np.stack([recalls_of(listed.to_pandas(), truth) for listed in lists], 1)
    samples = resampled_means(recalls)
    gain = np.quantile(samples[:, 1] / samples[:, 0] - 1, [0.025, 0.975]).tolist()
    return {"users": len(users), "recalls": recalls.mean(0).tolist(), "gain": gain}


# By name: a path that it needs, and what runs it.
EXPERIMENTS: dict[str, tuple[str, Callable[[Path, Path, Fit], Results]]] = {
    **{f"repeats/{date}": (RETAIL, partial(next_weeks, date, True)) for date in DATES},
    **{f"new-only/{date}": (RETAIL, partial(next_weeks, date, False)) for date in DATES},
    "features/retail": (RETAIL, partial(new_items, "retail")),
    "features/movielens-small": (MOVIES, partial(new_items, "movielens-small")),
    "strength/retail": (RETAIL, partial(strength, "retail")),
    "strength/lastfm": (LASTFM, partial(strength, "lastfm")),
    "fresh/retail": (RETAIL, partial(fresh_history, "retail")),
    "fresh/movielens-small": (MOVIES, partial(fresh_history, "movielens-small")),
}
_RIVALS = {
    "repeats": ("own purchases alone", "own recent items"),
    "new-only": ("recently popular", "EASE"),
    "features": ("tf-idf profile of all words", "tf-idf profile of our tokens", "LightFM"),
}


def tables(results: Mapping[str, Results]) -> str:
    groups: dict[str, dict[str, Results]] = {}
    for name, each in results.items():
        groups.setdefault(name.partition("/")[0], {})[name.partition("/")[2]] = each
    texts = []
    for group, rivals in ((group, rivals) for group, rivals in _RIVALS.items() if group in groups):
        rows = [
            [
                name,
                figure(x["fit"]),
                *(f"{figure(x[r])} ({x['fit'] / x[r] - 1:+.1%})" if r in x else "" for r in rivals),
            ]
            for name, x in groups[group].items()
        ]
        texts.append(table([f"Recall@20, {group}", "fit", *rivals], rows))
    if "strength" in groups:
        rows = [
            [
                name,
                figure(x["off"]),
                *("{:+.1%} [{:+.1%}, {:+.1%}]".format(*gain) for gain in x["gains"]),
                "{:g}, {:g}".format(*x["chosen"]),
            ]
            for name, x in groups["strength"].items()
        ]
        header = ["Recall@20", "without", "0.5 in the sampler", "0.5 in the neighbours", "as fit chose", "its choice"]
        texts.append(table(header, rows))
    if "fresh" in groups:
        rows = [
            [
                name,
                x["users"],
                *map(figure, x["recalls"]),
                "{:+.1%} [{:+.1%}, {:+.1%}]".format(x["recalls"][1] / x["recalls"][0] - 1, *x["gain"]),
            ]
            for name, x in groups["fresh"].items()
        ]
        texts.append(table(["Recall@20", "users", "fresh items only left out", "as fresh history", "gain"], rows))
    return "\n".join(texts)
