import json
import shutil
from dataclasses import replace

import psutil
import pytest
import torch
from support import LOOPBACK

import dgl_dgcnhn
from dgl_dgcnhn.recommender.jobs import doctor_worker as worker
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.doctor import full, overview, rates, task
from dgl_dgcnhn.trainer.doctor.check import Bench
from dgl_dgcnhn.trainer.doctor.supervisor import Launch
from dgl_dgcnhn.trainer.doctor_report import CheckResult
from dgl_dgcnhn.trainer.kernels import cpu
from dgl_dgcnhn.trainer.training import adam
from dgl_dgcnhn.trainer.validation import topk

ON_THE_CPU = "--set", "runtime.device=cpu"


def test_doctor(cli, request):
    findings = dict(line.split(maxsplit=1) for line in cli("doctor", "--set", "runtime.device=cpu").out.splitlines())
    assert findings["kernel"].startswith("fused (Numba), because") and findings["backend"].startswith("gloo")
    assert findings["self-check"].startswith("ok") and findings["dgl"] == dgl_dgcnhn.dgl.__version__
    request.getfixturevalue("wrong_gradient")
    cli("doctor", "--set", "runtime.device=cpu", fails="self-check failed")


def test_doctor_names_a_library_that_cant_store(cli, monkeypatch):
    monkeypatch.setattr(overview, "write_arrays", lambda *_: None.fileno())
    cli("doctor", *ON_THE_CPU, fails=["AttributeError", "fileno", "Reinstall"])


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """With the job on one rank done, which later checks compare with."""
    bench = Bench(World(torch.device("cpu")), {"runtime.device": "cpu"}, tmp_path_factory.mktemp("doctor"))
    assert worker.outcome("job on one rank", bench)[0] == "passed"
    return bench


def scaled(kernel):
    return lambda *arguments: 1.05 * kernel(*arguments)


def with_wrong(position, change):
    def wrong(kernel):
        return lambda *arguments: kernel(*arguments[:position], change(arguments[position]), *arguments[position + 1 :])

    return wrong


@pytest.mark.parametrize(
    ("module", "function", "wrong", "checks"),
    [
        (cpu, "hybrid_forward", with_wrong(6, lambda bias: bias + 0.5), task.ON_EACH_DEVICE[:5]),
        (cpu, "emit", scaled, ["layers", "layers, bfloat16", "layers, in halves", "training steps"]),
        (cpu, "collect", with_wrong(1, lambda messages: 1.05 * messages), ["layers"]),
        (cpu, "collect", with_wrong(2, lambda start: None), [task.SPEED]),
        (
            cpu,
            "held_backward",
            with_wrong(2, lambda grad: 1.05 * grad),
            ["layers, attention held", "layers, held and bfloat16"],
        ),
        (cpu, "weighted_sum", scaled, ["weighted sum"]),
        (dgl_dgcnhn.dgl.ops, "copy_u_sum", scaled, ["stock operators"]),
        (cpu, "pair_scores", scaled, ["batch scores"]),
        (cpu, "add_gradients", with_wrong(4, lambda grad: grad * torch.nan), ["batch scores"]),
        (cpu, "rival_gradients", scaled, ["batch scores"]),
        (cpu, "draw_from", with_wrong(1, lambda step: step + 1), ["sampler"]),
        (cpu, "draw_items", with_wrong(0, lambda key: key + 1), ["sampler"]),
        (cpu, "merge_best", with_wrong(1, lambda block: replace(block, scale=2.0)), ["top k"]),
        (topk, "_best_columns", with_wrong(0, torch.neg), ["lists"]),
        (adam.Adam, "restore", with_wrong(3, torch.zeros_like), ["checkpoint"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_check_passes_and_then_fails_with_a_wrong_kernel(bench, monkeypatch, module, function, wrong, checks):
    monkeypatch.setattr(rates, "PAIRS", 9000)
    assert [worker.outcome(name, bench)[0] for name in checks] == ["passed"] * len(checks)
    shutil.rmtree(bench.scratch / "resumed-0", ignore_errors=True)
    monkeypatch.setattr(module, function, wrong(getattr(module, function)))
    assert [worker.outcome(name, bench)[0] for name in checks] == ["failed"] * len(checks)


def test_what_a_machine_or_a_setting_rules_out_says_why(bench, tmp_path):
    def why(name, bench):
        status, finding = worker.outcome(name, bench)
        return status == "not run" and finding.text

    assert "GPU" in why("captured step", bench)
    assert "stock" in why("layers", replace(bench, runtime={"runtime.kernel": "stock"}))
    assert "didn't finish" in why("lists", replace(bench, scratch=tmp_path))


@pytest.mark.parametrize(("gpus", "ranks"), [(0, [2, 4]), (1, [2, 4]), (2, [2, 4]), (3, [3, 4]), (5, [5, 4]), (8, [8])])
def test_every_check_has_its_launch_and_every_gpu_takes_part(gpus, ranks):
    each_device, *later = full.stages(gpus)
    assert [launch.gpu for launch in each_device] == list(range(max(gpus, 1)))
    assert [launch.ranks for (launch,) in later] == [1, *ranks]
    planned = [task.DEVICES, *each_device[0].checks, *(name for (launch,) in later for name in launch.checks)]
    assert planned == list(worker.CHECKS)


def test_ranks_dont_share_a_gpu_that_takes_one_process():
    devices = CheckResult(task.DEVICES, "machine", "passed", "", details={"gpus": 2, "shareable": False})
    obstacles = [full._obstacle(launches[0], devices, {}) for launches in full.stages(2)]
    assert obstacles[:3] == [None] * 3 and "compute mode" in obstacles[3]


@pytest.fixture
def in_full(cli, monkeypatch, tmp_path):
    """The command with real workers, in which a module's faults are planted. Gives each check's status and finding."""

    def run(planted, *arguments, fails):
        for name, value in (LOOPBACK | {"PLANT": planted}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.syspath_prepend(LOOPBACK["PYTHONPATH"].split(":")[0])
        before = set(psutil.Process().children(recursive=True))
        printed = cli("doctor", "--full", "--out", tmp_path, *arguments, fails=fails).out
        report = json.loads((tmp_path / "doctor.json").read_text())
        assert not report["passed"] and report["versions"]["torch"] == torch.__version__
        assert all(f"{check['name']:<27}{check['finding']}" in printed for check in report["checks"])
        assert set(psutil.Process().children(recursive=True)) <= before and not list(tmp_path.glob(".*"))
        return {check["name"]: f"{check['status']}: {check['finding']}" for check in report["checks"]}

    return run


def test_a_wrong_a_crashing_and_a_hanging_kernel_are_each_named(in_full, cli, bench, monkeypatch, tmp_path):
    checks = ["layers", "layers, attention held", "weighted sum", "sampler", "top k"]
    monkeypatch.setattr(full, "stages", lambda gpus: [[Launch("cpu", checks)], [Launch("2 ranks", ["link"], 2)]])
    monkeypatch.setattr("dgl_dgcnhn.trainer.doctor.supervisor._MOST_HANGS", 1)
    found = in_full("wrong_kernels", *ON_THE_CPU, "--timeout", 30, fails=["'layers' failed on cpu", "So did 3 more"])
    assert found["layers"].startswith("failed: gradient: relative error")
    assert found["layers, attention held"].startswith("failed: its process ended: Killed")
    assert found["weighted sum"] == "failed: RuntimeError: an illegal memory access was encountered"
    assert found["sampler"].startswith("passed") and found["top k"].startswith("failed: it hung")
    assert (
        found["link"].startswith("not run") and "wrong_kernels.py" in (tmp_path / "cpu.log").read_text().split("==")[-1]
    )
    cli("doctor", "--full", "--out", tmp_path, fails="--force")
    cli("plan", "demo", "--ranks", 2, "--rates", tmp_path, fails="holds no rates")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in can't disable a working GPU")
def test_unusable_gpus_fail_the_whole_command(in_full):
    found = in_full("old_driver", fails="needs driver 580")
    assert found.pop("devices").startswith("failed") and set(found) == set(worker.CHECKS) - {"devices"}
    assert set(found.values()) == {"not run: the check of the devices failed"}
