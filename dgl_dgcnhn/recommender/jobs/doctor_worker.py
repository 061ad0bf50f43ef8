"""A process, or a rank, that runs checks in turn: `python -m dgl_dgcnhn.recommender.jobs.doctor_worker TASK_FILE`."""

import faulthandler
import json
import logging
import sys
import time
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from dgl_dgcnhn.common.progress import logging_to_stderr
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs import doctor_checks as job_checks
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.distributed.devices import find_driver, gpus_can_be_shared
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.doctor import kernel_checks, rates
from dgl_dgcnhn.trainer.doctor.check import Bench, Check, Finding, Mismatch, NotApplicable
from dgl_dgcnhn.trainer.doctor.overview import processors
from dgl_dgcnhn.trainer.doctor.task import Task
from dgl_dgcnhn.trainer.doctor_report import CheckResult, Status

_HELD = {"train.attention_gradient": False}
_BFLOAT16 = {"runtime.precision": "bfloat16"}


def _devices(bench: Bench) -> Finding:
    on_gpu = bench.device.type == "cuda"
    versions = {"torch's CUDA": torch.version.cuda, "NVIDIA driver": find_driver().version}
    details = {
        "gpus": torch.cuda.device_count() if on_gpu else 0,
        "shareable": gpus_can_be_shared(),
        "versions": {name: version for name, version in versions.items() if version},
    }
    return Finding("; ".join(f"{name}: {text}" for name, text in processors(bench.device)), details)


CHECKS: dict[str, Check] = {
    "devices": _devices,
    "layers": partial(kernel_checks.layers, settings={}),
    "layers, attention held": partial(kernel_checks.layers, settings=_HELD),
    "layers, bfloat16": partial(kernel_checks.layers, settings=_BFLOAT16),
    "layers, held and bfloat16": partial(kernel_checks.layers, settings=_HELD | _BFLOAT16),
    "layers, in halves": partial(kernel_checks.layers, settings={}, in_halves=True),
    "weighted sum": partial(kernel_checks.layers, settings={"model.mixing": "average"}),
    "stock operators": partial(kernel_checks.layers, settings={"runtime.kernel": "stock"}),
    "batch scores": kernel_checks.batch_scores,
    "sampler": kernel_checks.sampler,
    "top k": kernel_checks.top_k,
    "training steps": kernel_checks.training_steps,
    "captured step": kernel_checks.captured_step,
    "job on one rank": job_checks.one_rank,
    "checkpoint": job_checks.checkpoint,
    "lists": job_checks.lists,
    "step against stock": rates.step_against_stock,
    "row order": partial(rates.quickest_value, key="runtime.gpu_row_order", values=("stored", "length")),
    "registers": partial(rates.quickest_value, key="runtime.gpu_registers", values=(64, 0, 96)),
    "tile": partial(rates.quickest_value, key="runtime.gpu_tile", values=(512, 256, 1024)),
    "link": rates.link,
    "parts, ddp": partial(job_checks.several_ranks, mode="ddp", by_columns=False),
    "parts, sharded": partial(job_checks.several_ranks, mode="sharded", by_columns=False),
    "column ranks": partial(job_checks.several_ranks, mode=None, by_columns=True),
    "parts x columns, ddp": partial(job_checks.several_ranks, mode="ddp", by_columns=True),
    "parts x columns, sharded": partial(job_checks.several_ranks, mode="sharded", by_columns=True),
}


def outcome(name: str, bench: Bench) -> tuple[Status, Finding]:
    """Returns how a check ended, unless it met an error."""
    try:
        return "passed", CHECKS[name](bench)
    except Mismatch as mismatch:
        return "failed", Finding(str(mismatch))
    except NotApplicable as reason:
        return "not run", Finding(str(reason))


def _in_one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text[:300]}"


def _attempt(name: str, task: Task) -> tuple[World | None, Status, Finding]:
    """Returns no world after an error, which may have left the GPU unusable, or other ranks in a collective."""
    try:
        with joined(make_config(task.runtime).runtime) as world:
            return world, *outcome(name, Bench(world, task.runtime, Path(task.scratch)))
    except Exception as error:
        traceback.print_exc()
        return None, "failed", Finding(_in_one_line(error))


def run(task: Task) -> int:
    """Returns the exit status."""
    faulthandler.enable()
    for name in task.checks:
        print(f"== {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(0.8 * task.seconds_allowed)  # so that the log shows where it hangs
        start = time.perf_counter()
        world, status, finding = _attempt(name, task)
        if world is None or world.leads:
            seconds = round(time.perf_counter() - start, 2)
            result = CheckResult(name, task.on, status, finding.text, seconds, finding.details)
            with open(task.results, "a") as results:
                results.write(json.dumps(asdict(result)) + "\n")
        if world is None:
            return 1
    return 0


if __name__ == "__main__":
    with logging_to_stderr(logging.INFO):
        sys.exit(run(files.read_record(Path(sys.argv[1]), Task)))
