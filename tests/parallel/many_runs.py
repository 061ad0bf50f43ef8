"""Under torchrun: trains each job of a JSON list. One launch for many runs spares the start-up time of each."""

import json
import sys
from pathlib import Path

import dgl_dgcnhn
from dgl_dgcnhn.model import tables

keyed_uniform = tables.keyed_uniform
for job in json.loads(Path(sys.argv[1]).read_text()):
    scale = job.pop("scale", 1)
    tables.keyed_uniform = lambda *arguments, scale=scale: scale * keyed_uniform(*arguments)
    dgl_dgcnhn.train(**job)
