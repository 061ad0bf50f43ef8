"""`fit` and `train` on two real logs of tens of millions: their time, memory and accuracy.

    python -m benchmarks.large_logs DATASETS --out runs/large-logs [--only NAME ...]

DATASETS holds movielens-23m.parquet and goodreads-11m.parquet. What is done is not run again.
"""

import argparse
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measure import figure, hardware, kept, table
from benchmarks.own_logs import CPU, METRICS, als
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.climbing import Ladder, Point, climb
from dgl_dgcnhn.recommender.evaluation.compare import Validator
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.distributed.devices import usable_cores
from dgl_dgcnhn.trainer.validation.holdout import Holdout

MOVIELENS = "movielens-23m.parquet"
GOODREADS = "goodreads-11m.parquet"
RANDOM = {"data.split": "random"}
_MINUTES = 30
# The ranks, the command, the log and the options.
COMMANDS = {
    "fit-movielens": (1, "fit", MOVIELENS, ["--minutes", str(_MINUTES), "--set", "data.split=random"]),
    "fit-goodreads": (1, "fit", GOODREADS, ["--minutes", "20"]),
    "train-movielens": (1, "train", MOVIELENS, []),
    "train-movielens-on-2-ranks": (2, "train", MOVIELENS, []),
}
_VALIDATION_USERS = 16_384
_TEST_USERS = 50_000
_ALS_START = {"alpha": 4.0, "factors": 64, "regularization": 64.0, "iterations": 6}
_ALS_AXES = {
    "alpha": Ladder([2.0**n for n in range(-1, 8)]),
    "factors": Ladder([32, 64, 128, 256, 512]),
    "regularization": Ladder([4.0**n for n in range(-2, 7)]),
    "iterations": Ladder([6, 12, 24]),
}


def tuned_als(path: Path, core_minutes: float) -> dict[str, Any]:
    """Its last trial may overrun, and neither the reading nor its refit with the validation data counts."""
    data = read_dataset(path, make_config(RANDOM).data)
    log = TrainingLog.of(data, CPU)
    validator = Validator.of(Holdout.of_dataset(data, data.valid, [20], CPU), METRICS, _VALIDATION_USERS)
    end = time.process_time() + 60 * core_minutes
    scores = []

    def score(point: Point) -> float:
        scores.append(float(als(log, point, {}, validator.holdout).values(METRICS).mean()))
        print(f"ALS {point}: {scores[-1]:.4f}, {end - time.process_time():.0f} s left", file=sys.stderr)
        return scores[-1]

    best = climb(_ALS_AXES, _ALS_START, score, lambda _: time.process_time() < end)
    known = data.training_on("train", "valid")
    test = Holdout.of_dataset(known, data.test, [20], CPU).sampled(_TEST_USERS)
    return {"test": test.score(als(TrainingLog.of(known, CPU), best, {}, test)), "best": best, "trials": len(scores)}


def _resident(process: psutil.Process) -> int:
    """Returns the bytes of the largest of it and its descendants."""
    try:
        return max(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def whole_command(datasets: Path, out: Path, ranks: int, name: str, log: str, options: list[str]) -> dict[str, Any]:
    """What it says goes to a file beside `out`."""
    files.remove(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun * (ranks > 1), "-m", "dgl_dgcnhn", name, str(datasets / log), *options]
    said = out.with_suffix(".log")
    start = time.perf_counter()
    peak = 0
    with said.open("w") as file:
        process = psutil.Popen([*command, "--out", str(out)], stdout=file, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, _resident(process))
            time.sleep(0.1)
    metrics = FinishedRun(out).metrics()
    return {
        "minutes": (time.perf_counter() - start) / 60,
        "peak": peak / 2**30,
        "estimate": float(re.findall(r"Estimated peak memory: ([\d.]+)", said.read_text())[-1]),
        "test": metrics["test"],
        "popular": metrics["popular"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=[*COMMANDS, "als"], default=[*COMMANDS, "als"])
    options = parser.parse_args()

    def both(scores: dict[str, float]) -> str:
        return " / ".join(figure(scores[name]) for name in METRICS)

    rows = []
    for name in (name for name in options.only if name in COMMANDS):
        run = partial(whole_command, options.datasets, options.out / name, *COMMANDS[name])
        found = kept(options.out / f"{name}.json", run)
        costs = (f"{found[key]:.1f}" for key in ("minutes", "peak", "estimate"))
        rows.append([name, *costs, both(found["test"]), both(found["popular"])])
    print(f"{hardware(CPU)}\n")
    print(table(["", "minutes", "peak, GiB", "estimate", "Recall / NDCG@20", "most popular"], rows))
    if "als" in options.only:
        tune = partial(tuned_als, options.datasets / MOVIELENS, _MINUTES * usable_cores())
        found = kept(options.out / "als.json", tune)
        print(f"ALS on MovieLens, after {found['trials']} trials: {both(found['test'])} with {found['best']}")


if __name__ == "__main__":
    main()
