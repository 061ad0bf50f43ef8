"""Small data, and ways to run the product."""

import importlib.metadata
import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
import reference
import torch
from packaging.version import Version
from scipy.sparse import csr_array

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.trainer import Trainer

TESTS = Path(__file__).parent
ROOT = TESTS.parent
INPUTS = TESTS / "inputs"
# Even a test that names a store by mistake reaches nothing outside this machine.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1"}
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
# One thread. A plain 1 would pass for torchrun's default, and rank 0 would take the cores of the other tests.
LOOPBACK["OMP_NUM_THREADS"] = "1,1"
LOOPBACK["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
LOOPBACK["PYTHONPATH"] = os.pathsep.join([str(TESTS / "startup"), str(TESTS)])
COLD = {"WARM_PARENT": ""}  # for a process that must start by itself: see startup/warm_parent.py
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_triton = importlib.metadata.version("triton") if importlib.util.find_spec("triton") else "0"
# Before 3.7, the interpreter converts arrays to numbers in a way that NumPy 2.4 refuses.
_oldest_triton = Version("3.7" if Version(np.__version__) >= Version("2.4") else "3.6")
needs_interpreter = pytest.mark.skipif(Version(_triton) < _oldest_triton, reason=f"needs Triton {_oldest_triton}")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

# Four steps an epoch on the `events` fixture.
QUICK = {"model.layers": 2, "model.dim": 16, "train.epochs": 4, "train.batch_size": 256, "train.eval_every": 2}
QUICK |= {"train.lr": 0.02, "runtime.device": "cpu"}
QUICK_FIT = {"model.dim": 16, "train.epochs": 2, "runtime.device": "cpu"}
COLOURS = ("red", "green", "blue", "grey")
AUTOMATIC = {"train.batch_size": None, "train.lr": None}
HELD = {"train.attention_gradient": False}
BLENDED = {"blend.neighbours": 3.0, "blend.popularity": -0.05, "blend.ridge": 2.0, "blend.source_power": -0.25}
ORDERED = {"blend.followers": 0.2, "blend.sequence": 0.5, "blend.history_recency": 0.9, "blend.sequence_dim": 16}
ORDERED |= {"blend.sequence_epochs": 3, "blend.sequence_length": 8, "blend.sequence_negatives": 32}


def sequences(pairs):
    """Each user's items in turn."""
    return [(items - 1).tolist() for items in np.split(pairs.order.data, pairs.order.indptr[1:-1])]


def awkward_matrix(users=90, items=150, seed=0):
    """With a hub and an isolated node of each type."""
    matrix = np.random.default_rng(seed).random((users, items)) < 0.06
    matrix[0], matrix[:, 0] = True, True
    matrix[-1], matrix[:, -1] = False, False
    return matrix


def dataset_of(matrix):
    ids = {"user": pa.array(range(matrix.shape[0])), "item": pa.array(range(matrix.shape[1]))}
    nothing = Pairs(csr_array(matrix.shape, dtype=bool))
    return Dataset(ids, {"train": Pairs(csr_array(matrix)), "valid": nothing, "test": nothing})


def model_of(matrix, settings=None, device="cpu"):
    part = Partitioner(dataset_of(matrix), 1).part(0)
    return LocalModel(part, make_config(settings or {}), World(torch.empty(0, device=device).device))


def trainer_of(matrix, settings=None, device="cpu"):
    return Trainer(model_of(matrix, settings, device), LogSize(*matrix.shape, int(matrix.sum())))


def by_id(model, rows):
    """Users and then items, in the order of their ids."""
    return torch.cat([rows[t][np.argsort(model.part.nodes[t].ids)] for t in ("user", "item")])


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *arguments]


def execute(command, check=True, env=None, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, env=LOOPBACK | (env or {}), **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def pass_interpreted(tests, scratch):
    """Runs a file of tests under Triton's interpreter. Each function in it must run and pass; none may skip."""
    options = "-q", "-p", "no:cacheprovider", "--basetemp", scratch / "tmp", "--junitxml", scratch / "results.xml"
    execute([sys.executable, "-m", "pytest", *options, tests], env={"TRITON_INTERPRET": "1"})
    cases = list(ElementTree.parse(scratch / "results.xml").iter("testcase"))
    defined = set(re.findall(r"^def (test_\w+)", tests.read_text(), re.MULTILINE))
    assert {case.get("name").partition("[")[0] for case in cases} == defined != set()
    assert not [case.get("name") for case in cases if len(case)]


def pairs_of(dataset, *splits):
    users, items = sum(getattr(dataset, split) for split in splits or ("train", "valid", "test")).nonzero()
    return set(
        zip(dataset.ids["user"].take(users).to_pylist(), dataset.ids["item"].take(items).to_pylist(), strict=True)
    )


def listed_pairs(recommender, users=None, k=20):
    lists = recommender.recommend(users, k)
    return set(zip(lists["user"].to_pylist(), lists["item"].to_pylist(), strict=True))


def error_lines(stderr):
    return [line for line in stderr.splitlines() if line.startswith("Error: ")]


def stored_rows(run, field="embedding"):
    run = FinishedRun(run)
    return [
        getattr(run.model.embeddings.nodes(t), field).take(np.arange(run.summary[f"{t}s"])) for t in ("user", "item")
    ]


def assert_same_run(actual, expected, tolerance=1e-5):
    for field in ("embedding", "weight"):
        for a, b in zip(stored_rows(actual, field), stored_rows(expected, field), strict=True):
            assert reference.relative_error(a, b) <= tolerance
    losses = [[record["loss"] for record in FinishedRun(run).history()] for run in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=max(tolerance, 1e-12))
    a, b = (json.loads((Path(run) / "metrics.json").read_text()) for run in (actual, expected))
    if tolerance <= 1e-4:
        assert a["kept_epoch"] == b["kept_epoch"]
        for section in ("test", "validation", "popular"):
            assert a[section] == pytest.approx(b[section], abs=1e-9)
