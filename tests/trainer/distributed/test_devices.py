"""GPUs that are there and can't be used. The machine's driver and torch's view of it are stood in for."""

import old_driver
import pynvml
import pytest
import torch
from support import QUICK, ROOT, error_lines, execute, flags, free_port

import dgl_dgcnhn
from dgl_dgcnhn import UserError
from dgl_dgcnhn.trainer.distributed.devices import choose_device

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in can't disable a working GPU")
ANY_DEVICE = {key: value for key, value in QUICK.items() if key != "runtime.device"}
TOO_OLD = ["driver 550.54.15", "needs driver 580", "runtime.device=cpu"]


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    old_driver.install(monkeypatch.setattr)


def test_every_command_names_the_driver_and_writes_nothing(cli, driver, events, run, tmp_path):
    for command in (
        ("doctor",),
        ("train", events, "--out", tmp_path / "run"),
        ("train", events, "--out", tmp_path / "run", "--set", "runtime.device=cuda"),
        ("fit", events, "--out", tmp_path / "run"),
        ("plan", events, "--ranks", 2),
        ("evaluate", run, "--on", events),
        ("recommend", run, "--user", "u1"),
    ):
        cli(*command, fails=TOO_OLD)
    assert not list(tmp_path.iterdir())


def test_a_job_that_asked_for_the_cpu_runs_and_resumes_there(cli, driver, events, tmp_path):
    cli("doctor", "--set", "runtime.device=cpu")
    dgl_dgcnhn.train(events, tmp_path, settings=QUICK | {"train.epochs": 1})
    assert dgl_dgcnhn.train(events, tmp_path, settings={"train.epochs": 2}, resume=True).metrics["epochs"] == 2


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_asks_for_the_cpu(driver, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES hides"):
        choose_device("cuda")


def test_a_cpu_build_beside_a_gpu(driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match=r"driver 550\.54\.15: it is a CPU build"):
        choose_device("auto")


def test_a_driver_that_awaits_a_reboot(driver, monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="Reboot"):
        choose_device("auto")


def test_a_gpu_that_torch_offers_and_has_no_kernels_for(driver, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(
        UserError, match=r"driver 580\.1: CUDA error: no kernel image .* device\. It is built for CUDA 13"
    ):
        choose_device("auto")


def test_without_any_gpu_the_cpu_is_taken_unless_one_is_asked_for(driver, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(UserError, match="No GPU was found"):
        choose_device("cuda")


@pytest.mark.parametrize("script", ["single_node.sh", "multi_node.sh"])
def test_the_launch_scripts_end_in_that_one_line(events, script, tmp_path):
    env = {"PLANT": "old_driver", "NODES": "1", "RENDEZVOUS": f"127.0.0.1:{free_port()}", "NODE_ADDRESS": "127.0.0.1"}
    command = [ROOT / "launch" / script, events, "--out", tmp_path / "run", *flags(ANY_DEVICE)]
    result = execute(command, check=False, env=env)
    (line,) = error_lines(result.stderr)
    assert result.returncode and all(words in line for words in TOO_OLD) and not list(tmp_path.iterdir())
