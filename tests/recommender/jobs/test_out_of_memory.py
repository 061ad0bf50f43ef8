"""A job that runs out of memory says so in a line, and a search loses only that trial."""

import pytest
from memory_faults import failing_step
from support import QUICK, QUICK_FIT, assert_same_run, execute, flags, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder
from dgl_dgcnhn.trainer.training.trainer import Trainer

LINE = "The memory ran out: CUDA out of memory. Tried to allocate 2.00 GiB. Allow more"


def test_train_ends_with_one_line(cli, events, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", failing_step([0, 1]))
    cli("train", events, "--out", tmp_path / "one", *flags(QUICK), fails=LINE)
    with pytest.raises(dgl_dgcnhn.UserError, match=LINE):
        dgl_dgcnhn.train(events, tmp_path / "other", settings=QUICK)


def test_fit_loses_only_those_trials_on_one_rank_and_on_two(cli, events, tmp_path, monkeypatch):
    arguments = "fit", events, "--trials", 3, *flags(QUICK_FIT | {"runtime.parallel": "ddp"}), "--out"
    command = torchrun(2, "-m", "dgl_dgcnhn", *arguments, tmp_path / "two", "--set", "runtime.timeout_minutes=60")
    on_two = execute(command, env={"PLANT": "memory_faults", "FAILING": "0 2"}).stderr
    monkeypatch.setattr(Trainer, "step", failing_step([0, 2]))
    on_one = cli(*arguments, tmp_path / "one").err
    for name, output in (("one", on_one), ("two", on_two)):
        plan = FitFolder(RunFolder(tmp_path / name)).plan()
        assert [trial.score is None for trial in plan.trials] == [False, True, False]
        assert not plan.trials[0].point["train.attention_gradient"]  # the first guess but one
        assert output.count(LINE) == 2
    assert dgl_dgcnhn.load(tmp_path / "two").metrics["ranks"] == 2
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)
