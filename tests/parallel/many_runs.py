"""Under torchrun: trains each job of a JSON list. One launch for many runs spares the start-up time of each."""

import atexit
import gc
import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

import dgl_dgcnhn
from dgl_dgcnhn.jobs import finish
from dgl_dgcnhn.network import tables


@atexit.register  # first, so it runs last
def _count_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended since it was listed
            names.append((thread / "comm").read_text())
    sys.stderr.write(f"Gloo threads at the exit: {sum('gloo' in name for name in names)}\n")


if os.environ["RANK"] == "0":
    logging.basicConfig(level=logging.INFO)
if callers_backend := os.environ.get("CALLERS_BACKEND"):
    import torch.distributed.nn.functional  # imported later, it would keep the caller's own group alive

    dist.init_process_group(callers_backend)
gc.disable()  # until DDP has imported torch's compiler, which leaves cycles that hold the job's frames
keyed_uniform = tables.keyed_uniform
for job in json.loads(Path(sys.argv[1]).read_text()):
    scale = job.pop("scale", 1)
    finish.MAX_PAIRS_FOR_BASELINES = 10**6 * job.pop("baselines", True)
    tables.keyed_uniform = lambda *arguments, scale=scale: scale * keyed_uniform(*arguments)
    (dgl_dgcnhn.fit if "trials" in job else dgl_dgcnhn.train)(**job)
    if not gc.isenabled() and "torch._dynamo" in sys.modules:
        sys.stderr.write(f"Tables left: {sum(type(x) is torch.nn.Parameter for x in gc.get_objects())}\n")
        gc.enable()
if callers_backend:
    dist.destroy_process_group()
