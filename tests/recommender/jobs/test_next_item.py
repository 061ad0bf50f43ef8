"""Logs whose order matters, from `fit` to the lists."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import QUICK_FIT, execute, flags, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.data.fit_split import read_for_fit
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder
from dgl_dgcnhn.recommender.search.presets import fit as stages

SMALL = QUICK_FIT | {
    "model.layers": 2,
    "blend.sequence_dim": 32,
    "blend.sequence_dropout": 0,
    "blend.sequence_lr": 0.02,
}
SMALL |= {"eval.monitor": "ndcg@10", "blend.count": 20}


def sessions(count, seed):
    """Each item is 7 times the one two clicks before, modulo 151, but for a fifth."""
    rng = np.random.default_rng(seed)
    items = rng.integers(1, 151, (count, 5))
    for at in range(2, 5):
        items[:, at] = np.where(rng.random(count) < 0.8, items[:, at - 2] * 7 % 151, items[:, at])
    first = 10_000 * seed
    return pd.DataFrame({"user": first + np.repeat(np.arange(count), 5), "item": items.ravel()}).assign(
        time=5 * first + np.arange(5 * count)
    )


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    path = tmp_path_factory.mktemp("clicks") / "clicks.parquet"
    sessions(2000, 0).sample(frac=1, random_state=0).to_parquet(path, index=False)
    return path


@pytest.fixture(scope="module")
def by_order(clicks, tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "by-order"
    dgl_dgcnhn.fit(clicks, path, trials=1, settings=SMALL)
    return path


def last_apart(log):
    sought = log.drop_duplicates(["user", "item"]).groupby("user").tail(1)
    return log[log["time"] < log["user"].map(sought.set_index("user")["time"])], sought


def ndcg(model, told, sought):
    lists = model.recommend(sought["user"], 10, fresh=told).to_pandas()
    return (1 / np.log2(lists.merge(sought, on=["user", "item"])["rank"] + 1)).sum() / len(sought)


def test_fit_finds_the_order_and_judges_by_later_sessions(cli, clicks, by_order, tmp_path):
    run = FinishedRun(by_order)
    comparison = run.metrics()["comparison"]
    assert run.config.data.split == "time" and run.config.blend.weights["sequence"] > 0
    assert comparison["best"] == "what followed" and comparison["baselines"]["what followed"]["gain"]["ndcg@10"][0] > 0
    assert comparison["users"] == pytest.approx(200, abs=5)
    # What it promised holds for other sessions, through the lists that it serves.
    found = ndcg(dgl_dgcnhn.load(by_order), *last_apart(sessions(600, 1)))
    assert found == pytest.approx(run.metrics()["test"]["ndcg@10"], abs=0.08) and found > 0.6
    assert "sessions that begin among them" in cli("inspect", clicks).out
    cli("report", by_order, "--out", tmp_path / "page.html")
    assert "what followed" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_test_figures_of_sessions_are_those_of_a_model_that_never_saw_them(clicks, tmp_path):
    unordered = {"blend.sequence": 0, "blend.embeddings": 1, "blend.neighbours": 0, "blend.followers": 0}
    fitted = dgl_dgcnhn.fit(clicks, tmp_path / "fit", trials=1, settings=SMALL | unordered | {"blend.trend": 0})
    log = pd.read_parquet(clicks).sort_values("time")
    cut = log["time"][log.drop_duplicates(["user", "item"]).index].quantile(0.9)
    past = log[log["time"] < cut]
    again = dgl_dgcnhn.train(past, tmp_path / "past", config=tmp_path / "fit/config.yaml")
    found = ndcg(again, *last_apart(log[~log["user"].isin(past["user"])]))
    assert fitted.metrics["test"]["ndcg@10"] == pytest.approx(found, abs=0.003) and found > 0.1


def test_the_saved_settings_train_as_good_a_model_from_scratch(clicks, by_order, tmp_path):
    again = dgl_dgcnhn.train(clicks, tmp_path, config=by_order / "config.yaml")
    later = last_apart(sessions(600, 1))
    assert ndcg(again, *later) > 0.95 * ndcg(dgl_dgcnhn.load(by_order), *later)


def test_a_fit_that_is_stopped_after_the_encoder_resumes_to_the_same_lists(
    cli, clicks, by_order, tmp_path, monkeypatch
):
    def unplug(_):
        raise OSError("unplugged")

    with monkeypatch.context() as patch:
        patch.setattr(stages, "first_guess", unplug)
        cli("fit", clicks, "--out", tmp_path, "--trials", 1, *flags(SMALL), fails="unplugged")
    assert "The encoder takes" not in cli("fit", clicks, "--out", tmp_path, "--resume").err
    assert dgl_dgcnhn.load(tmp_path).recommend() == dgl_dgcnhn.load(by_order).recommend()


def test_without_a_gain_from_the_order_no_encoder_is_trained(fitted):
    assert FitFolder(RunFolder(fitted)).plan().results["encoder"]["blend.sequence"] == 0 and not list(
        fitted.rglob("learned-*")
    )
    assert FinishedRun(fitted).config.blend.weights["sequence"] == 0


def test_too_few_sessions_of_users_that_never_return_are_split_at_random():
    *_, split, why = read_for_fit(sessions(500, 0), DataConfig(), ())
    assert split == "random" and "too few returning users" in why


def test_evaluate_scores_each_next_event_as_the_served_lists_do(cli, by_order, tmp_path):
    later = pd.concat([sessions(300, 1), pd.DataFrame({"user": [99_999], "item": [1], "time": [10**6]})])
    later.sample(frac=1, random_state=0).to_csv(tmp_path / "later.csv", index=False)
    cli("evaluate", by_order, "--on", tmp_path / "later.csv", fails="--next")
    found = json.loads(cli("evaluate", by_order, "--on", tmp_path / "later.csv", "--next", "--json").out)
    assert (found["users"], found["pairs"], found["best_baseline"]) == (300, 300, "what followed")
    assert found["runs"][0]["ndcg@10"] == pytest.approx(ndcg(dgl_dgcnhn.load(by_order), *last_apart(later[:-1])))
    later[-1:].to_csv(tmp_path / "one.csv", index=False)
    cli("evaluate", by_order, "--on", tmp_path / "one.csv", "--next", fails="before its last")


def test_a_history_is_oldest_first_in_every_form(cli, by_order, tmp_path):
    live = tmp_path / "live"
    dgl_dgcnhn.publish(by_order, live)
    model = dgl_dgcnhn.load(shutil.copytree(live, tmp_path / "copy", symlinks=True))
    expected = model.fold_in([2, 3], 3)["item"].to_pylist()
    assert expected[0] == 14 and model.fold_in([3, 2], 3)["item"][0].as_py() == 21
    assert model.fold_in([2, 3], 1, exclude_items=[14])["item"].to_pylist() == expected[1:2]
    assert model.fold_in([2, 3], 1, explain=True)["because"][0][0]["item"].as_py() == 2

    timed = [{"item": 3, "time": "2026-01-02"}, {"item": 2, "time": "2026-01-01"}]
    typed = [{"item": item, "type": kind} for item, kind in ((2, "view"), (9, "dislike"), (3, "view"))]
    for history in (timed, typed, [{"item": 2}, 3]):
        assert model.fold_in(history, 3)["item"].to_pylist() == [item for item in expected if item != 9]
    (tmp_path / "fresh.csv").write_text("user,item,time\nnew,3,8\nnew,2,7\n")
    for options in (("--history", 2, 3), ("--user", "new", "--fresh", tmp_path / "fresh.csv")):
        assert pd.read_csv(io.StringIO(cli("recommend", live, *options, "-k", 3).out))["item"].tolist() == expected
    for history, words in (([{"item": 2, "time": 1}, 3], "lacks its time"), ([{"sku": 2}], "no 'sku'")):
        with pytest.raises(dgl_dgcnhn.UserError, match=words):
            model.fold_in(history)


def test_an_events_type_has_the_weight_of_the_runs_own_log(tmp_path):
    log = pd.DataFrame({"user": [0, 0, 1, 1], "item": list("acbd"), "event": "view"})
    settings = {"data.event_weights": "view:1,buy:3,hide:-1", "blend.strength": 1, "data.validation": 0, "data.test": 0}
    settings |= {
        "blend.embeddings": 0,
        "blend.followers": 1,
        "blend.follower_recency": 1,
        "blend.follower_power": 1,
        "train.epochs": 1,
    }
    model = dgl_dgcnhn.train(log, tmp_path, settings=settings)
    history = [{"item": "a", "type": "Buy"}, {"item": "b", "type": "view"}]
    assert model.fold_in(history).select(["item", "score"]).to_pydict() == {"item": ["c", "d"], "score": [1.5, 0.5]}
    assert model.fold_in([*history, {"item": "c", "type": "hide"}])["item"].to_pylist() == ["d"]


def test_two_ranks_fit_the_same_encoder_and_fold_sessions_in_alike(clicks, by_order, tmp_path):
    execute(torchrun(2, "-m", "dgl_dgcnhn", "fit", clicks, "--out", tmp_path, "--trials", 1, *flags(SMALL)))
    ours, theirs = (dgl_dgcnhn.load(run) for run in (tmp_path, by_order))
    for split in ("validation", "test"):
        assert ours.metrics[split] == pytest.approx(theirs.metrics[split], rel=0.01)
    assert ours.fold_in([2, 3])["score"].to_numpy() == pytest.approx(
        theirs.fold_in([2, 3])["score"].to_numpy(), rel=0.02
    )


def test_a_catalogues_new_items_are_tuned_beside_the_encoder_and_get_nothing_from_it(clicks, tmp_path):
    (tmp_path / "items.csv").write_text("item,tags\n" + "".join(f"{item},t{item % 9}\n" for item in range(1, 160)))
    settings = SMALL | {"data.item_features": str(tmp_path / "items.csv"), "blend.sequence": 1}
    model = dgl_dgcnhn.fit(clicks, tmp_path / "run", trials=1, settings=settings)
    assert model.metrics["new_items"]["users"] > 100
    known, new = model.score("new", [14, 155], fresh={"new": [2, 3, 156]}, explain=True).to_pylist()
    assert (new["source"], new["shares"]["sequence"]) == ("features", 0) and known["shares"]["sequence"] > 1
