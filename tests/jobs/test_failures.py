"""Real processes that are killed, stopped or can't write. Each run ends as the unbroken one does."""

import shutil
import sys

import pytest
from support import QUICK, TESTS, assert_same_run, error_lines, execute, flags, torchrun

SETTINGS = flags(QUICK | {"train.checkpoint_every": 1})


def checkpoints(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").glob("step-*"))


@pytest.fixture
def broken(events, tmp_path):
    def train(fault, ranks, *options):
        launcher = torchrun(ranks, *options) if ranks > 1 else [sys.executable]
        command = [TESTS / "jobs/faulty.py", fault, ranks - 1, 9, "train", events, "--out", tmp_path / "run", *SETTINGS]
        return execute([*launcher, *command], check=False)

    return train


@pytest.fixture
def resume(cli, events, run, tmp_path):
    def check(step, tolerance=0):
        result = cli("train", events, "--out", tmp_path / "run", "--resume")
        assert f"Resuming after step {step}." in result.err
        assert_same_run(tmp_path / "run", run, tolerance)
        assert checkpoints(tmp_path / "run") == [12, 16] and not list(tmp_path.rglob("*.partial"))
        return result

    return check


@pytest.mark.parametrize("fault", ["SIGKILL", "kill-in-save"])
def test_kill_9(broken, resume, fault, tmp_path):
    assert broken(fault, 1).returncode == -9
    assert checkpoints(tmp_path / "run") == [4, 8]
    resume(8)


def test_ctrl_c_saves_in_the_middle_of_an_epoch(broken, resume):
    result = broken("SIGINT", 1)
    assert result.returncode == 130 and "--resume" in result.stderr and "Traceback" not in result.stderr
    resume(10)


def test_sigterm_to_one_rank_saves_on_all(broken, resume):
    assert "Stopped after step 10" in broken("SIGTERM", 2).stderr
    resume(10, 1e-5)


def test_a_failed_write_on_one_rank_keeps_the_last_checkpoint(broken, resume):
    result = broken("full-disk", 2)
    (line,) = error_lines(result.stderr)
    assert result.returncode and "Can't write" in line and "step-000000012" in line
    resume(8, 1e-5)


def test_a_rank_that_crashes_ends_the_others_and_shows_why(broken):
    result = broken("crash", 2)
    assert result.returncode and "ZeroDivisionError: the planted fault" in result.stderr
    assert "leaving the group" not in result.stdout  # under NCCL, that could wait forever


def test_torchrun_restarts_a_killed_job_from_its_checkpoint(broken, run, tmp_path):
    result = broken("SIGKILL", 2, "--max-restarts", 1)
    assert result.returncode == 0 and "Resuming after step 8." in result.stderr
    assert result.stdout.count("leaving the group") == 2
    assert_same_run(tmp_path / "run", run)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing", "state"])
def test_a_damaged_newest_checkpoint_is_passed_over(cli, events, resume, damage, tmp_path):
    cli("train", events, "--out", tmp_path / "run", *SETTINGS)
    shutil.rmtree(tmp_path / "run/model")
    file = tmp_path / "run/checkpoints/step-000000016" / ("state.json" if damage == "state" else "rows-0.arrow")
    content = file.read_bytes()
    half = len(content) // 2
    file.write_bytes(content[:half] + (bytes([content[half] ^ 1]) + content[half + 1 :]) * (damage == "flipped"))
    if damage == "missing":
        file.unlink()
    assert "passing over checkpoint step-000000016" in resume(12).err


def test_no_whole_checkpoint_is_an_error_that_deletes_nothing(cli, events, tmp_path):
    cli("train", events, "--out", tmp_path, *SETTINGS)
    for file in tmp_path.glob("checkpoints/*/*.arrow"):
        file.write_bytes(b"")
    cli("train", events, "--out", tmp_path, "--resume", fails="No checkpoint is whole")
    assert checkpoints(tmp_path) == [12, 16] and (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize(
    ("data", "setting", "words"),
    [
        ("demo", "train.epochs=5", "other data"),
        (None, "model.dim=8", "model.dim=16"),
        (None, "data.seed=1", "data.seed=0"),
        (None, "train.batch_size=9", "train.batch_size=256"),
        (None, "train.epochs=2", "already past epoch 2"),
    ],
)
def test_resume_refuses_another_experiment(cli, events, run, data, setting, words):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    cli("train", data or events, "--out", run, "--resume", "--set", setting, fails=words)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_restart_never_reopens_a_finished_run(cli, events, run, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    cli("train", events, "--out", run, "--set", "train.epochs=9", fails="already holds a run")
