"""The report of `doctor --full`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files

REPORT_FILE = "doctor.json"

Status = Literal["passed", "failed", "not run"]


@dataclass(frozen=True)
class CheckResult:
    name: str
    on: str  # a device, or a number of ranks
    status: Status
    finding: str  # what was found, or why the check failed or didn't run
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rates:
    """What a step's time is estimated from. A report leaves out those that it couldn't measure."""

    columns_per_second: PositiveFloat | None = None  # that one rank works through
    bytes_per_second: PositiveFloat | None = None  # that one rank sends
    delay_seconds: PositiveFloat | None = None  # of a collective
    launch_seconds: PositiveFloat | None = None  # for the host to launch a layer's work


@dataclass(frozen=True)
class DoctorReport:
    passed: bool
    versions: dict[str, str]
    device: str | None  # cpu or cuda, unless none could be used
    checks: list[CheckResult]
    rates: Rates


def read_report(path: Path) -> DoctorReport:
    """Returns the report in that file or folder."""
    file = path / REPORT_FILE if path.is_dir() else path
    try:
        return files.read_record(file, DoctorReport)
    except files.DamagedFile:
        raise UserError(f"{path} is no report of `dgcnhn doctor --full`. Give the folder that it printed.") from None
