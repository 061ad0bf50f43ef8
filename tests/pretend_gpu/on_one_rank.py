"""Run by test_pretend_gpu.py in a process of its own, since the pretence can't be undone."""

import gc
import shutil

import numpy as np
import pretend_cuda
import pytest
import torch
from scipy.sparse import csr_array
from scorer_checks import blend, check_lists
from support import BLENDED, HELD, ORDERED, TESTS, assert_same_run, flags
from tiny import CPU, GPU, TINY, write_events

import dgl_dgcnhn
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.http import live
from dgl_dgcnhn.recommender.jobs import doctor_worker as worker
from dgl_dgcnhn.recommender.search import fit_search
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.doctor import kernel_checks, rates
from dgl_dgcnhn.trainer.doctor.check import Bench
from dgl_dgcnhn.trainer.kernels import choice, cuda, links
from dgl_dgcnhn.trainer.training import replay, sampler, trainer
from dgl_dgcnhn.trainer.validation import topk
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, Users

SMALLEST = TINY | GPU | {"model.layers": 0}


@pytest.fixture(scope="module", autouse=True)
def _installed():
    pretend_cuda.install()


@pytest.fixture(autouse=True)
def device():
    topk._triton_ranks.cache_clear()
    pretend_cuda.device = pretend_cuda.Device()
    return pretend_cuda.device


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("tiny"))


def test_a_resumed_job_gives_the_cpus_model_and_lists(cli, events, device, tmp_path):
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    cli("train", events, "--out", cpu, *flags(TINY | BLENDED | CPU))
    assert not device.kernels
    cli("train", events, "--out", gpu, *flags(TINY | BLENDED | GPU | {"train.epochs": 1}))
    assert "Resuming after step 1." in cli("train", events, "--out", gpu, "--resume", "--set", "train.epochs=6").err
    assert device.replays == 2 and {"_draw_items", "_forward", "_collect", "_gradients"} <= device.kernels
    assert dgl_dgcnhn.load(gpu).metrics["device"] == "pretend"
    assert_same_run(gpu, cpu)

    (tmp_path / "blocked").write_text("i3\n")
    for command, *who in (
        ("recommend", "--all-users"),
        ("recommend", "--history", "i1", "i2"),
        ("similar", "--item", "i1"),
    ):
        lists = [
            cli(command, run, *who, "--device", name, "--exclude-items", tmp_path / "blocked").out.splitlines()
            for run, name in ((gpu, "cuda"), (cpu, "cpu"))
        ]
        width = lists[0][0].split(",").index("score")
        assert [row.split(",")[:width] for row in lists[0]] == [row.split(",")[:width] for row in lists[1]]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"runtime.precision": "bfloat16", "train.damping": 0.8, "train.negatives": 3}, 1e-2),
        ({"train.damping": 0.8, "train.negatives": 3, "train.loss": "softmax", "runtime.recompute": True}, 1e-5),
        ({"train.negatives": 3, "model.mixing": "learned"}, 1e-5),
        (HELD | {"model.layers": 2}, 1e-5),
    ],
    ids=str,
)
def test_replayed_variants_give_the_cpus_model(events, device, tmp_path, settings, tolerance):
    for name, where in (("cpu", CPU), ("gpu", GPU)):
        dgl_dgcnhn.train(events, tmp_path / name, settings=TINY | {"model.layers": 1} | settings | where)
    assert device.replays == 3 and gc.isenabled()
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance)


@pytest.mark.parametrize("fused", [True, False])
def test_lists_equal_a_full_sort(device, monkeypatch, fused):
    monkeypatch.setattr(links, "LINKS_AT_A_TIME", 200)
    check_lists(3, blend, fused, monkeypatch, "cuda")
    assert device.kernels == ({"_scan"} if fused else set())


def test_the_neighbours_weights_go_to_the_device_once(monkeypatch):
    weights = csr_array(np.random.default_rng(0).random((50, 50), np.float32))
    users = Users.of(torch.empty(4, 0, device="cuda"), Pairs(csr_array(np.eye(4, 50, dtype=bool))))
    scorer = ItemItem(weights)
    monkeypatch.setattr(topk, "ITEM_BLOCK", 16)
    monkeypatch.setattr(csr_array, "__matmul__", None)
    first = topk.top_k([(1.0, scorer)], users, 5).scores.tolist()
    assert first == np.sort(weights.toarray() * (1 - np.eye(50)))[:4, :-6:-1].tolist()
    weights.data[:] = 0
    assert topk.top_k([(1.0, scorer)], users, 5).scores.tolist() == first


def test_a_warm_start_and_eager_steps(events, device, tmp_path):
    settings = SMALLEST | {"runtime.cuda_graph": False, "train.epochs": 4}
    dgl_dgcnhn.train(events, tmp_path / "earlier", settings=settings | CPU)
    for name, where in (("cpu", CPU), ("gpu", GPU)):
        dgl_dgcnhn.train(events, tmp_path / name, settings=settings | where, init_from=tmp_path / "earlier")
    assert device.kernels and not device.replays
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


def test_fit_and_evaluate_give_the_cpus_results(events, device, tmp_path, monkeypatch):
    monkeypatch.setattr(fit_search, "FEWEST_USERS", 5)
    settings, results = (
        {"model.layers": 0, "model.dim": 8, "train.epochs": 1, "train.negatives": 2, "train.batch_size": 128},
        [],
    )
    later = {"user": [f"u{n}" for n in range(24)], "item": [f"i{n + 1}" for n in range(24)]}
    for name, where in (("cpu", CPU), ("gpu", GPU)):
        dgl_dgcnhn.fit(events, tmp_path / name, trials=1, settings=settings | where | {"eval.monitor": "ndcg@5"})
        results.append(dgl_dgcnhn.evaluate(tmp_path / name, later, settings=where)["baselines"])
    assert device.kernels and results[0] == results[1]
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


def test_debug_mode_replays_nothing(cli, events, device, tmp_path):
    assert "after 5 steps" in cli("train", events, "--out", tmp_path, "--debug", *flags(SMALLEST)).out
    assert device.kernels and not device.replays


def test_the_host_stays_close_behind_the_device(events, device, tmp_path):
    dgl_dgcnhn.train(events, tmp_path, settings=SMALLEST | {"train.epochs": 1, "train.batch_size": 8})
    assert device.replays > 3 * replay.MAX_LEAD and device.longest_lead == replay.MAX_LEAD


def test_without_a_c_compiler_one_line_says_so_and_stock_does_without_triton(
    cli, events, device, tmp_path, monkeypatch
):
    assert shutil.which(choice.triton_compiler())
    choice.triton_compiler.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    cli("train", events, "--out", tmp_path / "run", *flags(SMALLEST), fails="needs a C compiler")
    cli("doctor", fails="needs a C compiler")
    assert not (tmp_path / "run").exists()

    stock = TINY | {"runtime.kernel": "stock", "train.negatives": 3}
    monkeypatch.setattr(topk, "FEWEST_FUSED_USERS", 1)
    monkeypatch.setitem(topk.SCORES_AT_A_TIME, "cuda", 50)
    assert "ranking by a score matrix" in cli("train", events, "--out", tmp_path / "gpu", *flags(stock | GPU)).err
    cli("train", events, "--out", tmp_path / "debug", "--debug", *flags(stock | GPU))
    cli("doctor", "--set", "runtime.kernel=stock")
    assert device.replays == 3 and not device.kernels
    dgl_dgcnhn.train(events, tmp_path / "cpu", settings=stock | CPU)
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


def test_a_top_k_kernel_that_is_wrong_ranks_nothing(monkeypatch):
    monkeypatch.setattr(cuda, "merge_best", lambda *_: None)
    assert not topk._triton_ranks(pretend_cuda.GPU, 8, 5)


def test_one_list_takes_the_quick_path_and_serve_the_gpu(events, tmp_path, monkeypatch):
    expected = dgl_dgcnhn.train(events, tmp_path, settings=TINY | BLENDED | CPU).recommend("u1")
    monkeypatch.setattr(topk, "_empty_lists", None)
    assert dgl_dgcnhn.load(tmp_path, "cuda").recommend("u1")["item"] == expected["item"]
    assert live.Live(tmp_path, "auto", live.Beside(), tmp_path / "copies").model._model.device.type == "cuda"
    assert live.Live(tmp_path, "cpu", live.Beside(), tmp_path / "copies").model._model.device.type == "cpu"


def test_the_ranker_and_the_attributes_give_the_cpus_lists():
    def lists(device):
        model = dgl_dgcnhn.load(TESTS / "stored/v3/ranked", device)
        asked = ("u1", {}), (["u1", "u2", "u261"], {"exclude": {"u2": ["i4"]}, "explain": True})
        return [model.recommend(users, 10, **options)["item"].to_pylist() for users, options in asked]

    assert lists("cuda") == lists("cpu")


def test_the_doctors_checks_pass_and_catch_a_step_that_a_replay_freezes(events, tmp_path, monkeypatch):
    vars(kernel_checks).update(USERS=8, ITEMS=12, DIM=4, LAYERS=1)
    bench = Bench(World(pretend_cuda.GPU), GPU, tmp_path)
    dgl_dgcnhn.train(events, tmp_path / "unbroken-0", settings=TINY | CPU)
    for name in ("layers", "stock operators", "batch scores", "sampler", "training steps", "captured step", "lists"):
        assert worker.outcome(name, bench)[0] == "passed", name
    monkeypatch.setattr(pretend_cuda.Graph, "replay", lambda graph: None)
    assert worker.outcome("captured step", bench)[0] == "failed"


def test_the_doctor_times_each_launch_setting_and_names_a_quicker_one(tmp_path, monkeypatch):
    def seconds(work, times, device):
        work()
        return {"stored": 2e-3, "length": 1e-3}[cuda.tiles.runtime.gpu_row_order]

    vars(rates).update(PAIRS=24, _TURNS=1, mean_seconds=seconds)
    monkeypatch.setattr(rates, "SETTINGS", rates.SETTINGS | {"model.layers": 1, "model.dim": 4, "train.rivals": 1})
    status, finding = worker.outcome("row order", Bench(World(pretend_cuda.GPU), GPU, tmp_path))
    assert status == "passed" and finding.text.endswith("1.00 ms with length; use --set runtime.gpu_row_order=length")


def test_it_catches_a_table_left_on_the_host(events, tmp_path, monkeypatch):
    norms = trainer.squared_norms
    monkeypatch.setattr(trainer, "squared_norms", lambda rows: norms(rows) * torch.ones(len(rows), 1))
    with pytest.raises(RuntimeError, match="same device"):
        dgl_dgcnhn.train(events, tmp_path, settings=SMALLEST)


def test_it_catches_a_kernels_argument_left_on_the_host(events, tmp_path, monkeypatch):
    pieces = sampler.Sampler.pieces
    monkeypatch.setattr(sampler.Sampler, "pieces", lambda self, step, fewest: pieces(self, step.cpu(), fewest))
    with pytest.raises(ValueError, match="_draw_from is a CPU tensor"):
        dgl_dgcnhn.train(events, tmp_path, settings=SMALLEST)


def test_it_catches_a_wait_inside_the_captured_step(events, tmp_path, monkeypatch):
    loss, losses = trainer.batch_loss, []
    monkeypatch.setattr(trainer, "batch_loss", lambda *a: losses.append((x := loss(*a)).item()) or x)
    with pytest.raises(RuntimeError, match="waits for the device during CUDA graph capture"):
        dgl_dgcnhn.train(events, tmp_path, settings=SMALLEST)
    assert len(losses) == 3  # the eager steps may wait


def test_repeats_strengths_and_features_give_the_cpus_model(events, device, tmp_path):
    (tmp_path / "items.csv").write_text("item,tags\n" + "".join(f"i{n},tag{n % 3}\n" for n in range(99)))
    settings = TINY | {"model.layers": 0, "blend.repeats": True, "train.strength": 1, "blend.profile": 1}
    settings |= {"data.item_features": tmp_path / "items.csv"}
    scores = [
        dgl_dgcnhn.train(events, tmp_path / name, settings=settings | where).recommend()["score"]
        for name, where in (("cpu", CPU), ("gpu", GPU))
    ]
    assert device.replays == 3 and scores[1].to_numpy() == pytest.approx(scores[0].to_numpy(), abs=1e-4)
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


def test_the_encoder_and_the_convex_fit_follow_the_devices_rules(events, tmp_path):
    settings = TINY | ORDERED | {"model.layers": 0, "train.epochs": 1, "blend.sequence_epochs": 2}
    found = []
    for name, where in (("cpu", CPU), ("cuda", GPU)):
        dgl_dgcnhn.train(events, tmp_path / name, settings=settings | where)
        model = dgl_dgcnhn.load(tmp_path / name, name)
        model.export(tmp_path / f"{name}-export")
        found.append(model.recommend()["score"].to_pylist())
        found[-1].append(model.fold_in(["i1", "i2"], explain=True)["because"][0][0]["added"].as_py())
    assert found[1] == pytest.approx(found[0], rel=1e-3, abs=1e-4)
