"""One rank of the scale benchmark: a whole job of a few steps, from loading its part to storing the model."""

import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import psutil

from benchmarks.measure import Peak
from dgl_dgcnhn.common.garbage import release_free_pages
from dgl_dgcnhn.distributed.joining import joined
from dgl_dgcnhn.jobs import train as job
from dgl_dgcnhn.jobs.finish import finish
from dgl_dgcnhn.jobs.indexing import add_index
from dgl_dgcnhn.jobs.settings import parse_assignments, resolve_config
from dgl_dgcnhn.parallel import traffic
from dgl_dgcnhn.parallel.grid import Share
from dgl_dgcnhn.store.runs import RunFolder
from dgl_dgcnhn.training import memory


class Lap(NamedTuple):
    stage: str  # that has just ended
    clock: float
    sent: int  # on the loopback interface
    peak: int  # of the largest rank


def main(parts: str, warm_up: str, steps: str, *assignments: str) -> None:
    stated = parse_assignments(assignments)
    config = resolve_config(parts, stated)
    with joined(config.runtime) as world, tempfile.TemporaryDirectory(dir=Path(parts).parent) as folder:
        scratch = Path(world.gather(folder)[0])
        # An idle process has loaded the libraries and kernels, and is connected to its peers.
        brief = {"train.epochs": 1, "train.batch_size": 20_000, "eval.index_items": 1}
        job.train(warm_up, scratch / "warm-up", stated | brief)
        peak, run, laps = Peak(world.device), RunFolder(scratch / "run"), []

        def lap(stage: str) -> None:
            most = max(world.gather(peak.bytes()))
            laps.append(Lap(stage, time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent, most))
            peak.forget()
            world.gather(None)

        lap("start")
        loop, stored = job.prepare(parts, run, config, world, resumed=False, start=job.Start())
        model, progress = loop.model, loop.progress
        lap("loading and building")

        def measured_step(number: int, step: Callable[[int], None] = loop.trainer.step) -> None:
            step(number)
            lap("steps")

        loop.trainer.step = measured_step  # type: ignore[method-assign,assignment]
        loop.fit(int(steps))
        del loop, measured_step
        gc.collect()  # the measuring step refers back to its trainer
        release_free_pages()
        lap("validation and checkpoint")
        metrics, builder = finish(stored, progress, run)
        lap("test and storing")
        share = Share(config, model.part.sizes(), run.info().summary, model.layout, model.part.side_tables())
        del stored, model
        gc.collect()
        release_free_pages()
        lap("test and storing")
        if builder:
            add_index(builder, run.model_folder, metrics["model"])
            lap("the index")
        estimates, sent = zip(*world.gather((memory.estimate(share, world.device), traffic(share))), strict=True)
    stages: dict[str, tuple[float, int]] = {}
    for before, now in pairwise(laps):
        seconds, most = stages.get(now.stage, (0, 0))
        stages[now.stage] = seconds + now.clock - before.clock, max(most, peak.idle + now.peak)
    later_steps = list(pairwise(each for each in laps if each.stage == "steps"))
    figures = {
        "layout": str(share.layout),
        "step": median(now.clock - before.clock for before, now in later_steps),
        "sent": median(now.sent - before.sent for before, now in later_steps) / world.size,
        "peak": max(each.peak for each in laps),
        "estimate": max(estimates),
        "sent_estimate": mean(sent),
    }
    if world.leads:
        print(json.dumps(figures | {"stages": stages, "test": metrics["test"], "popular": metrics["popular"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
