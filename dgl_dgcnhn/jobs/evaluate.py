"""One `evaluate` command: finished runs and the baselines, scored on a later log."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.config import DataConfig, Settings, make_config
from dgl_dgcnhn.data.splits import hold_out
from dgl_dgcnhn.distributed.devices import choose_device
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.evaluation import baselines
from dgl_dgcnhn.evaluation.compare import Result, compare, interval, resampled_means
from dgl_dgcnhn.evaluation.holdout import Holdout
from dgl_dgcnhn.evaluation.later_log import read_later_log
from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun
from dgl_dgcnhn.terms import followers
from dgl_dgcnhn.terms.ease import solving_seconds
from dgl_dgcnhn.terms.log import TrainingLog

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 0.5


def _tuned_on_a_tenth(names: list[str], known: TrainingLog, k: int, seconds: float) -> dict[str, Settings]:
    log.info(f"Tuning {' and '.join(names)} for up to {seconds:.0f} s; --minutes changes it.")
    pairs = known.pairs.matrix
    users, items = pairs.nonzero()
    held = csr_array((hold_out(users, items, None, 0.1, DataConfig(), 0), (users, items)), shape=pairs.shape)
    held.eliminate_zeros()
    rest = Pairs(pairs > held)
    validation = Holdout.of(known.world, [k], rest, held)
    return baselines.quickly_tuned(names, TrainingLog(rest, known.world), validation, k, seconds / len(names))


def _baseline_settings(model: Model, known: TrainingLog, k: int, seconds: float) -> dict[str, Settings]:
    """Returns the run's own tuning of each baseline where it has one, and else a short one in about that time."""
    blend = dict(model.config.blend)
    comparison = model.run.metrics().get("comparison") if model.run.finished() else None
    tuned = {name: each["settings"] for name, each in comparison["baselines"].items()} if comparison else {}
    names = baselines.available(known, blend["repeats"])
    if baselines.EASE in names and solving_seconds(known.pairs.matrix.shape) > seconds / 3:
        log.info("EASE is left out: it would take too much of the time. Raise --minutes to have it.")
        names.remove(baselines.EASE)
    if untuned := [name for name in (baselines.KNN, baselines.EASE) if name in names and name not in tuned]:
        tuned |= _tuned_on_a_tenth(untuned, known, k, 2 * seconds / 3)
    # A run from the settings that `fit` chose has in them the half-lives and the followers of those baselines.
    half_lives = {key: blend[key] for key in ("half_life", "own_half_life")}
    of_followers = {key: blend[key] for key in (*followers.TUNING.start, "repeats")}
    own = {name: half_lives | (of_followers if name == baselines.FOLLOWERS else {}) for name in names}
    settings = {name: baselines.BASELINES[name].start | own[name] | tuned.get(name, {}) for name in names}
    # Cold users get from the personal baselines what they get from the run, so that they decide nothing.
    return {
        name: each | {"cold": blend["cold"]} if name in baselines.PERSONAL else each for name, each in settings.items()
    }


def evaluate(
    paths: Sequence[Path], data: Any, stated: Settings, minutes: float | None = None, next_event: bool = False
) -> dict[str, Any]:
    if not paths:
        raise UserError("There is no run to evaluate. Give at least one.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError("The minutes for the baselines must be above 0. Leave them out for the default.")
    config = make_config(stated)
    k = config.eval.monitor_k
    device = choose_device(config.runtime.device)
    models = [Model(FinishedRun(path), device) for path in paths]
    later = read_later_log(data, models, stated, next_event)

    holdouts = []
    results = []
    rows = []
    for place, model in enumerate(models):
        holdout, vectors = later.holdout(place, config.eval.all_k)
        holdouts.append(holdout)
        blend = model.blend if config.eval.by_index else model.blend.exact
        outcome = holdout.rank(blend, vectors)
        results.append(Result.of(holdout, outcome, k))
        by_kind = {"by_kind": holdout.by_kind(outcome)} if holdout.repeats else {}
        ranked = "by index" if blend.index else "exactly"
        rows.append(
            {"run": str(model.run.path), "ranked": ranked, **results[-1].scores, **later.counts(place), **by_kind}
        )

    first = models[0]
    known = TrainingLog(first.history(np.arange(len(first.ids["user"])), with_order=True), World(device))
    settings = _baseline_settings(first, known, k, 60 * (minutes or DEFAULT_MINUTES))
    log.info("Scoring %s.", ", ".join(settings))
    comparisons = compare(results, baselines.rivals(known, settings), holdouts[0], k)
    best = comparisons[0]["best"]
    for row, result, comparison in zip(rows, results, comparisons, strict=True):
        row["interval"] = comparison["interval"]
        row["gain"] = comparison["baselines"][best]["gain"]
        row["gain_over_first"] = interval(resampled_means(result.per_user - results[0].per_user), k)
        row["verdict"] = comparison["verdict"]
    rivals = comparisons[0]["baselines"].items()
    return {
        **later.sizes(),
        "runs": rows,
        "baselines": [{"name": name, **each["test"], "interval": each["interval"]} for name, each in rivals],
        "best_baseline": best,
    }
