"""Metrics, lists, fold-in and the export all follow one blended score."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
from support import BLENDED, DEVICES, QUICK, flags, stored_rows

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig

SETTINGS = QUICK | {"data.split": "time", "blend.embeddings": 0.5, "blend.trend": 0.2, "blend.cold": "recent"}
SETTINGS |= BLENDED | {"blend.method": "ease", "blend.count": 999, "blend.source_power": 0, "blend.half_life": 0.1}


@pytest.fixture(scope="module")
def blended(timed_events, tmp_path_factory):
    """The run, its data, the dense scores beside the embeddings', and the recent counts."""
    folder = tmp_path_factory.mktemp("blend")
    (folder / "log.csv").write_text(timed_events.read_text() + "late,i1,99999\n")
    dgl_dgcnhn.train(folder / "log.csv", folder / "run", settings=SETTINGS)
    data = read_dataset(folder / "log.csv", DataConfig(split="time"))
    times, train = data.events["train"].edge_data["times"], data.train.toarray()
    later = (times[:, None] < times).mean(1)
    recent = np.bincount(train.nonzero()[1], 0.5 ** (later / 0.1), train.shape[1])
    weights, bias = 3 * reference.ease(train, 2), 0.2 * np.log1p(recent) - 0.05 * np.log1p(train.sum(0))
    return folder / "run", data, lambda seen: seen @ weights + bias, recent


def dense_scores(blended, seen):
    run, data, beside, recent = blended
    users, items = (rows.astype(float) for rows in stored_rows(run))
    return np.where(data.train.sum(1)[:, None] > 0, 0.5 * users @ items.T + beside(seen), recent)


def assert_lists(table, scores, hidden, ids, k):
    """By score, since rounding may swap two items that are all but tied."""
    rows = table.to_pandas()
    users, items = ([ids[t].index(x) for x in rows[t]] for t in ("user", "item"))
    best = -np.sort(np.where(hidden, np.inf, -scores))[:, :k]
    assert not hidden[users, items].any() and rows["score"].to_numpy() == pytest.approx(scores[users, items], abs=1e-3)
    assert rows["score"].to_numpy() == pytest.approx(best[np.isfinite(best)], abs=1e-3)


def test_the_metrics_are_those_of_the_dense_score(blended):
    run, data = blended[:2]
    train, valid, test = (matrix.toarray() for matrix in (data.train, data.valid, data.test))
    for section, seen, truth in (("validation", train, valid), ("test", train | valid, test)):
        expected = reference.metrics(reference.top_k(dense_scores(blended, seen), seen, 20), truth, 20)
        found = dgl_dgcnhn.load(run).metrics[section]
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("k", [5, 10**6])
def test_filtered_lists_of_any_length_are_exact(blended, k, device):
    run, data = blended[:2]
    seen, ids = (data.train + data.valid).toarray(), {t: known.to_pylist() for t, known in data.ids.items()}
    table = dgl_dgcnhn.load(run, device).recommend(k=k, items=ids["item"][10:], exclude_items=ids["item"][::3])
    numbers = np.arange(seen.shape[1])
    assert_lists(
        table, dense_scores(blended, seen), seen | data.test.toarray() | (numbers < 10) | (numbers % 3 == 0), ids, k
    )


def test_fold_in_adds_the_same_terms(blended, tmp_path):
    run, data, beside, _ = blended
    ids, history = data.ids["item"].to_pylist(), np.isin(np.arange(data.train.shape[1]), [30, 41, 77])
    plain = {key: value for key, value in SETTINGS.items() if not key.startswith("blend.")} | {"train.eval_every": 99}
    scores = []
    for name, settings in (("plain", plain), ("blend", SETTINGS | plain)):
        recommender = dgl_dgcnhn.train(run.parent / "log.csv", tmp_path / name, settings=settings)
        listed = recommender.fold_in(np.array(ids)[history], 999).to_pydict()
        scores.append(
            np.array([score for _, score in sorted(zip(map(ids.index, listed["item"]), listed["score"], strict=True))])
        )
    assert scores[1] == pytest.approx(0.5 * scores[0] + beside(history)[~history], abs=1e-3)


def test_the_export_holds_all_that_the_ranking_needs(cli, blended, run, tmp_path):
    cli("export", blended[0], "--out", tmp_path)
    users, items, links = (
        pq.read_table(tmp_path / f"{n}.parquet").to_pydict() for n in ("users", "items", "neighbours")
    )
    number = {item: n for n, item in enumerate(items["id"])}
    weights, seen = np.zeros((len(number),) * 2), np.array([np.isin(items["id"], had) for had in users["seen"]])
    weights[[number[i] for i in links["source"]], [number[i] for i in links["target"]]] = links["weight"]
    share = json.loads((tmp_path / "blend.json").read_text())["embeddings"]
    scores = share * np.array(users["embedding"]) @ np.array(items["embedding"]).T + seen @ weights + items["bias"]
    scores[users["cold"]] = items["cold_score"]
    assert any(users["cold"])
    hidden = seen | np.array([np.isin(items["id"], some) for some in users["hidden"]])
    assert_lists(
        dgl_dgcnhn.load(blended[0]).recommend(), scores, hidden, {"user": users["id"], "item": items["id"]}, 20
    )
    cli("export", run, "--out", tmp_path, "--force")
    assert pq.read_metadata(tmp_path / "neighbours.parquet").num_rows == 0


def test_blends_that_cant_be(cli, events, tmp_path):
    train = "train", events, "--out", tmp_path, *flags(QUICK), "--set"
    cli(*train, "blend.trend=1", fails="data.split=time")
    cli(*train, "blend.embeddings=0", fails="Every weight of the blend is 0")
