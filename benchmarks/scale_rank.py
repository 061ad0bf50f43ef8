"""One rank of the scale benchmark: a whole job of a few steps, from loading its part to storing the model."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partialmethod
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil

from benchmarks.measure import Peak
from dgl_dgcnhn.recommender.indexing import add_index
from dgl_dgcnhn.recommender.jobs import finish
from dgl_dgcnhn.recommender.jobs import train as job
from dgl_dgcnhn.recommender.jobs.settings import resolve_config
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments
from dgl_dgcnhn.recommender.model.memory import estimate_with_model
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.search.epochs import fit_with_terms
from dgl_dgcnhn.recommender.terms.log import Context
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, read_source, training_in
from dgl_dgcnhn.trainer.parallel import traffic
from dgl_dgcnhn.trainer.training.loop import Loop
from dgl_dgcnhn.trainer.training.trainer import Trainer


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
        source, config = read_source(parts, run, config, world, estimate_with_model, "model.layers" not in stated)
        share = source.workload(config)
        training = training_in(run, source, config, world, False, FROM_SCRATCH)
        progress = training.progress
        del source
        lap("loading and building")

        def measured_step(trainer: Trainer, number: int, step: Callable[[Trainer, int], None] = Trainer.step) -> None:
            step(trainer, number)
            lap("steps")

        def measured_index(*arguments: Any) -> None:
            lap("test and storing")
            add_index(*arguments)

        with (
            patch.object(Trainer, "step", measured_step),
            patch.object(Loop, "fit", partialmethod(Loop.fit, int(steps))),
        ):
            embeddings, log = fit_with_terms(training, config, Context())
        lap("validation and checkpoint")
        model = Model.fit(log, embeddings, config)
        del training, embeddings
        with patch.object(finish, "add_index", measured_index):
            metrics = finish.finish(model, log, progress, run)
        lap("the index" if laps[-1].stage == "test and storing" else "test and storing")
        estimates, sent = zip(*world.gather((estimate_with_model(share, world.device), traffic(share))), strict=True)
    stages: dict[str, tuple[float, int]] = {}
    for before, now in pairwise(laps):
        seconds, most = stages.get(now.stage, (0, 0))
        stages[now.stage] = seconds + now.clock - before.clock, max(most, peak.idle + now.peak)
    later_steps = list(pairwise(each for each in laps if each.stage == "steps"))
    figures = {
        "layout": str(share.layout),
        "layers": config.model.layers,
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
