"""The approximate index, against the exact lists of the same model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import small_index
from support import QUICK, assert_same_run, execute, flags, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.cli import main
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.recommender import indexing
from dgl_dgcnhn.recommender.model import index
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.storage.arrays import ArrayFile

SETTINGS = QUICK | {"train.epochs": 8, "train.batch_size": 4096, "train.lr": 0.05, "data.validation": 0}
SETTINGS |= {"eval.index_items": 1000, "blend.neighbours": 2, "blend.popularity": 0.1, "blend.followers": 0.1}


@pytest.fixture(scope="module")
def log():
    return pd.DataFrame(dict(zip(("user", "item"), planted_pairs(600, 4000, 20_000, 8), strict=True)))


@pytest.fixture(scope="module")
def indexed(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("indexed")
    with pytest.MonkeyPatch.context() as patch:
        small_index.install(patch.setattr)
        dgl_dgcnhn.train(log, out, settings=SETTINGS)
    return out


def test_its_lists_have_exact_scores_and_agree_as_measured(indexed):
    model = dgl_dgcnhn.load(indexed)
    found, exact = (model.recommend(exact=x).to_pandas() for x in (False, True))
    agreement = len(found.merge(exact, on=["user", "item"])) / len(exact)
    stated = json.loads((indexed / "model/index.json").read_text())["agreement"]
    assert stated >= 0.98 and agreement == pytest.approx(stated, abs=0.01)
    assert found["score"].to_numpy() == pytest.approx(
        model.score(found["user"], found["item"])["score"].to_numpy(), abs=1e-4
    )


def test_rules_that_take_away_a_users_best_items_and_sessions_agree_too(indexed):
    model = dgl_dgcnhn.load(indexed)
    assert model._model.index.info.depth >= 20

    def agreement(ask):
        pairs = [[set(ask(user, exact=x)["item"].to_pylist()) for x in (False, True)] for user in range(60)]
        return np.mean([len(found & exact) / len(exact) for found, exact in pairs])

    def best(user, count):
        return model.recommend(user, count, exact=True)["item"].to_pylist()

    for count in (10, 90, 600):
        assert agreement(lambda user, n=count, **x: model.recommend(user, exclude_items=best(user, n), **x)) >= 0.98
        assert agreement(lambda user, n=count, **x: model.recommend(user, exclude={user: best(user, n)}, **x)) >= 0.98
    assert agreement(lambda user, **x: model.recommend(user, offset=60, **x)) >= 0.98
    assert agreement(lambda user, **x: model.fold_in(model.items[60 * user].as_py(), **x)) >= 0.98


def test_metrics_are_exact_unless_the_index_is_asked_for(log, indexed, tmp_path, monkeypatch):
    small_index.install(monkeypatch.setattr)
    monkeypatch.setattr(indexing, "LEAST_AGREEMENT", 0)  # so that it keeps its first, poor search
    monkeypatch.setattr(index, "_MOST_FOUND", 5)
    usual = dgl_dgcnhn.load(indexed).metrics
    without = dgl_dgcnhn.train(log, tmp_path / "without", settings=SETTINGS | {"eval.index_items": 0}).metrics
    asked = dgl_dgcnhn.train(log, tmp_path / "asked", settings=SETTINGS | {"eval.by_index": True}).metrics
    assert (usual["ranked"], asked["ranked"]) == ("exactly", "by index")
    assert usual["test"] == without["test"] != asked["test"]
    later = log[:2000].assign(user=log["user"][:2000].to_numpy()[::-1])
    for settings, expected in (({}, "exactly"), ({"eval.by_index": True}, "by index")):
        assert dgl_dgcnhn.evaluate(indexed, later, minutes=1e-3, settings=settings)["runs"][0]["ranked"] == expected


def test_three_ranks_build_the_same_index_and_each_holds_a_third(log, indexed, tmp_path):
    log.to_parquet(tmp_path / "log.parquet")
    arguments = "train", tmp_path / "log.parquet", "--out", tmp_path / "run", *flags(SETTINGS)
    execute(torchrun(3, "-m", "dgl_dgcnhn", *arguments), env={"PLANT": "small_index"})
    one, three = (dgl_dgcnhn.load(run) for run in (indexed, tmp_path / "run"))
    pieces = [ArrayFile(tmp_path / f"run/model/index-{rank}.arrow")["index.weight"] for rank in range(3)]
    held = [index.Index.of_pieces([piece], None).clusters.ntotal for piece in pieces]
    assert sum(held) == len(one.items) and max(held) < 0.34 * len(one.items)
    assert one._model.index.info.probes == three._model.index.info.probes
    ours, theirs = (model.recommend().to_pandas() for model in (three, one))
    assert len(ours.merge(theirs, on=["user", "item"])) > 0.998 * len(theirs)


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
def test_the_model_is_stored_before_the_index_is_tried(log, indexed, tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    monkeypatch.setattr(indexing, "_centroids", fail)
    log.to_parquet(tmp_path / "log.parquet")
    arguments = "train", tmp_path / "log.parquet", "--out", tmp_path / "run", *flags(SETTINGS)
    assert main(list(map(str, arguments))) == {MemoryError: 0, KeyboardInterrupt: 130}[fault]
    assert_same_run(tmp_path / "run", indexed, 0)
    assert FinishedRun(tmp_path / "run").model.index is None


def test_it_follows_its_model_and_no_other(indexed, run, tmp_path):
    dgl_dgcnhn.publish(indexed, tmp_path / "live")
    dgl_dgcnhn.forget(tmp_path / "live", [5])
    assert FinishedRun(tmp_path / "live").model.index.info == FinishedRun(indexed).model.index.info
    other = shutil.copytree(run, tmp_path / "other")
    for file in (indexed / "model").glob("index*"):
        shutil.copy(file, other / "model")
    assert FinishedRun(other).model.index is None
    dgl_dgcnhn.forget(other, ["u5"])
    assert FinishedRun(other).model.index is None


def test_a_poor_search_still_pages_and_is_not_used_where_lists_must_be_exact(indexed, tmp_path):
    """It reads one cluster, where it was measured with more."""
    info = shutil.copytree(indexed, tmp_path / "run") / "model/index.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"probes": 1, "depth": 100}))
    model = dgl_dgcnhn.load(tmp_path / "run")
    exact = model.recommend(5, 4000, exact=True)["item"].to_pylist()
    pages = [item for at in range(0, 4000, 80) for item in model.recommend(5, 80, offset=at)["item"].to_pylist()]
    assert pages[:100] != exact[:100] and sorted(pages) == sorted(exact)
    assert pages[100:] == [item for item in exact if item not in pages[:100]]
    narrow = np.arange(0, 4000, 3)
    assert model.recommend(5, items=narrow) == model.recommend(5, items=narrow, exact=True)
    assert not set(model.recommend(5, exclude_items=pages[:9])["item"].to_pylist()) & set(pages[:9])


def test_a_stranger_and_a_session_get_their_exact_lists(indexed):
    model = dgl_dgcnhn.load(indexed)
    assert model.recommend("nobody")["item"] == model.recommend("nobody", exact=True)["item"]
    assert model.fold_in([1, 2], 3)["item"] == model.fold_in([1, 2], 3, exact=True)["item"]


def test_an_index_that_falls_short_is_not_kept(log, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_MOST_FOUND", 1)
    model = dgl_dgcnhn.train(log, tmp_path, settings=SETTINGS | {"blend.neighbours": 0, "blend.followers": 0})
    assert not (tmp_path / "model/index.json").exists() and model.metrics["ranked"] == "exactly"
