"""`fit`, as a new user runs it, against tuned peers, and what a log's further signals add.

    python -m benchmarks.own_logs DATASETS --out runs/own-logs

DATASETS holds the paths in SPLITS. What lacks its data is passed over, and what is done is not run again.
"""

import argparse
import fnmatch
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks import signals
from benchmarks.measure import figure, hardware, kept, seconds, table
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.climbing import Ladder, Point, climb
from dgl_dgcnhn.recommender.evaluation.compare import Validator
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.records.search import FitFolder
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.settings import in_blend, make_config
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.run_folder import Scores
from dgl_dgcnhn.trainer.validation.holdout import Holdout, Outcome
from dgl_dgcnhn.trainer.validation.scorers import DotProduct
from dgl_dgcnhn.trainer.validation.topk import top_k_warm_and_cold

# As is usual in comparisons, low ratings and returns are only dropped, and no list knows of them.
_LIKES = {"data.min_rating": 4, "data.negative_feedback": False}
_PURCHASES = _LIKES | {"data.rating_column": "Quantity", "data.min_rating": 1}
SPLITS: dict[str, tuple[str, Settings]] = {
    "movielens-small": ("logs/movielens-small/ratings.csv", _LIKES | {"data.split": "random"}),
    "lastfm": ("logs/lastfm/user_artists.dat", {}),
    "retail": ("logs/retail.parquet", _PURCHASES | {"data.split": "random"}),
    "retail-by-time": ("logs/retail.parquet", _PURCHASES | {"data.split": "time"}),
    "gowalla": ("gowalla", {}),
    "yelp2018": ("yelp2018", {}),
}
METRICS = ("recall@20", "ndcg@20")
CPU = torch.device("cpu")

_VALIDATION_USERS = 8192
_ALS_START = {"factors": 128, "regularization": 32.0, "alpha": 8.0}
_ALS_AXES = {
    "regularization": Ladder([2.0**n for n in range(-4, 11)]),
    "alpha": Ladder([2.0**n for n in range(8)]),
    "factors": Ladder([16, 32, 64, 128, 256, 512]),
}


def als(log: TrainingLog, point: Point, cold: Point, holdout: Holdout) -> Outcome:
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpool_limits(1, "blas"):  # as implicit asks, since it has threads of its own
        model = AlternatingLeastSquares(**point, random_state=0, num_threads=torch.get_num_threads())
        model.fit(csr_matrix(log.pairs.matrix, dtype=np.float32), show_progress=False)
    # Cold users get what they get from the other peers.
    for_the_cold = Model.fit(log, None, make_config(in_blend(cold))).for_the_cold
    warm = [(1.0, DotProduct.of(torch.from_numpy(model.item_factors)))]
    users = holdout.users(vectors=torch.from_numpy(model.user_factors[holdout.ids]))
    return holdout.outcome(top_k_warm_and_cold(warm, for_the_cold, users, holdout.ks[-1], None).items)


def tuned_peers(path: Path, settings: Settings, trials: int) -> dict[str, Scores]:
    """As `fit` does it, but with no clock: tuned on validation data, refitted with it, and scored once on test data."""
    data = read_dataset(path, make_config(settings).data)
    log = TrainingLog.of(data, CPU)
    validator = Validator.of(Holdout.of_dataset(data, data.valid, [20], CPU), METRICS, _VALIDATION_USERS)
    names = baselines.available(log, data.repeats)
    found = baselines.tune_all(names, log.remembering(), validator, lambda: lambda done: done < trials)
    cold = {key: value for key, value in found[baselines.KNN].settings.items() if key in ("cold", "half_life")}

    def score(point: Point) -> float:
        result = float(als(log, point, cold, validator.holdout).values(METRICS).mean())
        print(f"ALS {point}: {result:.4f}", file=sys.stderr)
        return result

    best = climb(_ALS_AXES, _ALS_START, score, lambda done: done < trials)
    known = data.training_on("train", "valid")
    refitted = TrainingLog.of(known, CPU)
    test = Holdout.of_dataset(known, data.test, [20], CPU)
    outcomes = {name: test.rank(baselines.baseline(refitted, each.settings)) for name, each in found.items()}
    outcomes["ALS"] = als(refitted, best, cold, test)
    return {name: test.score(outcome) for name, outcome in outcomes.items()}


def fitted(path: Path, settings: Settings, out: Path, options: list[str]) -> dict[str, Any]:
    files.remove(out)
    command = [sys.executable, "-m", "dgl_dgcnhn", "fit", str(path), "--out", str(out), *options]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    took = seconds(partial(subprocess.run, command, stdout=sys.stderr, check=True))
    run = FinishedRun(out)
    plan = FitFolder(run).plan()
    assert plan is not None
    return {"test": run.metrics()["test"], "minutes": took / 60, "budget": plan.minutes, "trials": len(plan.trials)}


def accuracy_table(results: dict[str, tuple[dict[str, Any], dict[str, Scores]]]) -> str:
    def both(scores: Scores | None) -> str:
        return " / ".join(figure(scores[name]) for name in METRICS) if scores else ""

    peers, rows, gains = [*(name for name in baselines.BASELINES if name != baselines.OWN), "ALS"], [], []
    for split, (ours, theirs) in results.items():
        gains.append([ours["test"][name] / max(each[name] for each in theirs.values()) - 1 for name in METRICS])
        clock = f"{ours['minutes']:.1f} of {ours['budget']:g}"
        gain = "{:+.1%} / {:+.1%}".format(*gains[-1])
        rows.append(
            [split, *(both(theirs.get(name)) for name in peers), both(ours["test"]), gain, clock, ours["trials"]]
        )
    header = ["Recall / NDCG@20", *peers, "fit", "over the best peer", "minutes", "trials"]
    return table(header, rows) + "\nMean gain: {:+.1%} / {:+.1%}\n".format(*np.mean(gains, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="of the experiments' names")
    parser.add_argument("--minutes", help="for each fit, in place of its default")
    parser.add_argument("--peer-trials", type=int, default=20)
    options, results = parser.parse_args(), {}
    fit = partial(fitted, options=["--minutes", options.minutes] if options.minutes else [])

    def begins(name: str, path: str) -> bool:
        if wanted := (options.datasets / path).exists() and any(fnmatch.fnmatch(name, each) for each in options.only):
            print(f"== {name}", file=sys.stderr)
        return wanted

    for name, (path, settings) in SPLITS.items():
        data, out = options.datasets / path, options.out / name
        if begins(name, path):
            results[name] = (
                kept(out / "fit.json", partial(fit, data, settings, out / "run")),
                kept(out / "peers.json", partial(tuned_peers, data, settings, options.peer_trials)),
            )
    further = {
        name: kept(options.out / name / "results.json", partial(run, options.datasets, options.out / name, fit))
        for name, (path, run) in signals.EXPERIMENTS.items()
        if begins(name, path)
    }
    print(f"{hardware(CPU)}\n\n{accuracy_table(results) if results else ''}\n{signals.tables(further)}")
    if missing := [name for name in (*SPLITS, *signals.EXPERIMENTS) if name not in results and name not in further]:
        print(f"Not run: {', '.join(missing)}\n")


if __name__ == "__main__":
    main()
