"""Real processes that are killed, stopped or can't write. Each run ends as the unbroken one does."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from support import COLD, LOOPBACK, QUICK, TESTS, assert_same_run, error_lines, execute, flags, free_port, torchrun

from dgl_dgcnhn import UserError
from dgl_dgcnhn.trainer.distributed.folder import seen_by_all
from dgl_dgcnhn.trainer.distributed.world import World

SETTINGS = flags(QUICK | {"train.checkpoint_every": 1})


def checkpoints(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").glob("step-*"))


@pytest.fixture
def faulty(events, tmp_path):
    def command(faults, rank, step=9):
        return [
            TESTS / "recommender/jobs/faulty.py",
            faults,
            rank,
            step,
            tmp_path,
            "train",
            events,
            "--out",
            tmp_path / "run",
            *SETTINGS,
        ]

    return command


@pytest.fixture
def start():
    """Starts a process that doesn't outlive the test."""
    started = []

    def popen(command, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(list(map(str, command)), env=LOOPBACK | env, **pipes))
        return started[-1]

    yield popen
    for process in (process for process in started if process.poll() is None):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        process.communicate()


@pytest.fixture
def broken(faulty):
    def train(fault, ranks, *options):
        launcher = torchrun(ranks, *options) if ranks > 1 or options else [sys.executable]
        return execute([*launcher, *faulty(fault, ranks - 1)], check=False)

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


def test_a_second_writer_is_refused_until_the_first_is_killed(cli, events, faulty, start, resume, tmp_path):
    first = start([sys.executable, *faulty("SIGSTOP", 0)], **COLD)
    os.waitpid(first.pid, os.WUNTRACED)
    for command, *flag in (("train",), ("train", "--resume"), ("fit",), ("tune",)):
        cli(command, events, "--out", tmp_path / "run", *flag, fails=f"process {first.pid} on {socket.gethostname()}")
    first.kill()
    first.communicate()
    resume(8)


def test_kill_9_in_a_save(broken, resume, tmp_path):
    assert broken("kill-in-save", 1).returncode == -9
    assert checkpoints(tmp_path / "run") == [4, 8]
    resume(8)


def test_ctrl_c_saves_in_the_middle_of_an_epoch(broken, resume):
    result = broken("SIGINT", 1)
    assert result.returncode == 130 and "--resume" in result.stderr and "Traceback" not in result.stderr
    resume(10)


def test_sigterm_to_one_rank_saves_on_all_and_no_other_job_takes_the_run_over(broken, resume):
    step = int(re.search(r"Stopped after step (10|11)", broken("SIGTERM", 2).stderr)[1])  # 10 after a slow step
    other = broken("none", 1, "--max-restarts", 1)
    assert other.returncode and ["already holds a run" in line for line in error_lines(other.stderr)] == [True, True]
    assert "Error: " in other.stderr.partition("Root Cause")[2]
    resume(step, 1e-5)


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


def test_two_agents_restart_together_though_only_one_counts_the_restarts(faulty, start, run, tmp_path):
    rendezvous = "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, *rendezvous]
    agents = [
        start([*agent, "--max-restarts", 2, *faulty(faults, "any"), "--set", "runtime.parallel=ddp"])
        for faults in ("busy", "kill-at-start,SIGKILL")
    ]
    output = "".join(agent.communicate(timeout=240)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0] and "Resuming after step 8." in output, output
    assert all((tmp_path / fault).exists() for fault in ("kill-at-start", "SIGKILL"))
    assert_same_run(tmp_path / "run", run)


def plain_ranks(start, commands):
    """Without torchrun, which would spend 30 seconds on ending a stopped one."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    return [start([sys.executable, *command], RANK=str(rank), **env) for rank, command in enumerate(commands)]


def test_a_rank_waits_long_only_for_partitioning_and_names_the_step(faulty, start, resume):
    timeout = "--set", "runtime.timeout_minutes=0.15"
    first, _ = plain_ranks(start, [[*faulty("slow-to-partition", 0, 11), *timeout], [*faulty("SIGSTOP", 1), *timeout]])
    output = first.communicate(timeout=120)[0]
    (line,) = error_lines(output)
    assert first.returncode == 1 and "waited 0.15 minutes for another rank, in training step 10." in line
    assert "Traceback" not in output
    resume(8, 1e-5)


def test_a_rank_waits_for_what_it_cant_see_yet_but_not_forever(tmp_path):
    world = World(torch.device("cpu"), rank=1, timeout=2)
    threading.Timer(0.3, (tmp_path / "late").touch).start()
    seen_by_all(tmp_path / "late", world)
    assert (tmp_path / "late").exists()
    with pytest.raises(UserError, match="storage that all nodes share"):
        seen_by_all(tmp_path / "never", world)


def test_a_finished_run_without_checkpoints_is_never_trained_again(cli, events, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert "It stays as it is" in cli("train", events, "--out", copy, "--resume").err
    cli("train", events, "--out", copy, "--resume", "--set", "train.epochs=9", fails="--init-from")
    cli("train", "demo", "--out", copy, "--resume", fails="other data")
    assert before == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}


def test_a_warm_start_that_saved_nothing_resumes_warm(cli, events, run, tmp_path):
    for name in ("whole", "broken"):
        cli("train", events, "--out", tmp_path / name, *SETTINGS, "--init-from", run)
    for name in ("checkpoints", "model"):
        shutil.rmtree(tmp_path / "broken" / name)
    cli("train", events, "--out", tmp_path / "broken", "--resume")
    assert_same_run(tmp_path / "broken", tmp_path / "whole", 0)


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
