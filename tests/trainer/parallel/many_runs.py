"""Under torchrun: trains each job of a JSON list. One launch for many runs spares the start-up time of each."""

import atexit
import gc
import inspect
import json
import logging
import os
import sys
from pathlib import Path

import gloo_threads
import steady_step
import torch
import torch.distributed as dist

import dgl_dgcnhn
from dgl_dgcnhn.recommender.jobs import finish
from dgl_dgcnhn.trainer.network import tables
from dgl_dgcnhn.trainer.training import layouts, probe, sampler


@atexit.register  # first, so it runs last
def _count_threads():
    sys.stderr.write(f"Gloo threads at the exit: {gloo_threads.count()}\n")


used = set()  # kinds of collective, each with the ranks of its group
used_at_the_check = set()


def _noting(collective):
    signature = inspect.signature(collective)

    def noted(*arguments, **options):
        group = signature.bind(*arguments, **options).arguments.get("group")
        used.add((collective.__name__, *dist.get_process_group_ranks(group)))
        return collective(*arguments, **options)

    return noted


for name in ("all_reduce", "all_to_all_single", "broadcast"):
    setattr(dist, name, _noting(getattr(dist, name)))
layouts.available = lambda *given, available=layouts.available: used_at_the_check.update(used) or available(*given)


def _once(measure):
    """The product would measure again for each depth, width and kernel."""
    results = []

    def measured(*arguments):
        if not results:
            results.append(measure(*arguments))
        return results[0]

    return measured


probe.link_rates = _once(probe.link_rates)
steady_step.install()
if os.environ["RANK"] == "0":
    logging.basicConfig(level=logging.INFO)
if callers_backend := os.environ.get("CALLERS_BACKEND"):
    import torch.distributed.nn.functional  # imported later, it would keep the caller's own group alive

    dist.init_process_group(callers_backend)
gc.disable()  # until DDP has imported torch's compiler, which leaves cycles that hold the job's frames
keyed_uniform = tables.keyed_uniform
whole_batch = sampler.ITEMS_IN_A_PIECE
for job in json.loads(Path(sys.argv[1]).read_text()):
    scale = job.pop("scale", 1)
    sampler.ITEMS_IN_A_PIECE = 300 if Path(job["out"]).name.startswith("in-pieces") else whole_batch
    finish.MAX_PAIRS_FOR_BASELINES = 10**6 * job.pop("baselines", True)
    tables.keyed_uniform = lambda *arguments, scale=scale: scale * keyed_uniform(*arguments)
    (dgl_dgcnhn.fit if "trials" in job else dgl_dgcnhn.train)(**job)
    sys.stderr.write(f"First used after the memory check: {used - used_at_the_check}\n")
    used.clear()
    used_at_the_check.clear()
    if not gc.isenabled() and "torch._dynamo" in sys.modules:
        sys.stderr.write(f"Tables left: {sum(type(x) is torch.nn.Parameter for x in gc.get_objects())}\n")
        gc.enable()
if callers_backend:
    dist.destroy_process_group()
