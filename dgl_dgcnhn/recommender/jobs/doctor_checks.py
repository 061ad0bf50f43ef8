"""Whole jobs on generated data, through the code of `partition`, `train` and `recommend`."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.summary import NODE_TYPES
from dgl_dgcnhn.recommender.jobs.train import train
from dgl_dgcnhn.recommender.lists.recommender import Recommender
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.doctor.check import Bench, Finding, Mismatch, NotApplicable, relative_error, within
from dgl_dgcnhn.trainer.layout import Layout
from dgl_dgcnhn.trainer.partition import partition

GRAPH = {"users": 400, "items": 300, "draws": 9000, "tastes": 4}
# The rate is constant, so that a run which is extended equals one that was long from the start.
SETTINGS: Settings = {"model.layers": 3, "train.epochs": 4, "train.batch_size": 4096, "train.schedule": "constant"}

_TOLERANCE = 1e-3  # another order of sums gives about 1e-6, and a missing halo about 1e-1
_K = 20


def _events() -> pa.Table:
    users, items = planted_pairs(**GRAPH)
    return pa.table({"user": users, "item": items})


def _train(bench: Bench, data: Any, out: Path, settings: Settings, resume: bool = False) -> FinishedRun:
    train(data, out, bench.runtime | SETTINGS | settings, resume)
    return FinishedRun(out)


def _folder(bench: Bench, name: str, device: torch.device) -> Path:
    return bench.scratch / f"{name}-{device.index or 0}"


def _unbroken(bench: Bench, device: torch.device) -> FinishedRun:
    """Returns the run that `one_rank` stored for that device."""
    folder = _folder(bench, "unbroken", device)
    if not (folder / "metrics.json").exists():
        raise NotApplicable("it needs the job on one rank, which didn't finish")
    return FinishedRun(folder)


def _embeddings(run: FinishedRun, ntype: str) -> np.ndarray:
    return run.model.embeddings.nodes(ntype).embedding.take(np.arange(len(run.ids(ntype))))


def _losses(run: FinishedRun) -> list[float]:
    return [epoch["loss"] for epoch in run.history()]


def _same_model(run: FinishedRun, expected: FinishedRun, reference: str) -> Finding:
    errors = {f"{t} embeddings": relative_error(_embeddings(run, t), _embeddings(expected, t)) for t in NODE_TYPES}
    errors["losses"] = relative_error(_losses(run), _losses(expected))
    return within(_TOLERANCE, errors, reference)


def one_rank(bench: Bench) -> Finding:
    run = _train(bench, _events(), _folder(bench, "unbroken", bench.device), {})
    run.model.verify()
    metrics = run.metrics()
    ours = metrics["test"]["recall@20"]
    popular = metrics["popular"]["recall@20"]
    if not ours > popular:
        raise Mismatch(f"it learned nothing: Recall@20 is {ours:.3f}, and that of the popular items {popular:.3f}")
    return Finding(f"trained and stored; Recall@20 is {ours:.3f}, and that of the popular items {popular:.3f}")


def checkpoint(bench: Bench) -> Finding:
    unbroken = _unbroken(bench, bench.device)
    folder = _folder(bench, "resumed", bench.device)
    first_epoch = _train(bench, _events(), folder, {"train.epochs": 1}).history()[0]
    resumed = _train(bench, _events(), folder, {}, resume=True)
    if resumed.history()[0]["seconds"] != first_epoch["seconds"]:
        raise Mismatch("the run started again, and didn't go on from its checkpoint")
    return _same_model(resumed, unbroken, "an unbroken run")


def lists(bench: Bench) -> Finding:
    """Nearly equal scores may swap their places, so lists are compared by their items' scores in float64."""
    run = _unbroken(bench, bench.device)
    users = np.flatnonzero(run.model.embeddings.users.degree.take(np.arange(len(run.ids("user")))))
    exact = _embeddings(run, "user")[users].astype(float) @ _embeddings(run, "item").T.astype(float)
    for had in (run.model.histories.seen, run.model.histories.held_out):
        if had.exists():
            exact[had.take_pairs(users, exact.shape[1]).matrix.nonzero()] = -np.inf
    best = -np.sort(-exact)[:, :_K]

    errors = {}
    for device in {"cpu", bench.device.type}:
        recommender = Recommender(run.path, device)
        ids = recommender.users.take(users)
        for way, asked in (("all users", ids), ("one user", ids[:1])):
            table = recommender.recommend(asked, _K)
            rows = pc.index_in(table["user"], ids).to_numpy()
            items = pc.index_in(table["item"], recommender.items).to_numpy()
            expected = best[: len(asked)][np.isfinite(best[: len(asked)])]
            if len(table) != len(expected):
                raise Mismatch(f"{way} on {device}: {len(table)} items are listed, and not {len(expected)}")
            errors[f"the items for {way} on {device}"] = relative_error(exact[rows, items], expected)
            errors[f"the scores for {way} on {device}"] = relative_error(table["score"].to_pylist(), expected)
    return within(1e-5, errors, "float64" if bench.device.type == "cpu" else "float64, as on the CPU")


def several_ranks(bench: Bench, mode: str | None, by_columns: bool) -> Finding:
    """A collective: partitions, and trains in one layout. Without a `mode`, there is one part."""
    world = bench.world
    one = _unbroken(bench, torch.device(bench.device.type, 0))
    parts = 1 if mode is None else 2 if by_columns else world.size
    layout = Layout(parts, world.size // parts, mode)
    folder = bench.scratch / str(layout)
    world.from_leader(lambda: partition(_events(), parts, folder / "parts", DataConfig()))
    settings = {"runtime.parallel": mode or "auto", "runtime.column_ranks": layout.columns}
    finding = _same_model(_train(bench, folder / "parts", folder / "run", settings), one, "one rank")
    return Finding(f"{layout}: {finding.text}", finding.details)
