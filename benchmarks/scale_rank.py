"""One rank of the scale benchmark: a whole job of a few steps, from loading its part to storing the model."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measure import Peak
from dgl_dgcnhn.config import parse_assignments
from dgl_dgcnhn.distributed.world import join
from dgl_dgcnhn.runs import RunFolder
from dgl_dgcnhn.training import job, memory
from dgl_dgcnhn.training.results import finish

STEPS = 3


def main(parts: str, *assignments: str) -> None:
    stated = parse_assignments(assignments)
    config = job.resolve_config(parts, stated)
    world = join(config.runtime)
    with tempfile.TemporaryDirectory(dir=Path(parts).parent) as own:
        scratch = Path(world.gather(own)[0])
        # An idle process has loaded the libraries and kernels, and is connected to its peers.
        job.train("demo", scratch / "warm-up", stated | {"train.epochs": 1, "train.batch_size": 20_000})
        peak, run = Peak(world.device), RunFolder(scratch / "run")
        loop = job.prepare(parts, run, config, world, resumed=False, earlier=None)
        trainer, step = loop.trainer, loop.trainer.step
        costs: list[list[float]] = []

        def measured_step(number: int) -> None:
            def counters() -> tuple[float, int, int]:
                world.gather(None)
                return time.perf_counter(), world.bytes_sent, psutil.net_io_counters(pernic=True)["lo"].bytes_sent

            before = counters()
            step(number)
            costs.append([end - start for start, end in zip(before, counters(), strict=True)])

        trainer.step = measured_step  # type: ignore[method-assign,assignment]
        loop.fit(STEPS)
        finish(trainer, loop.progress, run)
        seconds, rows_sent, on_wire = map(median, zip(*costs[1:], strict=True))
        estimate = memory.estimate(config, trainer.part.sizes(), run.info()["summary"], world.size, world.device)
        peaks, estimates, sent = zip(*world.gather((peak.bytes(), estimate, rows_sent)), strict=True)
    if world.leads:
        figures = {"step": seconds, "peak": max(peaks), "estimate": max(estimates)}
        print(json.dumps(figures | {"rows_sent": sum(sent) / world.size, "sent": on_wire / world.size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
