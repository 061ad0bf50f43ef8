"""What every registered term must do. A term that is added gets all of these checks with no change here."""

import json
import os
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from support import QUICK, TESTS, execute

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.lists import explanations
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.terms.attributes import Lift
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.log import Context, TrainingLog
from dgl_dgcnhn.recommender.terms.term import SharedSettings
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.layout import ALONE, Workload
from dgl_dgcnhn.trainer.validation import topk
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct

CPU = torch.device("cpu")
WEIGHTS = [name for term in TERMS for name in term.weights]


@pytest.fixture(scope="module", params=TERMS, ids=lambda term: term.weights[0])
def term(request):
    return request.param


@pytest.fixture(scope="module")
def log(term, shop):
    """With types, for a term that reads them."""
    events = pd.read_csv(shop.log)
    types = np.random.default_rng(0).choice(["view", "cart", "purchase"], len(events))
    return events.assign(event=types) if term.with_a_target else events


@pytest.fixture(scope="module")
def alone(term, log, shop, tmp_path_factory):
    """A model with only this term, of a log that has every signal."""
    settings = {key: value for key, value in shop.settings.items() if key.startswith("data.")}
    settings["data.target_event"] = "purchase" if term.with_a_target else None
    settings |= {f"blend.{name}": 1.5 * (name in term.weights) for name in WEIGHTS}
    settings |= {"blend.repeats": True, "blend.history_half_life": 0.5, "data.validation": 0, "data.test": 0}
    settings |= {"blend.sequence_epochs": 2, "blend.history_recency": 0.99}
    run = tmp_path_factory.mktemp("alone")
    people = run.with_suffix(".csv")  # of just the log's users
    people.write_text("user,likes,age\n" + "".join(f"u{user},c{user % 4},{user % 9}\n" for user in range(300)))
    settings["data.user_features"] = people
    dgl_dgcnhn.train(log, run, settings=QUICK | settings)
    return StoredModel(FinishedRun(run), CPU)


@pytest.fixture(scope="module")
def users(alone):
    return alone.users(np.arange(len(alone.ids["user"])))


@pytest.fixture(scope="module")
def scores(term, alone, users):
    """users x items, from the one method that a scorer must have."""
    assert set(alone.terms) == set(term.weights)
    out = torch.zeros(users.hidden.shape)
    for weight, scorer in alone.terms.values():
        scorer.against(alone.all_items)(users, out, weight)
    assert out.isfinite().all() and out.std(1).min() > 0
    return out.numpy()


def test_its_settings_are_its_own_and_it_is_off_by_default(term):
    others = {key for other in TERMS if other is not term for key in other.Settings.model_fields}
    own = term.Settings.model_fields.keys() - others
    assert {*term.weights, *(term.tuning.axes if term.tuning else ())} <= own
    assert own | SharedSettings.model_fields.keys() == term.Settings.model_fields.keys()
    assert term(term.Settings()).is_on == (term.weights == ("embeddings",))
    assert len(set(WEIGHTS)) == len(WEIGHTS)


def test_what_it_learns_is_stored(term, alone, log):
    dataset = read_dataset(log, alone.config.data)
    log = TrainingLog.of_part(Partitioner(dataset, 1).part(0), World(CPU), Context())
    learned = alone.config.blend.terms[TERMS.index(term)].fit(log, None)
    assert set(learned) == {*term.stores, *term.stores_whole} <= set(alone.items.learned) or term.reads_embeddings
    for name, table in learned.items():
        stored = alone.items.learned[name]
        assert stored.shape == table.shape and (stored != table).sum() == 0


def test_a_score_is_the_same_for_one_user_and_for_given_pairs(alone, users, scores):
    for row in (0, 7):
        found = sum(weight * scorer.of_one(users[row : row + 1]) for weight, scorer in alone.terms.values())
        assert found == pytest.approx(scores[row], abs=1e-4)
    candidates = np.random.default_rng(0).integers(100, size=(len(users), 9))
    for some in (slice(None), slice(7, 8)):
        found = sum(weight * scorer.at(users[some], candidates[some]) for weight, scorer in alone.terms.values())
        assert found == pytest.approx(np.take_along_axis(scores, candidates, 1)[some], abs=1e-4)
    rows, items = np.random.default_rng(0).integers(100, size=(2, 50))
    assert explanations.pair_scores(alone, users, rows, items) == pytest.approx(scores[rows, items], abs=1e-4)


@pytest.mark.parametrize("fewest_fused", [1, 10**6], ids=["fused if it can be", "by matrix"])
def test_its_top_k_is_that_of_a_full_sort(alone, users, scores, fewest_fused, monkeypatch):
    monkeypatch.setattr(topk, "FEWEST_FUSED_USERS", fewest_fused)
    monkeypatch.setattr(topk, "ITEM_BLOCK", 37)
    monkeypatch.setitem(topk.SCORES_AT_A_TIME, "cpu", 2000)
    allowed = alone.all_items[::2]
    lists = alone.lists(users, 9, allowed)
    assert lists.scores.numpy() == pytest.approx(-np.sort(-scores[:, allowed])[:, :9], abs=1e-4)
    assert lists.scores.numpy() == pytest.approx(np.take_along_axis(scores, lists.items.numpy(), 1), abs=1e-4)


def test_it_scores_items_that_are_added_later(alone, scores):
    wider = dgl_dgcnhn.load(alone.run.path).with_items({"item": ["hat"], "tags": ["red|size3"]})
    found = wider.score(wider.users[0], wider.items)["score"].to_numpy()
    assert found[:-1] == pytest.approx(scores[0], abs=1e-4) and np.isfinite(found[-1])


def test_its_explanation_adds_up(alone, users, scores):
    recommender = dgl_dgcnhn.load(alone.run.path)
    rows = recommender.score(recommender.users[7], recommender.items, explain=True).to_pylist()
    assert [sum(row["shares"].values()) for row in rows] == pytest.approx(scores[7], abs=1e-4)
    for name, (weight, scorer) in alone.terms.items():
        if type(scorer) is DotProduct:  # a part of it is the user's own layer 0, which belongs to no item
            assert any(row["because"] for row in rows)
        elif not isinstance(scorer, Bias | Lift):  # which no item adds to
            parts = weight * scorer.by_source(users, 7, alone.all_items)
            assert parts.sum(0) == pytest.approx([row["shares"][name] for row in rows], abs=1e-4)


def from_an_export(folder):
    """The scores by the formula of docs/reference.md."""
    users, items = (pq.read_table(folder / f"{name}.parquet").to_pydict() for name in ("users", "items"))
    number = {item: at for at, item in enumerate(items["id"])}

    def dense(places, values, width):
        matrix = np.zeros((len(values), width))
        for row, where, what in zip(matrix, places, values, strict=True):
            row[where] = what
        return matrix

    def of_seen(column):
        return dense([[number[item] for item in seen] for seen in users["seen"]], users[column], len(number))

    blend = json.loads((folder / "blend.json").read_text())
    share = blend["embeddings"]
    scores = (
        share * np.array(users["embedding"]) @ np.array(items["embedding"]).T + items["bias"] + of_seen("seen_score")
    )
    for file in set(folder.glob("*.parquet")) - {folder / "users.parquet", folder / "items.parquet"}:
        links, weights = pq.read_table(file).to_pydict(), np.zeros((len(number),) * 2)
        weights[[number[item] for item in links["source"]], [number[item] for item in links["target"]]] = links[
            "weight"
        ]
        sums = of_seen(f"{file.stem}_weight" if f"{file.stem}_weight" in users else "seen_weight") @ weights
        scores += blend["followers"] * sums ** blend["follower_power"] if file.stem == "followers" else sums
    for name in {"sequence", "attributes"} & set(users):
        scores += np.array(users[name]) @ np.array(items[name]).T
    tokens = dense(items["tokens"], items["token_values"], 99)
    profiles = of_seen("seen_weight") @ tokens
    return scores + items["profile_weight"] * (profiles @ tokens.T) / np.linalg.norm(profiles, axis=1, keepdims=True)


def test_its_export_repeats_its_scores(alone, scores, tmp_path):
    dgl_dgcnhn.load(alone.run.path).export(tmp_path)
    assert from_an_export(tmp_path) == pytest.approx(scores, abs=1e-4)


def test_an_update_learns_new_users_and_items(term, alone, log, tmp_path):
    """Sixty users arrive, who each have five of the twelve items 100 to 111 in turn. Nobody had those before."""
    rows = [(f"new{n}", f"i{100 + (n + step) % 12}", 5000 + 5 * n + step, 1) for n in range(60) for step in range(5)]
    log = pd.concat([log, pd.DataFrame(rows, columns=log.columns[:4])]).fillna("purchase")
    people = pd.read_csv(alone.config.data.user_features)
    newcomers = pd.DataFrame({"user": [f"new{n}" for n in range(60)], "likes": "c9", "age": 4})
    settings = {"data.user_features": pd.concat([people, newcomers]), "train.epochs": 12}
    dgl_dgcnhn.publish(alone.run.path, tmp_path / "live")
    assert dgl_dgcnhn.update(tmp_path / "live", log, force=True, settings=settings)["published"]
    anew = dgl_dgcnhn.train(log, tmp_path / "anew", config=alone.run.config_file, settings=settings)

    def mean_place(model):
        """Of the new items in the new users' lists of all 120."""
        lists = model.recommend(newcomers["user"], 120).to_pandas()
        return lists["rank"][lists["item"].isin([item for _, item, *_ in rows])].mean()

    by_chance, best = 60, mean_place(anew)
    assert mean_place(dgl_dgcnhn.load(tmp_path / "live")) <= best + max(5, (by_chance - best) / 3)


def test_its_memory_covers_its_tables(term, alone, log):
    dataset = read_dataset(log, alone.config.data)
    part = Partitioner(dataset, 1).part(0)
    workload = Workload(alone.config, part.sizes(), dataset.summary(), ALONE, part.side_tables())
    estimate = alone.config.blend.terms[TERMS.index(term)].memory(workload, on_cpu=True)
    tables = [alone.items.learned[name] for name in term.stores]
    held = sum(8 * table.nnz if hasattr(table, "nnz") else table.nbytes for table in tables)
    assert held <= 1.1 * estimate.kept + 32 * len(alone.all_items)


@pytest.mark.skipif("PLANT" in os.environ, reason="this is that process")
def test_a_new_term_needs_only_its_file_and_its_registration(tmp_path):
    options = "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path, "-k", "echo"
    result = execute(
        [sys.executable, "-m", "pytest", *options, TESTS / "recommender/terms/test_contract.py"],
        env={"PLANT": "echo_term"},
    )
    assert "10 passed" in result.stdout
