"""The preset of `tune`: trials over ranges that the user gives, with no clock and no baselines."""

import logging
import time
from collections.abc import Mapping
from functools import partial

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import OutOfMemory, UserError
from dgl_dgcnhn.recommender.climbing import Axis, Choices, Point, Range
from dgl_dgcnhn.recommender.records.search import StageResult, Trial
from dgl_dgcnhn.recommender.search.stages import Search, Stage, score_of, whole
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.trainer.run_folder import Progress
from dgl_dgcnhn.trainer.training.local_model import Diverged

log = logging.getLogger(__name__)


def _typed(point: Settings, stated: Settings) -> Point:
    settings = make_config(stated | point).settings()
    return {key: settings[key] for key in point}


def parse_axis(key: str, text: str | None, stated: Settings) -> Axis:
    Config.check_key(key)
    if not key.startswith(("model.", "train.", "blend.")) or key == "blend.repeats":
        raise UserError(
            f"{key} can't be searched, since trials must share data and metric. Search model.*, train.* or blend.*"
        )
    text = text or "null"
    if ":" not in text:
        choices = text.split(";" if ";" in text else ",")  # `;` separates choices that are lists themselves
        return Choices([_typed({key: choice}, stated)[key] for choice in choices])
    first, last, *scale = text.split(":")
    low, high = (_typed({key: bound}, stated)[key] for bound in (first, last))
    if type(low) not in (int, float) or scale not in ([], ["log"]) or low > high or (scale and low <= 0):
        raise UserError(f"{key}={text} is no range. Write LOW:HIGH, or LOW:HIGH:log with LOW above 0, or A,B,C.")
    return Range(low, high, bool(scale))


def _with_schedule(search: Search, config: Config) -> Config:
    """Returns it written out, so that fewer epochs stop it early, on the same rates."""
    config = search.runner.resolved(config)
    train = config.train
    return config.changed({"train.schedule_epochs": max(train.schedule_epochs or 0, train.epochs or 0)})


def _given_point(axes: Mapping[str, Axis], search: Search) -> StageResult:
    known = _with_schedule(search, search.config).settings()
    return StageResult(start={key: known[key] for key in axes})


def _attempt(search: Search, number: int, point: Point) -> Trial:
    start = time.perf_counter()
    config = _with_schedule(search, search.config.changed(point))
    try:
        progress = search.runner.progress(config)
    except (Diverged, OutOfMemory) as error:
        log.info("%s", error)
        progress = Progress()
    kept = {"train.epochs": progress.best_epoch} if progress.best_epoch else {}
    return Trial(number, point, whole(config.changed(kept)), progress.best_score, time.perf_counter() - start)


def _run_trials(axes: Mapping[str, Axis], search: Search) -> StageResult:
    trials = search.plan.trials
    search.run_trials(partial(search.next_points, axes, exhaustive=True), partial(_attempt, search))
    if len(trials) < (search.plan.most_trials or 0):
        log.info("There is nothing left to try after %d trials.", len(trials))
    best = max(trials, key=score_of)
    if best.score is None:
        raise UserError("Every trial diverged or ran out of memory. Search lower values, with another --out.")
    return StageResult(winner=best.number)


def search_ranges(search: Search, axes: Mapping[str, Axis]) -> Trial:
    """Returns the best trial."""
    return search.run([Stage("start", partial(_given_point, axes)), Stage("winner", partial(_run_trials, axes))]).winner
