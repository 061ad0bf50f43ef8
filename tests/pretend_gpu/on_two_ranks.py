"""Under torchrun: trains each job of a JSON list on the pretend GPU, which both ranks share over Gloo."""

import runpy

import pretend_cuda
from support import TESTS

pretend_cuda.install()
from dgl_dgcnhn.trainer.training import probe  # noqa: E402

vars(probe).update(_FEWEST_PAIRS=24, _MOST_PAIRS={"cuda": 24}, _MOST_COLUMNS=1, _STEPS={"cuda": (1,)})
runpy.run_path(str(TESTS / "trainer/parallel/many_runs.py"))
assert {"_draw_items", "_forward", "_collect", "_gradients"} <= pretend_cuda.device.kernels
