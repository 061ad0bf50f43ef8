"""One rank of the scale benchmark: a whole job of a few steps, from loading its part to storing the model."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import psutil

from benchmarks.measure import Peak
from dgl_dgcnhn.distributed.world import joined
from dgl_dgcnhn.jobs import train as job
from dgl_dgcnhn.jobs.finish import finish
from dgl_dgcnhn.jobs.settings import parse_assignments, resolve_config
from dgl_dgcnhn.parallel.mode import Share
from dgl_dgcnhn.store.runs import RunFolder
from dgl_dgcnhn.training import memory

STEPS = 3


def main(parts: str, *assignments: str) -> None:
    stated = parse_assignments(assignments)
    config = resolve_config(parts, stated)
    with joined(config.runtime) as world, tempfile.TemporaryDirectory(dir=Path(parts).parent) as folder:
        scratch = Path(world.gather(folder)[0])
        # An idle process has loaded the libraries and kernels, and is connected to its peers.
        job.train("demo", scratch / "warm-up", stated | {"train.epochs": 1, "train.batch_size": 20_000})
        peak, run = Peak(world.device), RunFolder(scratch / "run")
        loop = job.prepare(parts, run, config, world, resumed=False, earlier=None)
        model, progress = loop.model, loop.progress
        costs: list[list[float]] = []

        def measured_step(number: int, step: Callable[[int], None] = loop.trainer.step) -> None:
            def counters() -> tuple[float, int, int]:
                world.gather(None)
                return time.perf_counter(), world.bytes_sent, psutil.net_io_counters(pernic=True)["lo"].bytes_sent

            before = counters()
            step(number)
            costs.append([end - start for start, end in zip(before, counters(), strict=True)])

        loop.trainer.step = measured_step  # type: ignore[method-assign,assignment]
        loop.fit(STEPS)
        del loop, measured_step
        finish(model, progress, run)
        seconds, rows_sent, on_wire = map(median, zip(*costs[1:], strict=True))
        share = Share(config, model.part.sizes(), run.info().summary, world.size)
        own = peak.bytes(), memory.estimate(share, world.device), rows_sent, model.mode.traffic(share)
        peaks, estimates, sent, traffic = zip(*world.gather(own), strict=True)
    if world.leads:
        figures = {"step": seconds, "peak": max(peaks), "estimate": max(estimates), "sent_estimate": mean(traffic)}
        print(json.dumps(figures | {"rows_sent": sum(sent) / world.size, "sent": on_wire / world.size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
