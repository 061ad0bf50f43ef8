"""The whole GPU path, on CPU tensors that obey CUDA's rules."""

import json
import os

from support import BLENDED, HELD, TESTS, assert_same_run, execute, needs_interpreter, pass_interpreted, torchrun
from tiny import CPU, GPU, TINY, write_events

import dgl_dgcnhn

pytestmark = needs_interpreter


def test_one_rank(tmp_path):
    pass_interpreted(TESTS / "pretend_gpu/on_one_rank.py", tmp_path)


def test_two_ranks_give_the_cpus_model(tmp_path):
    common = TINY | {"model.layers": 1, "train.epochs": 2, "train.eval_every": 1, "train.negatives": 3}
    cases = {
        "ddp": ({"runtime.parallel": "ddp", "train.damping": 0.8, "train.user_power": 1} | BLENDED, 1e-5),
        "sharded": ({"runtime.parallel": "sharded", "model.mixing": "learned"}, 1e-5),
        "columns": ({"runtime.column_ranks": 2, "model.dim": 7}, 1e-5),
        "bfloat16": ({"runtime.parallel": "sharded", "runtime.precision": "bfloat16"} | HELD, 1e-2),
    }
    (tmp_path / "data").mkdir()
    events, jobs = write_events(tmp_path / "data"), []
    for name, (settings, _) in cases.items():
        dgl_dgcnhn.train(
            events, tmp_path / f"{name}-cpu", settings=common | settings | CPU | {"runtime.column_ranks": 1}
        )
        job = {"data": events, "out": tmp_path / name, "settings": common | settings | GPU}
        jobs += [job | {"settings": job["settings"] | {"train.epochs": 1}}, job | {"resume": True}]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=os.fspath))
    env = {"TRITON_INTERPRET": "1"}
    execute(torchrun(2, TESTS / "pretend_gpu/on_two_ranks.py", tmp_path / "jobs.json"), env=env)
    for name, (_, tolerance) in cases.items():
        metrics = dgl_dgcnhn.load(tmp_path / name, "cpu").metrics
        assert (metrics["device"], metrics["ranks"]) == ("pretend", 2)
        assert_same_run(tmp_path / name, tmp_path / f"{name}-cpu", tolerance)
