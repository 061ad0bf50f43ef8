"""The device that a process takes. GPUs that are there but can't be used are an error, never a quiet run on the CPU."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pynvml
import torch

from dgl_dgcnhn.errors import UserError, first_line

CPU = torch.device("cpu")

_OLDEST_DRIVER = {"12": 525, "13": 580}  # on Linux, by CUDA's major version
_ASK_FOR_THE_CPU = "ask for the CPU with --set runtime.device=cpu or --device cpu"


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver, as its own library reports it. That needs no CUDA, so it answers where torch can't."""

    version: str | None = None
    gpus: int = 0
    awaits_reboot: bool = False  # the library has been updated, and the loaded kernel module has not


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def find_driver() -> Driver:
    """Returns the machine's driver, with no version if there is none."""
    try:
        with _nvml():
            return Driver(pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        return Driver(awaits_reboot=error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


def gpus_can_be_shared() -> bool:
    """Clusters often set their GPUs to take one process each."""
    with suppress(pynvml.NVMLError), _nvml():
        return pynvml.nvmlDeviceGetComputeMode(pynvml.nvmlDeviceGetHandleByIndex(0)) == pynvml.NVML_COMPUTEMODE_DEFAULT
    return True


def _gpus_are_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES names no GPU, which is the usual way to ask any program for the CPU."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def _gpus_are_there() -> bool:
    driver = find_driver()
    return not _gpus_are_hidden() and bool(torch.cuda.device_count() or driver.gpus or driver.awaits_reboot)


def _unusable(symptom: str) -> UserError:
    """Returns the error for a GPU on which torch fails with that message."""
    driver = find_driver()
    cuda = torch.version.cuda
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0], 0) if cuda else 0
    if driver.awaits_reboot:
        cause = "the driver was updated after it was loaded. Reboot"
    elif cuda is None:
        cause = "it is a CPU build. Install a CUDA build that suits the driver, as the README lists them"
    elif driver.version and int(driver.version.partition(".")[0]) < oldest:
        cause = (
            f"it is built for CUDA {cuda}, which needs driver {oldest} or later. "
            "Update the driver, install a torch for an older CUDA, as the README lists them"
        )
    else:
        cause = (
            f"{symptom}. It is built for CUDA {cuda}: "
            "check the driver with nvidia-smi, install a torch that suits the GPU and the driver"
        )
    under = f"NVIDIA driver {driver.version}" if driver.version else "its NVIDIA driver"
    return UserError(
        f"torch {torch.__version__} can't use this machine's GPU under {under}: {cause}, or {_ASK_FOR_THE_CPU}."
    )


def _check_usable(gpu: torch.device) -> None:
    """Runs a kernel, since torch also offers GPUs that are taken, or that are too old or too new for its build."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:  # a CPU build asserts
        raise _unusable(first_line(error)) from None


def choose_device(request: str, local_rank: int | None = None) -> torch.device:
    """Returns this rank's device for `auto`, `cpu` or `cuda`. The ranks of a machine take its GPUs in turn."""
    if request == "cpu":
        return CPU
    with warnings.catch_warnings(action="ignore"):  # torch's own, over several lines, of what the errors here say
        if torch.cuda.is_available():
            turn = int(os.environ.get("LOCAL_RANK", 0)) if local_rank is None else local_rank
            gpu = torch.device("cuda", turn % torch.cuda.device_count())
            _check_usable(gpu)
            return gpu
        if _gpus_are_there():
            _check_usable(torch.device("cuda", 0))  # for torch's own account of the fault
            raise _unusable("CUDA doesn't start")
    if request == "auto":
        return CPU
    if _gpus_are_hidden():
        raise UserError(f"CUDA_VISIBLE_DEVICES hides all GPUs. Unset it, or {_ASK_FOR_THE_CPU}.")
    raise UserError(f"No GPU was found. Check for one, and for its driver, with nvidia-smi, or {_ASK_FOR_THE_CPU}.")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
