"""One `doctor --full` command: which checks run where, and the report."""

import os
import platform
import signal
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.common.versions import installed_version
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locks import locked_folder
from dgl_dgcnhn.trainer.doctor import task
from dgl_dgcnhn.trainer.doctor.supervisor import Launch, Supervisor
from dgl_dgcnhn.trainer.doctor_report import REPORT_FILE, CheckResult, DoctorReport, Rates
from dgl_dgcnhn.trainer.settings import TrainerConfig

_PACKAGES = ("dgl-dgcnhn", "torch", "dgl", "numba", "triton", "numpy", "scipy", "pyarrow")
_SMALLEST_GRID = 4
# The checks choose their own model, precision and layout.
_FOLLOWED = ("runtime.device", "runtime.kernel", "runtime.backend", "runtime.cuda_graph", "runtime.threads")


def versions() -> dict[str, str]:
    """Returns those of Python and the packages, without importing any."""
    found = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    return found | {package: installed_version(package) for package in _PACKAGES}


def stages(gpus: int) -> list[list[Launch]]:
    """Returns the launches of a machine with that many GPUs. Those of one stage run at the same time.

    Every GPU takes part in the layouts. Where there are too few for one, ranks share them.
    """
    devices = [f"cuda:{index}" for index in range(gpus)] or ["cpu"]
    found = [[Launch(name, task.ON_EACH_DEVICE, gpu=index) for index, name in enumerate(devices)]]
    found.append([Launch(devices[0], [task.SPEED, *task.OF_LAUNCHES])])
    by_ranks: dict[int, list[str]] = {max(gpus, 2): list(task.ON_ANY_RANKS)}
    by_ranks.setdefault(max(gpus - gpus % 2, _SMALLEST_GRID), []).extend(task.ON_A_GRID)
    return found + [[Launch(f"{ranks} ranks", checks, ranks)] for ranks, checks in by_ranks.items()]


def _obstacle(launch: Launch, devices: CheckResult, runtime: Settings) -> str | None:
    if devices.status != "passed":
        return "the check of the devices failed"
    if launch.ranks > devices.details["gpus"] > 0:
        if not devices.details["shareable"]:
            return "ranks would share a GPU, which its compute mode forbids"
        if runtime.get("runtime.backend") == "nccl":
            return "ranks would share a GPU, which runtime.backend=nccl forbids"
    return None


def _results(supervisor: Supervisor) -> Generator[CheckResult, None, None]:
    devices, *others = supervisor.run([Launch("machine", [task.DEVICES])])
    yield from (devices, *others)
    for launches in stages(devices.details.get("gpus", 0)):
        if obstacle := _obstacle(launches[0], devices, supervisor.runtime):
            for launch in launches:
                yield from launch.not_run(obstacle)
        else:
            yield from supervisor.run(launches)


def _report(results: list[CheckResult]) -> DoctorReport:
    devices = results[0]
    rates = {name: rate for result in results for name, rate in result.details.get("rates", {}).items()}
    return DoctorReport(
        passed=not any(result.status == "failed" for result in results),
        versions=versions() | devices.details.get("versions", {}),
        device=None if devices.status != "passed" else "cuda" if devices.details["gpus"] else "cpu",
        checks=results,
        rates=Rates(**rates),
    )


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Or the workers would outlive this process."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def prove(
    worker: str,
    stated: Settings,
    out: Path | None,
    force: bool,
    seconds_allowed: float,
    show: Callable[[CheckResult], object],
) -> tuple[DoctorReport, Path]:
    """Runs every check that this machine allows. Returns the report and its file, which is in `out` or a new folder."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`doctor --full` starts its own ranks. Run it once on each machine, without torchrun.")
    typed = TrainerConfig.of({key: stated[key] for key in stated if key in _FOLLOWED}).settings()
    runtime = {key: typed[key] for key in stated if key in _FOLLOWED}
    out = (out or Path(tempfile.mkdtemp(prefix="dgcnhn-doctor-"))).absolute()
    results = []
    with locked_folder(out), _unwinding_on_sigterm():
        files.refuse_to_overwrite(out / REPORT_FILE, force)
        with tempfile.TemporaryDirectory(prefix=".scratch-", dir=out) as scratch:
            supervisor = Supervisor(worker, runtime, out, Path(scratch), seconds_allowed)
            with closing(_results(supervisor)) as coming:
                for result in coming:
                    show(result)
                    results.append(result)
        report = _report(results)
        files.write_record(out / REPORT_FILE, report)
    return report, out / REPORT_FILE
