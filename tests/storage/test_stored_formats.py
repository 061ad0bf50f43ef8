"""Each folder in stored/ was written by the release that introduced that format version, and is never written again."""

import io
import json
import shutil

import pandas as pd
import pytest
from support import INPUTS, TESTS, assert_same_run, flags

import dgl_dgcnhn

VERSIONS = sorted((TESTS / "stored").iterdir())


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_gives_its_stored_lists(cli, stored, tmp_path):
    for name, who in (("lists.csv", ["--all-users"]), ("fold-in.csv", ["--history", "a1", "d4"])):
        now, then = pd.read_csv(io.StringIO(cli("recommend", stored / "run", *who).out)), pd.read_csv(stored / name)
        pd.testing.assert_frame_equal(now[then.columns], then, rtol=0, atol=1e-5)
    cli("export", stored / "run", "--out", tmp_path)
    cli("report", stored / "run", "--out", tmp_path / "report.html")


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("data", ["parts", "raw"])
def test_a_stored_checkpoint_resumes_to_the_stored_model(cli, stored, data, tmp_path, monkeypatch):
    monkeypatch.chdir(stored)  # where its catalogue is
    run = shutil.copytree(stored / "run", tmp_path / "run")
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    shutil.rmtree(run / "model")
    source = stored / "parts" if data == "parts" else next(stored.glob("log.*"), INPUTS / "clean.csv")
    assert "Resuming after step 2." in cli("train", source, "--out", run, "--resume").err
    assert_same_run(run, stored / "run", 1e-4)
    assert json.loads((run / "run.json").read_text())["format_version"] >= int(stored.name.removeprefix("v"))


@pytest.mark.parametrize("name", ["v3/ranked", "v4/with-target"])
def test_stored_trees_attributes_and_types_give_their_stored_lists(cli, name):
    """So no input of the ranker can change its meaning."""
    then = pd.read_csv(TESTS / f"stored/{name}-lists.csv")
    now = cli("recommend", TESTS / "stored" / name, "-k", 10, "--user", *then["user"].unique())
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(now.out))[then.columns], then, rtol=0, atol=1e-4)
    assert not now.err


def test_a_stored_index_is_used_and_gives_its_stored_lists(cli):
    assert dgl_dgcnhn.load(TESTS / "stored/v4/run", "cpu")._model.index.clusters.ntotal == 5
    now = pd.read_csv(io.StringIO(cli("recommend", TESTS / "stored/v3/indexed", "--all-users").out))
    pd.testing.assert_frame_equal(now, pd.read_csv(TESTS / "stored/v3/indexed-lists.csv"), rtol=0, atol=1e-5)
    assert dgl_dgcnhn.load(TESTS / "stored/v3/indexed", "cpu")._model.index.clusters.ntotal == 5


def test_a_search_in_optunas_journal_keeps_its_runs_and_its_settings(cli, tmp_path):
    search = shutil.copytree(TESTS / "stored_searches/v1", tmp_path / "search")
    settings = {"model.layers": 1, "model.dim": 4, "train.epochs": 3, "train.batch_size": 16, "train.eval_every": 1}
    settings |= {"eval.monitor": "ndcg@20", "data.validation": 0.3}
    ranges = "--search", "train.l2=0.001:1:log", "--search", "model.layers=1,2", "--search", "train.negatives=1:4"
    cli("tune", INPUTS / "clean.csv", "--out", search, *flags(settings), *ranges, fails=["version 1", "best.yaml"])
    assert cli("recommend", search / "refit-2", "--all-users").out
    cli("train", INPUTS / "clean.csv", "--config", search / "best.yaml", "--out", tmp_path / "again")


@pytest.mark.parametrize(
    "setting",
    [
        "blend.repeats=true",
        "blend.history_half_life=0.2",
        "blend.strength=0.5",
        "train.strength=0.5",
        "data.weight_column=rating",
        "data.item_features=items.csv",
    ],
)
def test_parts_of_version_1_refuse_what_they_did_not_store(cli, setting, tmp_path):
    cli("train", VERSIONS[0] / "parts", "--out", tmp_path / "run", "--set", setting, fails="artition again")


def test_a_stored_run_resumes_on_its_log_with_low_ratings_as_likes_but_its_config_reads_them_anew(cli, tmp_path):
    pd.read_csv(INPUTS / "clean.csv", dtype=str, na_filter=False).assign(rating=[1, 5, 5] * 4).to_csv(
        tmp_path / "log.csv"
    )
    run = shutil.copytree(VERSIONS[1] / "run", tmp_path / "run")
    assert "dislike" in cli("inspect", tmp_path / "log.csv", "--config", run / "config.yaml").err
    assert "dislike" not in cli("train", tmp_path / "log.csv", "--out", run, "--resume").err
