import contextlib
import gc
import json
import shutil
import sys

import pytest
import torch
import yaml
from support import HELD, QUICK, ROOT, assert_same_run, execute, flags

import dgl_dgcnhn
from dgl_dgcnhn import UserError
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.kernels import cpu


@pytest.mark.baselines
def test_the_defaults_clearly_beat_popularity_on_the_demo(cli, tmp_path):
    err = cli("train", "demo", "--out", tmp_path).err
    assert f"It takes {FinishedRun(tmp_path).history()[-1]['step']} steps of " in err
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test"]["recall@20"] > 2 * metrics["popular"]["recall@20"]
    assert metrics["test"]["coverage@20"] > 10 * metrics["popular"]["coverage@20"]


@pytest.mark.baselines
def test_the_demo_beats_its_baselines_and_says_each_thing_once(cli, tmp_path):
    parted = cli("partition", "demo", "--parts", 1, "--config", "demo", "--out", tmp_path / "parts")
    trained = cli("train", tmp_path / "parts", "--config", "demo", "--out", tmp_path / "run")
    comparison = json.loads((tmp_path / "run/metrics.json").read_text())["comparison"]
    assert all(low > 0 for each in comparison["baselines"].values() for low, _ in each["gain"].values())
    lines = (parted.err + parted.out + trained.err + trained.out).splitlines()
    assert len(set(lines)) == len(lines)


def test_the_best_epoch_is_the_one_that_is_kept(events, tmp_path):
    settings = QUICK | {"train.schedule": "constant", "train.lr": 0.05, "train.eval_every": 1, "train.patience": 3}
    long = dgl_dgcnhn.train(events, tmp_path / "long", settings=settings | {"train.epochs": 99})
    scores = [record["validation"]["recall@20"] for record in FinishedRun(tmp_path / "long").history()]
    best = scores.index(max(scores)) + 1
    assert len(scores) == best + 3
    short = dgl_dgcnhn.train(events, tmp_path / "short", settings=settings | {"train.epochs": best})
    assert long.recommend() == short.recommend()


def test_a_run_that_ends_early_on_a_longer_schedule_has_its_rates(events, run, tmp_path):
    dgl_dgcnhn.train(events, tmp_path, settings=QUICK | {"train.epochs": 2, "train.schedule_epochs": 4})
    short, long = ([(r["lr"], r["loss"]) for r in FinishedRun(path).history()] for path in (tmp_path, run))
    assert short == long[:2]


@pytest.mark.baselines
def test_validation_takes_a_fixed_sample_of_many_users_and_the_test_takes_all(cli, events, run, tmp_path):
    err = cli("train", events, "--out", tmp_path, *flags(QUICK | {"eval.validation_users": 1})).err
    sampled, whole = (FinishedRun(path).metrics() for path in (tmp_path, run))
    assert "a fixed sample of 1 of " in err and sampled["validation"]["coverage@20"] == 20 / 120
    assert sampled["comparison"]["users"] == whole["comparison"]["users"] > 50


def test_a_batch_that_wastes_most_of_a_step_is_pointed_out(cli, events, tmp_path):
    for batch, warned in ((16, True), (128, False)):
        settings = flags(QUICK | {"train.batch_size": batch, "train.epochs": 1, "data.test": 0})
        err = cli("train", events, "--out", tmp_path / str(batch), *settings).err
        assert ("Without train.batch_size" in err) == warned


def test_learned_mixing_needs_the_attentions_gradient(cli, events, tmp_path):
    cli("train", events, "--out", tmp_path, *flags(HELD | {"model.mixing": "learned"}), fails="attention_gradient=true")


@pytest.mark.baselines
def test_a_model_that_loses_to_a_baseline_points_to_fit(cli, events, tmp_path):
    out = cli("train", events, "--out", tmp_path, *flags(QUICK | {"train.lr": 0, "model.layers": 0})).out
    assert "item kNN" in out and "worse than the best baseline" in out and "`dgcnhn fit" in out


def test_the_stored_config_repeats_the_run(cli, events, run, tmp_path):
    cli("train", events, "--config", run / "config.yaml", "--out", tmp_path)
    assert_same_run(tmp_path, run, 0)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.layer=3", "Did you mean model.layers?"),
        ("lr=0.1", "Did you mean train.lr?"),
        ("train.lr=fast", "train.lr can't be 'fast'"),
        ("train.lr=nan", "finite"),
        ("model.dim=0", "model.dim can't be"),
        ("model.norms=left,up", "'symmetric'"),
        ("data.test=1", "less than 1"),
        ("epochs", "KEY=VALUE"),
        ("data.split=time", "no time column"),
        ("train.lr=1e30", "not finite"),
        ("eval.validation_users=-1", "greater than or equal to 0"),
        ("train.lr=1e39", "less than or equal to 1e38"),
        ("model.dim=1000000000", "It would fit with --set model.dim=256"),
    ],
)
def test_bad_settings(cli, events, tmp_path, setting, words):
    cli("train", events, "--out", tmp_path, *flags(QUICK), "--set", setting, fails=words)
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("value", ["1e38", "1e39", "-1e39", "1e308", str(10**30)])
@pytest.mark.baselines
def test_no_huge_number_ends_in_a_traceback(events, tmp_path, value):
    tried = 0
    for key, default in make_config({}).settings().items():
        if type(default) in (int, float) or default is None:
            with contextlib.suppress(UserError):
                tried += 1
                dgl_dgcnhn.train(
                    events, tmp_path / key, settings=QUICK | {"train.epochs": 1, "data.test": 0, key: value}
                )
    assert tried > 30


def test_a_last_step_that_overflows_leaves_no_model(cli, events, tmp_path):
    cli(
        "train",
        events,
        "--out",
        tmp_path,
        *flags({"train.epochs": 1, "train.lr": 1e30, "data.validation": 0}),
        fails="not finite",
    )
    cli("recommend", tmp_path, "--all-users", fails="has not finished")


def test_bad_paths_and_arguments(cli, events, run, tmp_path):
    before = (run / "metrics.json").stat().st_mtime_ns
    cli("train", events, "--out", run, fails=["already holds a run", "--resume"])
    assert (run / "metrics.json").stat().st_mtime_ns == before
    cli("train", tmp_path / "nothing.csv", "--out", tmp_path / "run", fails="does not exist")
    cli("train", events, fails="--out")
    cli("recommend", tmp_path, "--all-users", fails="holds no run")
    cli("recommend", run, "--all-users", "-k", 0, fails="at least 1")
    for text, words in (
        ("train: {epoch: 3}", "train.epochs"),
        ("a: [", "not valid YAML"),
        ("!!python/name:os.system", "not valid YAML"),
    ):
        (tmp_path / "c.yaml").write_text(text)
        cli("train", events, "--out", tmp_path / "run", "--config", tmp_path / "c.yaml", fails=words)
    assert not (tmp_path / "run").exists()
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "run/model/rows-0.arrow").write_bytes(b"")
    cli("recommend", tmp_path / "run", "--all-users", fails="rows-0.arrow is damaged")


def test_the_way_out_of_a_memory_refusal_works(cli, tmp_path):
    settings = {
        "model.layers": 40,
        "model.dim": 512,
        "train.epochs": 1,
        "train.batch_size": 20_000,
        "model.residual": False,
    }
    train = "train", "demo", "--out", tmp_path, *flags(settings | {"runtime.memory_limit_gib": 0.2})
    cli(*train, fails=["--set runtime.recompute=true", "ranks"])
    assert not list(tmp_path.iterdir())
    cli(*train, "--set", "runtime.recompute=true")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_ready_config_is_found_by_name_and_learns(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / path.stem).mkdir()  # as a downloaded data set would be
    settings = {"train.epochs": 30, "train.steps_per_epoch": 2}
    metrics = dgl_dgcnhn.train("demo", "run", config=path.stem, settings=settings).metrics
    assert metrics["test"]["recall@20"] > 2 * metrics["popular"]["recall@20"]
    written, stored = yaml.safe_load(path.read_text()), yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert stored["train"]["l2"] == written.get("train", {}).get("l2", stored["train"]["l2"]) > 0
    assert written.get("model", {}).items() <= stored["model"].items()


def test_the_users_file_comes_before_a_ready_config(cli, events, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gowalla.yaml").write_text("data: {test: 0}")
    assert dgl_dgcnhn.inspect(events, config="gowalla.yaml")["splits"]["test"] == 0
    cli("inspect", events, "--config", "gowala", fails=["no config gowala", "gowalla-best"])


@pytest.mark.parametrize(
    "settings", [{}, {"train.damping": 0.5, "runtime.recompute": True}, {"train.lr": 1e30}], ids=str
)
@pytest.mark.baselines
def test_the_tables_are_free_when_train_ends_without_the_garbage_collector(events, run, tmp_path, settings):
    def tables():
        return sum(type(x) is torch.nn.Parameter for x in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = tables()
        with contextlib.suppress(UserError):
            dgl_dgcnhn.train(events, tmp_path, settings=QUICK | settings)
        assert tables() == before and (tmp_path / "metrics.json").exists() == ("train.lr" not in settings)
    finally:
        gc.enable()


def test_finishing_propagates_once_to_rank_and_once_to_store_the_layers(events, tmp_path, monkeypatch):
    calls, forward = [], cpu.hybrid_forward
    monkeypatch.setattr(cpu, "hybrid_forward", lambda *arguments: calls.append(1) or forward(*arguments))
    monkeypatch.setattr(cpu, "weighted_sum", None)
    dgl_dgcnhn.train(
        events, tmp_path, settings=QUICK | {"train.epochs": 1, "train.batch_size": 9999, "data.validation": 0}
    )
    assert len(calls) == 3 * 2 * 2  # one step and the finish, of two layers and two relations


def test_tensorboard_holds_the_history(events, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    dgl_dgcnhn.train(events, tmp_path, settings=QUICK | {"runtime.tensorboard": True})
    board = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag in ("train/loss", "ranks/compute_seconds", "ranks/peak_memory_bytes"):
        stored = [record[tag.partition("/")[2]] for record in FinishedRun(tmp_path).history()]
        assert [event.value for event in board.Scalars(tag)] == pytest.approx(stored)


def test_a_moved_run_finds_its_catalogue_or_says_how_to_name_it(cli, shop, tmp_path):
    (tmp_path / "old/data").mkdir(parents=True)
    settings = QUICK | {"train.epochs": 1, "data.item_features": shutil.copy(shop.items, tmp_path / "old/data")}
    dgl_dgcnhn.train(shop.log, tmp_path / "old/run", settings=settings)
    new = (tmp_path / "old").rename(tmp_path / "new")
    resume = "train", shop.log, "--out", new / "run", "--resume"
    assert f"is read from {new / 'data/items.csv'}" in cli(*resume).err
    (new / "data/items.csv").unlink()
    cli(*resume, fails="--set data.item_features=FILE")
    cli("update", new / "run", shop.log, fails="--set data.item_features=FILE")
    cli(*resume, "--set", f"data.item_features={shop.items}")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_of_size_users_by_items_is_allocated(tmp_path):
    """Even one bit for each user and item would take 5 GB. The peak of the address space counts every allocator, and
    pages that are never touched too. Few users are tested, to keep this quick."""
    script = """
import re, numpy as np, pyarrow as pa, dgl_dgcnhn

def peak_after_a_job(n):
    rng = np.random.default_rng(0)
    table = pa.table({"user": np.tile(np.arange(n), 3), "item": np.concatenate([rng.permutation(n) for _ in range(3)])})
    settings = {"model.dim": 4, "model.layers": 1, "train.epochs": 1, "data.test": 0.001, "data.validation": 0}
    recommender = dgl_dgcnhn.train(table, str(n), settings=settings | {"runtime.device": "cpu"})
    assert len(recommender.recommend(range(500))) == 500 * 20
    return 1024 * int(re.search(r"VmPeak:\\s*(\\d+)", open("/proc/self/status").read())[1])

print(-peak_after_a_job(1000) + peak_after_a_job(200_000))
"""
    env = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}  # the others reserve addresses ahead
    assert 2**24 < int(execute([sys.executable, "-c", script], cwd=tmp_path, env=env).stdout) < 2**30
