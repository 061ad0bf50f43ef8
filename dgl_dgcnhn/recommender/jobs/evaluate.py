"""One `evaluate` command: finished runs and the baselines, scored on a later log."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.evaluation.compare import Result, compare, interval, resampled_means
from dgl_dgcnhn.recommender.evaluation.later_log import read_later_log
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.devices import choose_device
from dgl_dgcnhn.trainer.distributed.world import World

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 0.5


def evaluate(
    paths: Sequence[Location], data: Any, stated: Settings, minutes: float | None = None, next_event: bool = False
) -> dict[str, Any]:
    if not paths:
        raise UserError("There is no run to evaluate. Give at least one.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError("The minutes for the baselines must be above 0. Leave them out for the default.")
    config = make_config(stated)
    k = config.eval.monitor_k
    device = choose_device(config.runtime.device)
    models = [StoredModel(FinishedRun(path), device) for path in paths]
    later = read_later_log(data, models, stated, next_event)

    holdouts = []
    results = []
    rows = []
    for place, model in enumerate(models):
        holdout, vectors = later.holdout(place, config.eval.all_k)
        holdouts.append(holdout)
        judged = model if config.eval.by_index else model.exact
        outcome = holdout.rank(judged, vectors)
        result = Result.of(holdout, outcome, k)
        # Runs are compared on the same users, and which items are new to those depends on the run.
        results.append(result if place else result.with_new_only(holdout, judged, k, vectors))
        by_kind = {"by_kind": holdout.by_kind(outcome)} if holdout.repeats or holdout.history.has_types else {}
        ranked = "by index" if judged.index else "exactly"
        rows.append(
            {"run": str(model.run.path), "ranked": ranked, **results[-1].scores, **later.counts(place), **by_kind}
        )

    first = models[0]
    known = TrainingLog(first.history(np.arange(len(first.ids["user"])), with_order=True), World(device))
    settings = baselines.settings_beside(first, known, k, 60 * (minutes or DEFAULT_MINUTES))
    log.info("Scoring %s.", ", ".join(settings))
    comparisons = compare(results, baselines.rivals(known, settings), holdouts[0], k)
    best = comparisons[0]["best"]
    for row, result, comparison in zip(rows, results, comparisons, strict=True):
        row["interval"] = comparison["interval"]
        row["gain"] = comparison["baselines"][best]["gain"]
        row["gain_over_first"] = interval(resampled_means(result.per_user - results[0].per_user), k)
        row["verdict"] = comparison["verdict"]
        if "new_only" in comparison:
            row["new_only"] = comparison["new_only"]["test"]
    rivals = comparisons[0]["baselines"].items()
    return {
        **later.sizes(),
        "runs": rows,
        "baselines": [{"name": name, **each["test"], "interval": each["interval"]} for name, each in rivals],
        "best_baseline": best,
    }
