"""Fold-in and warm start, measured on a tenth of the users that an earlier run never saw."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

import dgl_dgcnhn
from benchmarks.measure import table
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.validation import metrics
from dgl_dgcnhn.trainer.validation.scorers import DotProduct, Users
from dgl_dgcnhn.trainer.validation.topk import top_k


def _train(data: Any, out: Path, settings: Settings, init_from: Location | None = None) -> FinishedRun:
    if not (out / "metrics.json").exists():
        dgl_dgcnhn.train(data, out, settings=settings, resume=out.exists(), init_from=init_from)
    return FinishedRun(out)


def _fold_in_table(run: FinishedRun, data: Dataset, new: np.ndarray) -> str:
    ids = pa.compute.index_in(run.ids("item"), data.ids["item"]).to_numpy()
    run_items, history = np.arange(len(ids)), data.train[new][:, ids]
    stored = run.model.embeddings.items
    vectors, degree = (torch.from_numpy(column.take(run_items)).float() for column in (stored.embedding, stored.degree))
    methods = {
        "layers": (
            torch.from_numpy(run.model.embeddings.fold_in.embed(np.zeros((len(new), vectors.shape[1]), "f"), history)),
            vectors,
        ),
        "mean of item vectors": (torch.from_numpy(history @ vectors.numpy()), vectors),
        "most popular": (torch.ones(len(new), 1), degree[:, None]),
    }

    def score(queries: torch.Tensor, keys: torch.Tensor, hidden: csr_array, truth: csr_array) -> str:
        users = np.flatnonzero(np.diff(truth.indptr))
        scorer = DotProduct(lambda items: keys[np.searchsorted(ids, items)])
        lists = top_k([(1.0, scorer)], Users.of(queries, Pairs(hidden))[users], 20, ids).items
        scores = metrics.accuracy(metrics.hits(lists, truth[users]), torch.from_numpy(np.diff(truth.indptr)[users]), 20)
        return " / ".join(f"{values.mean():.4f}" for values in scores.values())

    splits = (data.train[new], data.valid[new]), ((data.train + data.valid)[new], data.test[new])
    rows = ([name, *(score(*method, *split) for split in splits)] for name, method in methods.items())
    return table(["method", "validation Recall / NDCG@20", "test Recall / NDCG@20"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=64)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = {"train.epochs": options.epochs, "train.eval_every": options.epochs} | parse_assignments(options.set)
    data = read_dataset(options.data, DataConfig())
    is_new = np.random.default_rng(0).random(len(data.ids["user"])) < 0.1
    users, items = data.train.nonzero()
    old = ~is_new[users]
    older_log = pa.table({"user": data.ids["user"].take(users[old]), "item": data.ids["item"].take(items[old])})
    earlier = _train(older_log, options.out / "earlier", settings | {"data.validation": 0, "data.test": 0})
    print(f"Fold-in of {is_new.sum():,} users\n\n{_fold_in_table(earlier, data, np.flatnonzero(is_new))}", flush=True)

    rows = []
    for start, share in (("cold", 1), ("cold", 4), ("warm", 4), ("warm", 16)):
        epochs, init_from = max(1, options.epochs // share), earlier.path if start == "warm" else None
        run = _train(options.data, options.out / f"{start}-{epochs}", settings | {"train.epochs": epochs}, init_from)
        rows.append([start, run.history()[-1]["step"], f"{run.metrics()['validation']['recall@20']:.4f}"])
    print(f"Training on all users\n\n{table(['start', 'steps', 'validation Recall@20'], rows)}")


if __name__ == "__main__":
    main()
