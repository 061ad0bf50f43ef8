"""`fit` on a log of tens of millions, against implicit's ALS when that is tuned for as long."""

import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.own_logs import CPU, METRICS, als
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.climbing import Ladder, Point, climb
from dgl_dgcnhn.recommender.evaluation.compare import Validator
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.validation.holdout import Holdout

RANDOM = {"data.split": "random"}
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
