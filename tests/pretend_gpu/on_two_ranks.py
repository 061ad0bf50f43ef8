"""Under torchrun: trains each job of a JSON list on the pretend GPU, which both ranks share over Gloo."""

import runpy

import pretend_cuda
from support import TESTS

pretend_cuda.install()
runpy.run_path(str(TESTS / "trainer/parallel/many_runs.py"))
assert {"_draw_items", "_forward", "_collect", "_gradients"} <= pretend_cuda.device.kernels
