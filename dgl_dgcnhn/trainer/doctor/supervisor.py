"""Runs checks in other processes, so that one which crashes or hangs is named, and the rest still run."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.doctor.task import Task
from dgl_dgcnhn.trainer.doctor_report import CheckResult

_POLL_SECONDS = 0.05
_SECONDS_TO_DIE = 5
_MOST_HANGS = 2  # each takes the whole time limit, and their cause tends to be the same


@dataclass(frozen=True)
class Launch:
    """Checks that share a process on one device, or the ranks of one torchrun."""

    on: str
    checks: Sequence[str]
    ranks: int = 1
    gpu: int = 0

    def command(self, worker: str) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        launcher = [*torchrun, "--nproc-per-node", str(self.ranks)] if self.ranks > 1 else []
        return [sys.executable, *launcher, "-m", worker]

    def not_run(self, why: str) -> list[CheckResult]:
        return [CheckResult(name, self.on, "not run", why) for name in self.checks]


class _Worker:
    """A launch that is under way. After a check that ends its process, a new one takes the checks that are left."""

    def __init__(self, launch: Launch, supervisor: "Supervisor") -> None:
        self.launch = launch
        self.left = list(launch.checks)
        self._supervisor = supervisor
        name = launch.on.replace(":", "-").replace(" ", "-")
        self._log = supervisor.out / f"{name}.log"
        self._results = supervisor.scratch / f"{name}.jsonl"
        self._process: subprocess.Popen[bytes] | None = None
        self._just_failed = False
        self._since = 0.0

    def _start(self) -> subprocess.Popen[bytes]:
        supervisor = self._supervisor
        self._results.write_text("")
        scratch = str(supervisor.scratch)
        results = str(self._results)
        task = Task(self.left, self.launch.on, supervisor.runtime, scratch, results, supervisor.seconds_allowed)
        task_file = self._results.with_suffix(".json")
        files.write_record(task_file, task)
        # The worker must import this very package, whatever the current folder holds.
        imports = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
        environment = os.environ | imports | {"LOCAL_RANK": str(self.launch.gpu)}
        self._just_failed = False
        self._since = time.monotonic()
        with open(self._log, "ab") as log:
            command = [*self.launch.command(supervisor.worker), str(task_file)]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    @property
    def busy(self) -> bool:
        return bool(self.left or self._process)

    def stop(self) -> None:
        """Ends the process and its ranks, which torchrun puts in sessions of their own."""
        if self._process and self._process.poll() is None:
            root = psutil.Process(self._process.pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver never ends
                self._process.wait(_SECONDS_TO_DIE)
        self._process = None

    def _new_results(self) -> Iterator[CheckResult]:
        whole_lines = self._results.read_text().split("\n")[:-1]
        for result in (CheckResult(**json.loads(line)) for line in whole_lines):
            if result.name in self.left[:1]:  # several ranks may report one error
                self.left.pop(0)
                self._just_failed = result.status == "failed"
                self._since = time.monotonic()
                yield result

    def _fail(self, what: str) -> CheckResult:
        """A job must also end well, which is the last thing that its process is held to."""
        name = self.left.pop(0) if self.left else "exit"
        seconds = round(time.monotonic() - self._since, 2)
        return CheckResult(name, self.launch.on, "failed", f"{what}; see {self._log}", seconds)

    def poll(self) -> Iterator[CheckResult]:
        """Yields the results that have come since the last call."""
        self._process = self._process or self._start()
        status = self._process.poll()
        yield from self._new_results()
        if status is not None:
            self.stop()
            done = status == 0 and not self.left
            gave_up = status == 1 and self._just_failed
            if not (done or gave_up):
                yield self._fail(
                    f"its process ended: {signal.strsignal(-status) if status < 0 else f'status {status}'}"
                )
        elif time.monotonic() - self._since > self._supervisor.seconds_allowed:
            self.stop()
            self._supervisor.hangs += 1
            yield self._fail(f"it hung, and was ended after {self._supervisor.seconds_allowed:g} seconds")


@dataclass
class Supervisor:
    worker: str  # the module that runs the checks
    runtime: Settings
    out: Path  # for the logs
    scratch: Path
    seconds_allowed: float  # for each check
    hangs: int = 0

    def run(self, launches: Sequence[Launch]) -> Iterator[CheckResult]:
        """Runs the launches at the same time, and yields each result as it comes."""
        workers = [_Worker(launch, self) for launch in launches]
        try:
            while self.hangs < _MOST_HANGS and (busy := [worker for worker in workers if worker.busy]):
                for worker in busy:
                    yield from worker.poll()
                time.sleep(_POLL_SECONDS)
        finally:
            for worker in workers:
                worker.stop()
        for worker in workers:
            yield from Launch(worker.launch.on, worker.left).not_run(f"{self.hangs} checks have hung")
