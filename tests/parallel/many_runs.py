"""Under torchrun: trains each job of a JSON list. One launch for many runs spares the start-up time of each."""

import atexit
import json
import logging
import os
import sys
from pathlib import Path

import dgl_dgcnhn
from dgl_dgcnhn.model import tables


@atexit.register  # first, so it runs last
def _count_threads():
    names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
    sys.stderr.write(f"Gloo threads at the exit: {sum('gloo' in name for name in names)}\n")


if os.environ["RANK"] == "0":
    logging.basicConfig(level=logging.INFO)
keyed_uniform = tables.keyed_uniform
for job in json.loads(Path(sys.argv[1]).read_text()):
    scale = job.pop("scale", 1)
    tables.keyed_uniform = lambda *arguments, scale=scale: scale * keyed_uniform(*arguments)
    (dgl_dgcnhn.fit if "trials" in job else dgl_dgcnhn.train)(**job)
