"""The approximate index, against the exact lists of the same model."""

import json

import numpy as np
import pandas as pd
import pytest
from support import QUICK

import dgl_dgcnhn
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.recommend import index

SETTINGS = QUICK | {"train.epochs": 8, "train.batch_size": 4096, "train.lr": 0.05, "data.validation": 0}
SETTINGS |= {"eval.index_items": 1000, "blend.neighbours": 2, "blend.popularity": 0.1, "blend.followers": 0.1}


@pytest.fixture(scope="module")
def log():
    return pd.DataFrame(dict(zip(("user", "item"), planted_pairs(600, 4000, 20_000, 8), strict=True)))


@pytest.fixture(scope="module")
def indexed(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("indexed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "_ROWS_OF_A_CLUSTER", 16)
        patch.setattr(index, "_MOST_PROBED", 0.5)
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
    assert model.metrics["ranked"] == "by index"


def test_a_poor_search_still_pages_and_is_not_used_where_lists_must_be_exact(indexed, monkeypatch):
    model = dgl_dgcnhn.load(indexed)
    best = index.Index.best
    monkeypatch.setattr(index.Index, "best", lambda *x: tuple(each[1::2] for each in best(*x)))
    exact = model.recommend(5, 200, exact=True)["item"].to_pylist()
    pages = [item for at in range(0, 200, 40) for item in model.recommend(5, 40, offset=at)["item"].to_pylist()]
    assert pages[0] == exact[1] and len(set(pages)) == 200 and set(pages) == set(exact)
    narrow = np.arange(0, 4000, 3)
    assert model.recommend(5, items=narrow) == model.recommend(5, items=narrow, exact=True)
    assert not set(model.recommend(5, exclude_items=pages[:9])["item"].to_pylist()) & set(pages[:9])


def test_a_stranger_and_a_session_get_their_exact_lists(indexed):
    model = dgl_dgcnhn.load(indexed)
    assert model.recommend("nobody")["item"] == model.recommend("nobody", exact=True)["item"]
    assert model.fold_in([1, 2], 3)["item"] == model.fold_in([1, 2], 3, exact=True)["item"]


def test_an_index_that_falls_short_is_not_kept(log, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_FOUND", 1)
    monkeypatch.setattr(index.Index, "_found", lambda *_: np.zeros(0, int))
    model = dgl_dgcnhn.train(log, tmp_path, settings=SETTINGS | {"blend.neighbours": 0, "blend.followers": 0})
    assert not (tmp_path / "model/index.json").exists() and model.metrics["ranked"] == "exactly"
