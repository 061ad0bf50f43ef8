"""Any number of real processes trains the same model."""

import json
import math
import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest
from support import (
    AUTOMATIC,
    BLENDED,
    COLD,
    HELD,
    LOOPBACK,
    ORDERED,
    QUICK,
    QUICK_FIT,
    ROOT,
    TESTS,
    assert_same_run,
    error_lines,
    execute,
    flags,
    free_port,
    needs_gpu,
    torchrun,
)

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.jobs import finish
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.graph.partition import Partitioner, write_parts

DDP, SHARDED = {"runtime.parallel": "ddp"}, {"runtime.parallel": "sharded"}
CASES = {
    "ddp": {},
    "sharded": SHARDED,
    "held": HELD | {"model.layers": 3, "model.dim": 32, "eval.validation_users": 30},
    "stock": {"runtime.kernel": "stock"},
    "learned": {"model.mixing": "learned"},
    "learned-sharded-recomputed": {"model.mixing": "learned", "runtime.recompute": True} | SHARDED,
    "recomputed": {"model.layers": 5, "runtime.recompute": True, "train.epochs": 1},
    "lightgcn": {"model.norms": "symmetric", "model.residual": False} | SHARDED,
    "three-norms-last-layer": {"model.norms": "left,symmetric,right", "model.holistic": False},
    "no-layers": {"model.layers": 0},
    "softmax": {"train.loss": "softmax", "train.negatives": 16} | SHARDED,
    "hard-negatives": {"train.negatives": 3},
    "damped": {"train.damping": 0.9},
    "damped-sharded": {"train.damping": 0.9} | SHARDED,
    "blended": BLENDED | {"train.user_power": 0.5} | SHARDED,
    "early-stop": {"train.epochs": 50, "train.eval_every": 1, "train.patience": 1, "train.lr": 0.1},
    "bfloat16": {"runtime.precision": "bfloat16", "train.epochs": 2},
    "bfloat16-held": {"runtime.precision": "bfloat16", "train.epochs": 2} | HELD | SHARDED,
    "automatic": AUTOMATIC | {"train.steps_per_epoch": 2},
    "in-pieces": AUTOMATIC | {"train.steps_per_epoch": 1, "train.negatives": 2} | SHARDED,
    "wide": {"model.dim": 101, "model.layers": 3, "model.left_bias": 0.5, "train.epochs": 1},
}
CASES = {name: DDP | {"train.epochs": 2, "train.eval_every": 1} | settings for name, settings in CASES.items()}
# By ranks: 2 column ranks, 3 with uneven shares, and 2 parts x 2.
BY_COLUMNS = {
    2: [name for name in CASES if "learned" not in name],
    3: ["ddp", "held", "three-norms-last-layer", "softmax", "bfloat16", "wide"],
    4: [
        "ddp",
        "sharded",
        "held",
        "recomputed",
        "hard-negatives",
        "damped",
        "damped-sharded",
        "bfloat16-held",
        "blended",
        "automatic",
        "in-pieces",
    ],
}
LOPSIDED = ("ddp", "held", "stock", "softmax", "damped", "blended", "learned-sharded-recomputed", "in-pieces")
WITH_BASELINES = "ddp", "blended", "shop"  # the first job of a launch, and those whose baselines are checked
RESPLIT = QUICK | {"data.seed": 1}
EVERY_EPOCH = {"train.checkpoint_every": 1}
CONSTANT = QUICK | {"train.schedule": "constant"}


def launch(ranks, jobs, folder):
    jobs = [job | {"baselines": job["out"].name.startswith(WITH_BASELINES)} for job in jobs]
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    # Four ranks start from a group of their caller's which, like one of NCCL, takes no CPU tensor.
    env = {"CALLERS_BACKEND": "cuda:gloo"} if ranks == 4 else {}
    # Two and four start afresh, since what a process leaves behind depends on when it imports what.
    return execute(
        torchrun(ranks, TESTS / "trainer/parallel/many_runs.py", folder / "jobs.json"),
        env=env if ranks == 3 else env | COLD,
    )


@pytest.fixture(scope="module")
def runs(events, run, timed_events, shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")

    def job(name, settings, data=events, **more):
        return {"data": data, "out": folder / name, "settings": settings, **more}

    # Part 0 owns nearly everything, part 1 a few items and no user, and part 2 nothing at all.
    owner = {"user": np.zeros(100, int), "item": (np.arange(120) < 9).astype(int)}
    write_parts(Partitioner(read_dataset(events, DataConfig()), 3, owner=owner), DataConfig(), folder / "lopsided")
    write_parts(Partitioner(read_dataset(events, DataConfig()), 2, owner=owner), DataConfig(), folder / "halves")

    for name, settings in CASES.items():
        with mock.patch.object(finish, "MAX_PAIRS_FOR_BASELINES", 10**6 * name.startswith(WITH_BASELINES)):
            dgl_dgcnhn.train(**job(f"{name}-1", QUICK | settings))
    dgl_dgcnhn.train(**job("unbroken", CONSTANT | {"train.epochs": 7}))
    dgl_dgcnhn.train(**job("relay", CONSTANT | {"train.epochs": 1}))
    dgl_dgcnhn.train(**job("warm-1", RESPLIT, init_from=run))
    timed = QUICK | BLENDED | {"data.split": "time", "blend.trend": 0.1}
    dgl_dgcnhn.train(**job("timed-1", timed, timed_events))
    write_parts(Partitioner(read_dataset(events, DataConfig()), 1), DataConfig(), folder / "one-part")
    write_parts(Partitioner(read_dataset(events, DataConfig()), 5), DataConfig(), folder / "fifths")
    killed = "train", events, "--out", folder / "killed-3", *flags(QUICK | EVERY_EPOCH | {"runtime.column_ranks": 2})
    assert execute(
        torchrun(2, TESTS / "recommender/jobs/faulty.py", "SIGKILL", 1, 9, folder, *killed), check=False
    ).returncode
    shutil.copytree(folder / "killed-3", folder / "killed-4", symlinks=True)

    for ranks, count in ((2, 2), (3, 3), (4, 2)):
        columns, mode = {"runtime.column_ranks": count}, SHARDED if ranks == 3 else DDP
        jobs = [job(f"{name}-{ranks}-columns", QUICK | CASES[name] | columns) for name in BY_COLUMNS[ranks]]
        jobs.append(job(f"warm-{ranks}-columns", RESPLIT | columns, init_from=run))
        jobs.append(job(f"timed-{ranks}-columns", timed | columns, timed_events))
        jobs.append(
            job(
                f"shop-{ranks}",
                QUICK | shop.settings | ORDERED | mode | {"runtime.column_ranks": 1 + ranks // 4},
                shop.log,
            )
        )
        jobs.append(job("relay", {"train.epochs": 2 * ranks - 2} | mode | columns, resume=True))
        if ranks < 4:
            jobs += [job(f"{name}-{ranks}", QUICK | settings) for name, settings in CASES.items()]
            jobs.append(job("relay", {"train.epochs": 2 * ranks - 1, "runtime.column_ranks": 1} | mode, resume=True))
            jobs.append(job(f"warm-{ranks}", RESPLIT | mode, init_from=run))
            jobs.append(job(f"zero-{ranks}", QUICK | mode | {"train.epochs": 1, "train.batch_size": 101}, scale=0))
        jobs.append(job(f"fifths-{ranks}", QUICK | mode | (columns if ranks == 4 else {}), folder / "fifths"))
        if ranks == 2:
            jobs += [job("chosen", QUICK), job("chosen-learned", QUICK | {"model.mixing": "learned"})]
            jobs.append(job("from-one-part", QUICK, folder / "one-part"))
        else:
            jobs.append(job(f"killed-{ranks}", SHARDED, resume=True))
        if ranks == 3:
            jobs += [job(f"{name}-lopsided", QUICK | CASES[name], folder / "lopsided") for name in LOPSIDED]
        if ranks == 4:
            jobs.append(job("from-lopsided-halves", QUICK, folder / "halves"))
            jobs.append(job("fitted", QUICK_FIT | columns, timed_events, trials=3))
        (folder / f"{ranks}.log").write_text(launch(ranks, jobs, folder).stderr)
    return folder


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_thread_of_gloo_is_left_to_abort_a_finished_job(runs, ranks):
    assert re.findall(r"Gloo threads at the exit: (\d+)", (runs / f"{ranks}.log").read_text()) == ["0"] * ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_process_first_job_leaves_no_table_for_the_garbage_collector(runs, ranks):
    assert re.findall(r"Tables left: (\d+)", (runs / f"{ranks}.log").read_text()) == ["0"] * ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_group_has_used_each_collective_before_the_memory_is_measured(runs, ranks):
    """NCCL allocates at the first use."""
    assert set(re.findall(r"First used after the memory check: (.*)", (runs / f"{ranks}.log").read_text())) == {"set()"}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", [*CASES, "warm"])
def test_the_same_losses_embeddings_and_metrics(runs, name, ranks):
    assert FinishedRun(runs / f"{name}-{ranks}").model.ranks == ranks
    assert_same_run(runs / f"{name}-{ranks}", runs / f"{name}-1", 1e-2 if "bfloat16" in name else 1e-5)


@pytest.mark.parametrize(
    ("ranks", "name"), [(n, name) for n in BY_COLUMNS for name in (*BY_COLUMNS[n], "warm", "timed")]
)
def test_column_ranks_give_the_same_model(runs, name, ranks):
    assert_same_run(runs / f"{name}-{ranks}-columns", runs / f"{name}-1", 1e-2 if "bfloat16" in name else 1e-5)


def test_the_layouts_that_ran_are_those_asked_for(runs):
    def trained(ranks):
        return set(re.findall(rf"Training on {ranks} x cpu, as (.*?):", (runs / f"{ranks}.log").read_text()))

    assert trained(3) == {"3 parts (ddp)", "3 parts (sharded)", "3 column ranks"}
    assert trained(4) == {"2 parts (ddp) x 2 column ranks", "2 parts (sharded) x 2 column ranks"}


def test_a_layout_is_chosen_with_a_reason_and_stored_as_auto(runs, run):
    chosen = re.findall(r"Layout: (.*), because (.*)", (runs / "2.log").read_text())
    assert [layout for layout, _ in chosen] == ["2 column ranks", "2 parts (sharded)"] and "MiB" in chosen[0][1]
    for name in ("chosen", "from-one-part", "from-lopsided-halves"):
        runtime = FinishedRun(runs / name).config.runtime
        assert (runtime.column_ranks, runtime.parallel) == ("auto", "auto")
        assert_same_run(runs / name, run)


@pytest.mark.parametrize("ranks", [3, 4])
def test_a_run_killed_on_column_ranks_resumes_in_another_layout(runs, run, ranks):
    assert "Resuming after step 8." in (runs / f"{ranks}.log").read_text()
    assert_same_run(runs / f"killed-{ranks}", run)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_five_parts_run_on_any_ranks(runs, run, ranks):
    assert_same_run(runs / f"fifths-{ranks}", run)


def test_the_link_is_measured_and_a_tiny_job_is_told_to_run_alone(runs):
    said = (runs / "2.log").read_text()
    assert re.search(r"Measured the link: a rank sends [\d.e-]+ GB/s", said) and "One process has room" in said


def test_the_history_has_the_bytes_that_column_ranks_send(runs):
    """In each of 4 steps, each of 2 ranks sums 256 x 2 scores, and 2 x 2 times a number for each of 220 nodes."""
    sums = 4 * 2 * 4 * (256 * 2 + 2 * 2 * 220)
    for record in FinishedRun(runs / "ddp-2-columns").history():
        assert sums <= record["bytes_sent"] <= 1.01 * sums and record["waiting_seconds"] > 0
        assert record["compute_seconds"] + record["waiting_seconds"] == pytest.approx(record["seconds"])


def test_the_history_names_a_slow_rank_and_the_trace_shows_who_waited(events, tmp_path):
    faulty = TESTS / "recommender/jobs/faulty.py", "busy", 1, 5, tmp_path
    options = "--out", tmp_path / "run", "--trace", tmp_path / "trace.json", *flags(QUICK | SHARDED)
    execute(torchrun(2, *faulty, "train", events, *options))
    slow = FinishedRun(tmp_path / "run").history()[1]
    assert slow["slowest_rank"] == 1 and slow["slowest_compute_seconds"] > 2.5 and slow["waiting_seconds"] > 1.2
    assert slow["peak_memory_bytes"] > 10**8
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ranks = {event["pid"]: event["args"]["name"][:6] for event in events if event["name"] == "process_name"}
    for rank in ("rank 0", "rank 1"):
        own = [event for event in events if ranks.get(event["pid"]) == rank]
        names = [event["name"] for event in own]
        assert [names.count(x) for x in ("step", "draw", "forward", "loss", "backward", "update")] == [5] * 6
        assert rank == "rank 1" or max(event["dur"] for event in own if event["name"] == "waiting") > 2e6


def test_a_grid_fits_the_same_model(runs, fitted):
    assert_same_run(runs / "fitted", fitted, 1e-4)


@pytest.mark.parametrize("name", LOPSIDED)
def test_ranks_without_users_or_without_anything(runs, name):
    assert_same_run(runs / f"{name}-lopsided", runs / f"{name}-1")


@pytest.mark.parametrize("name", ["2", "3", "lopsided", "4-columns"])
def test_the_same_neighbour_weights_and_baselines(runs, name):
    single, several = (FinishedRun(runs / f"blended-{n}") for n in (1, name))
    a, b = (run.model.item_table("neighbours").take_sparse(np.arange(120), 120) for run in (single, several))
    assert a.nnz and not (a != b).nnz
    assert single.metrics()["comparison"]["verdict"] == several.metrics()["comparison"]["verdict"]


def test_early_stopping_fired(runs):
    metrics = FinishedRun(runs / "early-stop-3").metrics()
    assert metrics["kept_epoch"] + 1 == metrics["epochs"] < 50


@pytest.mark.parametrize("ranks", [2, 3])
def test_zero_embeddings_give_ln_2(runs, ranks):
    assert FinishedRun(runs / f"zero-{ranks}").history()[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)


def test_a_run_resumes_in_one_layout_after_another(runs, events, tmp_path):
    shutil.copytree(runs / "relay", tmp_path / "relay")
    dgl_dgcnhn.train(events, tmp_path / "relay", settings={"train.epochs": 7}, resume=True)
    assert_same_run(tmp_path / "relay", runs / "unbroken")


@pytest.mark.parametrize("name", ["sharded-3", "sharded-4-columns"])
def test_a_run_of_several_ranks_answers_like_a_single_one(runs, name):
    single, sharded = dgl_dgcnhn.load(runs / "ddp-1"), dgl_dgcnhn.load(runs / name)
    assert sharded.recommend().drop_columns("score") == single.recommend().drop_columns("score")
    assert sharded.fold_in(["i1", "i2"])["item"] == single.fold_in(["i1", "i2"])["item"]


def test_two_nodes_through_the_launch_script(cli, events, run, tmp_path):
    cli("partition", events, "--parts", 2, "--out", tmp_path / "parts")
    command = list(
        map(str, [ROOT / "launch/multi_node.sh", tmp_path / "parts", "--out", tmp_path / "run", *flags(QUICK)])
    )
    env = LOOPBACK | {
        "NODES": "2",
        "RANKS_PER_NODE": "1",
        "RENDEZVOUS": f"127.0.0.1:{free_port()}",
        "NODE_ADDRESS": "127.0.0.1",
    }
    agents = [
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in range(2)
    ]
    outputs = [agent.communicate(timeout=200)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    assert sum("recall@20 " in output and "popular" in output for output in outputs) == 1
    assert_same_run(tmp_path / "run", run)


def test_one_ranks_damaged_part_ends_all_with_one_line(cli, events, tmp_path):
    cli("partition", events, "--parts", 2, "--out", tmp_path / "parts")
    (tmp_path / "parts/part-1.arrow").write_bytes(b"cut short")
    result = execute(
        torchrun(2, "-m", "dgl_dgcnhn", "train", tmp_path / "parts", "--out", tmp_path / "run"), check=False
    )
    (line,) = error_lines(result.stderr)
    assert result.returncode and "part-1.arrow is damaged" in line and not (tmp_path / "run").exists()


@needs_gpu
def test_two_ranks_on_gpus(events, run, tmp_path):
    """Over NCCL with two cards, and over Gloo with one."""
    modes = {mode: QUICK | {"runtime.device": "cuda", "runtime.parallel": mode} for mode in ("ddp", "sharded", "auto")}
    launch(2, [{"data": events, "out": tmp_path / mode, "settings": s} for mode, s in modes.items()], tmp_path)
    for mode in modes:
        assert_same_run(tmp_path / mode, run, 1e-4)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_times_repeats_strengths_features_and_order_give_the_same_model_and_lists(runs, ordered_run, ranks):
    assert_same_run(runs / f"shop-{ranks}", ordered_run)
    ours, theirs = (dgl_dgcnhn.load(run) for run in (runs / f"shop-{ranks}", ordered_run))
    assert ours.recommend()["score"].to_numpy() == pytest.approx(theirs.recommend()["score"].to_numpy(), abs=1e-4)
    assert ours.metrics["by_kind"]["new"] == pytest.approx(theirs.metrics["by_kind"]["new"])
    for name, baseline in theirs.metrics["comparison"]["baselines"].items():
        assert ours.metrics["comparison"]["baselines"][name]["test"] == pytest.approx(baseline["test"])
