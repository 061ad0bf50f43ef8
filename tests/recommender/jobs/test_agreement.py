"""Two ranks that read different inputs, as two machines would from their own disks."""

import json
import re
import shutil
from importlib.metadata import version

import pytest
from support import QUICK, TESTS, assert_same_run, execute, torchrun

from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.trainer.partition import partition

ON_0, ON_1 = (rf"on \S+ \(rank {rank}\)" for rank in (0, 1))
REFUSED = {
    "split": rf"the data in PARTS is \w+ {ON_0} but \w+ {ON_1}",
    "method": rf"disagree: the assignment .*\(metis into 2\) {ON_0} but .*\(balanced into 2\) {ON_1}\. ",
    "missing": rf"PARTS is there {ON_0} but missing {ON_1}",
    "half-copied": r"^On \S+ \(rank 1\): .*part-1.arrow is damaged, or belongs with other files",
    "settings": rf"train.lr is 0.02 {ON_0} but 0.002 {ON_1}; train.seed is 0 {ON_0} but 1 {ON_1}\. ",
    "precision": "runtime.precision is float32",
    "no-start": rf"--init-from is \w+ {ON_0} but not set {ON_1}",
    "other-start": rf"--init-from is \w+ {ON_0} but \w+ {ON_1}",
    "torch": rf"torch is \S+ {ON_0} but 1.0 {ON_1}",
    "fit": "model.dim is 16",
    "update": "train.lr is 0.02",
}


@pytest.fixture(scope="module")
def folder(events, run, described_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    for name, method, seed in (("parts", "metis", 0), ("method", "balanced", 0), ("split", "metis", 1)):
        partition(events, 2, folder / name, DataConfig(seed=seed), method)
    (shutil.copytree(folder / "parts", folder / "own-part") / "part-0.arrow").unlink()
    # The same nodes and sizes with other edges, as from a stale copy of a log in which an event was corrected.
    stored = ArrayFile(folder / "parts/part-1.arrow")
    stale = {name: stored[name] for name in stored.layout} | {"user.indices": stored["user.indices"][::-1]}
    write_arrays(shutil.copytree(folder / "parts", folder / "half-copied") / "part-1.arrow", stale)

    cases = {name: ({}, {"data": folder / name}) for name in ("split", "method", "missing", "half-copied")}
    cases["settings"] = {}, {"settings": QUICK | {"train.lr": 0.002, "train.seed": 1}}
    cases["precision"] = {}, {"settings": QUICK | {"runtime.precision": "bfloat16"}}
    cases["no-start"] = {"init_from": run}, {}
    cases["other-start"] = {"init_from": run}, {"init_from": described_run}
    cases["torch"] = {}, {"versions": {"torch": "1.0"}}
    cases["fit"] = [{"command": "fit", "data": events, "settings": {"model.dim": dim}} for dim in (16, 8)]
    cases["allowed"] = {}, {"data": folder / "own-part", "settings": QUICK | {"runtime.memory_limit_gib": 9}}
    calls = {
        name: [{"data": folder / "parts", "out": folder / "runs" / name, "settings": QUICK} | own for own in of_ranks]
        for name, of_ranks in cases.items()
    }
    update = {"command": "update", "live": shutil.copytree(run, folder / "live"), "data": events}
    calls["update"] = [update, update | {"settings": {"train.lr": 1}}]
    (folder / "cases.json").write_text(json.dumps(calls, default=str))
    execute(torchrun(2, TESTS / "recommender/jobs/disagreeing.py", folder / "cases.json", folder))
    return folder


@pytest.mark.parametrize("name", REFUSED)
def test_a_difference_is_the_same_error_on_both_ranks_and_writes_nothing(folder, name):
    first, second = (json.loads((folder / f"errors-{rank}.json").read_text())[name] for rank in (0, 1))
    assert first == second and re.search(REFUSED[name], first), first
    assert not (folder / "runs" / name).exists()


def test_a_copy_at_another_path_and_a_machines_own_limit_are_no_difference(folder, run):
    assert_same_run(folder / "runs/allowed", run)


def test_a_run_records_its_versions(run):
    versions = json.loads((run / "run.json").read_text())["versions"]
    assert re.fullmatch(rf"{version('dgl-dgcnhn')}\+[0-9a-f]{{8}}", versions.pop("dgl-dgcnhn"))
    assert versions == {"torch": version("torch"), "dgl": version("dgl")}
