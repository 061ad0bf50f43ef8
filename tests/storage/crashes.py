"""Kills a writer at its file operations in turn: `crashes.py SCRATCH [POINTS]`, at all of them or a seeded sample.

After each kill, a reader must get the old result or the new one, and the command run again must end in the new one. The
writers are forked, since starting one would take far longer than all its work. OpenMP doesn't survive a
fork, so set OMP_NUM_THREADS=1 and NUMBA_THREADING_LAYER=workqueue.
"""

import contextlib
import io
import json
import os
import random
import shutil
import signal
import stat
import sys
from pathlib import Path

import pyarrow.parquet as pq

import dgl_dgcnhn
from dgl_dgcnhn.cli import main
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.trainer.parts import read_manifest, read_part

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
OUT = "<out>"  # for a command that takes the folder as an argument
SMALL = ["--set=model.dim=4", "--set=model.layers=2", "--set=train.batch_size=256", "--set=runtime.device=cpu"]
TRAIN = [*SMALL, "--set=train.schedule=constant", "--set=train.checkpoint_every=1", "--set=train.eval_every=1"]


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(text := io.StringIO()):
        return main(list(map(str, arguments))), text.getvalue()


def killed_at(point, arguments):
    """Runs the command in a child. Gives its operations, up to the one before which it was killed."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        done, fsync = [], os.fsync

        def operation(name, descriptor=None):
            if len(done) == point:
                if descriptor and stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                    os.ftruncate(descriptor, random.Random(point).randrange(status.st_size + 1))  # a torn write
                os.kill(os.getpid(), signal.SIGKILL)
            done.append(name)
            os.write(writer, f"{name}\n".encode())

        def audit(event, details):
            if event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
                operation(event)

        sys.addaudithook(audit)
        os.fsync = lambda descriptor: operation("fsync", descriptor) or fsync(descriptor)
        try:
            os._exit(command(*arguments)[0])
        finally:
            os._exit(99)
    os.close(writer)
    with open(reader) as pipe:
        operations = pipe.read().split()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == (0 if point is None else -signal.SIGKILL), (status, point, arguments)
    return operations


def read_run(out):
    recommender = dgl_dgcnhn.load(out, "cpu")
    metrics, (first, *_) = recommender.metrics, pq.read_table(out / "item-ids.parquet")["id"].to_pylist()
    assert json.loads((out / "metrics.json").read_text()).items() >= metrics.items()
    return recommender.recommend(), recommender.fold_in(first), metrics | {"training_seconds": None, "trained_at": None}


def read_parts(out):
    manifest = read_manifest(out)
    return manifest, [read_part(out, index, manifest).checksum() for index in range(2)]


def read_export(out):
    found = {path.name: path.read_bytes() for path in out.glob("[!.]*") if path.exists()}
    if not found:
        raise dgl_dgcnhn.UserError("There is no export.")
    return found


def outcome(read, out):
    try:
        return read(out)
    except dgl_dgcnhn.UserError as error:
        assert "\n" not in str(error)
        return None


def check(name, out, before, arguments, again, read, points):
    def reset():
        shutil.rmtree(out.parent, ignore_errors=True)
        shutil.copytree(before, out) if before else out.parent.mkdir()

    arguments = [out if each == OUT else each for each in arguments] + ["--out", out] * (OUT not in arguments)
    reset()
    old = outcome(read, out)
    operations, new = killed_at(None, arguments), read(out)
    assert old != new and (old is None) == (before is None)
    chosen = range(len(operations))
    if points:  # half of them just before the last renames, which are the likeliest to go wrong
        rng, renames = random.Random(name), [at for at in chosen if operations[at] == "os.rename"][-5:]
        chosen = sorted({*rng.sample(chosen, points // 2), *rng.sample(renames, min(points // 2, len(renames)))})
    for point in chosen:
        reset()
        killed_at(point, arguments)
        where = f"{name}, killed before operation {point}, {operations[point]}"
        assert (found := outcome(read, out)) in (old, new), where
        status, text = command(*arguments, *again)
        assert status == 0 or (not again and found == new), (where, text)
        assert not (out / ".update").exists(), where
        assert read(out) == new and not any(path.is_symlink() for path in out.iterdir()), where
        assert read is not read_run or (out / "model/model.json").exists(), where
    print(f"{name}: {len(chosen)} of {len(operations)} kill points", flush=True)


def run_all(scratch, points):
    scratch.mkdir(parents=True, exist_ok=True)
    log, out, tests = scratch / "log.csv", scratch / "job/out", Path(__file__).parents[1]
    pairs = zip(*planted_pairs(users=60, items=50, draws=900, tastes=3), strict=True)
    log.write_text("user,item\n" + "".join(f"u{user},i{item}\n" for user, item in pairs))
    (scratch / "longer.csv").write_text(log.read_text() + "late,i1\nlate,i2\n")
    fit = ["fit", log, *SMALL, "--set=train.epochs=1", "--trials=2"]
    for name, *arguments in (
        ("plain", "train", log, *TRAIN, "--set=train.epochs=2"),
        ("blend", *fit),
        ("export", "export", scratch / "plain"),
    ):
        assert command(*arguments, "--out", scratch / name)[0] == 0
    longer = "--resume", "--set=train.epochs=4"
    for name, *case in (
        ("partition", None, ["partition", log, "--parts=2", "--method=balanced"], [], read_parts),
        ("train", None, ["train", log, *TRAIN, "--set=train.epochs=3"], ["--resume"], read_run),
        ("train on", scratch / "plain", ["train", log, *longer], ["--resume"], read_run),
        (
            "train on from version 1",
            tests / "stored/v1/run",
            ["train", tests / "stored/v1/parts", *longer],
            ["--resume"],
            read_run,
        ),
        ("export", None, ["export", scratch / "blend"], ["--force"], read_export),
        ("export again", scratch / "export", ["export", scratch / "blend", "--force"], ["--force"], read_export),
        ("fit", None, fit, ["--resume"], read_run),
        ("update", scratch / "blend", ["update", OUT, scratch / "longer.csv"], [], read_run),
        ("forget", scratch / "blend", ["forget", OUT, "--user", "u1"], [], read_run),
    ):
        check(name, out, *case, points)


if __name__ == "__main__":
    run_all(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)
