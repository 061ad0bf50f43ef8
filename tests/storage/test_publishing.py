"""What readers and other writers meet while a result is replaced."""

import os
import shutil
import subprocess
import sys

import pytest
from support import LOOPBACK, QUICK, TESTS, execute

import dgl_dgcnhn
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locks import locked_folder, locked_name

RETRAIN = """
import itertools, sys, dgl_dgcnhn
for epochs in itertools.count(2):
    model = dgl_dgcnhn.train(sys.argv[1], sys.argv[2], settings={"train.epochs": epochs}, resume=True)
    print(epochs, *(table["score"][0] for table in (model.recommend("u1", 1), model.fold_in("i1", 1))), flush=True)
"""


def test_a_sample_of_kill_points(tmp_path):
    env = {"NUMBA_THREADING_LAYER": "workqueue"}
    assert (
        execute([sys.executable, TESTS / "storage/crashes.py", tmp_path, 4], env=env).stdout.count("kill points") == 9
    )


def test_a_thousand_loads_during_retraining_each_get_one_whole_model(events, tmp_path):
    settings = QUICK | {"train.epochs": 1, "train.batch_size": 9999, "data.validation": 0, "data.test": 0}
    dgl_dgcnhn.train(events, tmp_path, settings=settings)
    command = [sys.executable, "-c", RETRAIN, events, tmp_path]
    with subprocess.Popen(command, env=LOOPBACK, stdout=subprocess.PIPE, text=True) as writer:
        try:
            written, loaded = {writer.stdout.readline()}, set()
            for _ in range(1000):
                model = dgl_dgcnhn.load(tmp_path, "cpu")
                scores = (table["score"][0] for table in (model.recommend("u1", 1), model.fold_in("i1", 1)))
                loaded.add("{} {} {}\n".format(newest := model.metrics["epochs"], *scores))
            while len(written) < newest - 1 and writer.poll() is None:
                written.add(writer.stdout.readline())
        finally:
            writer.kill()
    assert loaded <= written and len(loaded) >= 10


def test_a_loaded_recommender_never_changes(events, tmp_path):
    def answers(model):
        return model.fold_in(["i1", "i2"]), model.recommend(), model.similar("i1"), model.metrics

    dgl_dgcnhn.train(events, run := tmp_path / "first", settings=QUICK | {"data.validation": 0})
    unused = dgl_dgcnhn.load(copy := shutil.copytree(run, tmp_path / "run"))
    for epochs in (5, 6):
        newer = dgl_dgcnhn.train(events, copy, settings={"train.epochs": epochs}, resume=True)
    shutil.rmtree(copy)
    assert answers(unused) == answers(dgl_dgcnhn.load(run)) and answers(unused)[0] != answers(newer)[0]


def test_every_output_has_one_writer_and_the_lock_leaves_no_trace(cli, events, run, tmp_path):
    out, holder = tmp_path / "deep/out", f"process {os.getpid()}"
    with locked_name(out):
        cli("partition", events, "--parts", 1, "--out", out, fails=holder)
        cli("split", events, "--out", out, fails=holder)
    with locked_name(out.with_suffix(".csv")):
        cli("recommend", run, "--all-users", "--out", out.with_suffix(".csv"), fails=holder)
    with locked_folder(out):
        cli("export", run, "--out", out, fails=holder)
        cli("partition", events, "--parts", 1, "--out", out, fails="not an empty folder")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", ["its own folder", "no swapping", "among other files", "the working folder"])
def test_an_export_is_replaced_whole_and_other_files_stay(cli, run, ordered_run, tmp_path, monkeypatch, place):
    cli("export", run, "--out", tmp_path / "expected")
    (tmp_path / "found").mkdir()
    if place == "no swapping":
        monkeypatch.setattr(files.ctypes, "CDLL", lambda _: None)
    elif place == "among other files":
        for name in ("found", "expected"):
            (tmp_path / name / "baskets.parquet").write_text("mine")
    elif place == "the working folder":
        monkeypatch.chdir(tmp_path / "found")
    for source in (ordered_run, run):  # of which only the first has followers.parquet
        cli("export", source, "--out", "." if place == "the working folder" else tmp_path / "found", "--force")
    found, expected = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("found", "expected"))
    assert found == expected and sorted(os.listdir(tmp_path)) == ["expected", "found"] and os.listdir()
