"""Finished runs and the baselines, scored on a later log."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig, DataConfig, Settings, make_config
from dgl_dgcnhn.data.splits import hold_out
from dgl_dgcnhn.distributed.devices import choose_device
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.later_log import LaterLog, read_later_log
from dgl_dgcnhn.jobs.testing import quickly_tuned
from dgl_dgcnhn.ranking import baselines, verdict
from dgl_dgcnhn.ranking.ease import solving_seconds
from dgl_dgcnhn.ranking.evaluation import Evaluator, Outcome
from dgl_dgcnhn.ranking.holdout import Holdout
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.ranking.verdict import Result
from dgl_dgcnhn.serving.served import Served
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 0.5


class _Examined:
    """One run before the log's users, under the run's own item numbers."""

    def __init__(self, served: Served, later: LaterLog, place: int, ks: Sequence[int], k: int) -> None:
        users, items = (served.lookup[ntype].numbers(later.ids[ntype]) for ntype in ("user", "item"))
        known = len(served.all_items)
        pairs = later.events[later.events.first]
        # An item that the run doesn't know gets a column past all of its own: it counts, and can't be listed.
        numbers = np.where(items >= 0, items, known + np.arange(len(items)))
        entries = np.ones(len(pairs.users), bool), (pairs.users, numbers[pairs.items])
        truth = csr_array(entries, shape=(len(users), known + len(items)))
        repeats = served.run.config.blend.repeats
        barred = served.dislikes(users) if later.is_test_split[place] else served.barred(users, repeats)
        self.served, self._k = served, k
        self._evaluator = Evaluator(
            served.history(users), truth, served.degree(users), ks, World(served.device), repeats, barred
        )
        self._users = served.users(users[self._evaluator.users])
        self.counts = {
            "unknown_users": int(np.sum(users[self._evaluator.users] < 0)),
            "unknown_items": int(np.sum(items[np.unique(pairs.items)] < 0)),
            "seen_pairs": later.seen_pairs[place],
        }

    def own_result(self) -> tuple[Result, dict[str, Any]]:
        """And under blend.repeats, its results for new and for repeated pairs."""
        outcome = self._evaluator.rank(self.served.ranker, self._users.vectors)
        return self._scored(outcome), {"by_kind": self._evaluator.by_kind(outcome)} if self._evaluator.repeats else {}

    def result(self, ranker: Ranker) -> Result:
        return self._scored(self._evaluator.rank(ranker, self._users.vectors))

    def _scored(self, outcome: Outcome) -> Result:
        return Result(self._evaluator.score(outcome), outcome.values(verdict.compared_metrics(self._k)))


def _baseline_settings(served: Served, known: Holdout, k: int, seconds: float) -> dict[str, Settings]:
    """Returns the run's own tuning of each baseline where it has one, and else a short one in about that time."""
    blend = served.run.config.blend
    comparison = served.run.metrics().get("comparison") if served.run.finished() else None
    tuned = {name: each["settings"] for name, each in comparison["baselines"].items()} if comparison else {}
    train = known.train.matrix
    names = baselines.available(train.shape, known.has_times, blend.repeats)
    if baselines.EASE in names and solving_seconds(train.shape) > seconds / 3:
        log.info("EASE is left out: it would take too much of the time. Raise --minutes to have it.")
        names.remove(baselines.EASE)
    if untuned := [name for name in (baselines.KNN, baselines.EASE) if name in names and name not in tuned]:
        log.info(f"Tuning {' and '.join(untuned)} for up to {2 * seconds / 3:.0f} s; --minutes changes it.")
        users, items = train.nonzero()
        held = csr_array((hold_out(users, items, None, 0.1, DataConfig(), 0), (users, items)), shape=train.shape)
        held.eliminate_zeros()
        rest = Pairs(train > held)
        tuned |= quickly_tuned(untuned, Holdout(rest, rest, held), k, served.device, 2 * seconds / 3 / len(untuned))
    # A run from the settings that `fit` chose has in them the half-lives of those baselines.
    half_lives = {"half_life": blend.half_life, "own_half_life": blend.own_half_life}
    return {name: baselines.FAMILIES[name].start | half_lives | tuned.get(name, {}) for name in names}


def _baselines(one: _Examined, k: int, seconds: float) -> dict[str, Result]:
    """Returns the result of each, fitted on the run's histories."""
    served = one.served
    history = served.history(np.arange(len(served.ids["user"])))
    known = Holdout(history, history, history.matrix)
    results = {}
    for name, settings in _baseline_settings(served, known, k, seconds).items():
        log.info("Scoring %s.", name)
        blend = BlendConfig(**settings)
        if blend.neighbours or blend.repeats:  # cold users get what they get from the run, so that they decide nothing
            blend = blend.model_copy(update={"cold": served.run.config.blend.cold})
        results[name] = one.result(baselines.baseline_ranker(history.matrix, blend, known.facts))
    return results


def evaluate(paths: Sequence[Path], data: Any, stated: Settings, minutes: float | None = None) -> dict[str, Any]:
    if not paths:
        raise UserError("There is no run to evaluate. Give at least one.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError("The minutes for the baselines must be above 0. Leave them out for the default.")
    config = make_config(stated)
    k = config.eval.monitor_k
    device = choose_device(config.runtime.device)
    runs = [Served(FinishedRun(path), device) for path in paths]
    later = read_later_log(data, runs, stated)
    examined = [_Examined(served, later, place, config.eval.all_k, k) for place, served in enumerate(runs)]
    (ours, kinds), rivals = (
        zip(*(one.own_result() for one in examined), strict=True),
        _baselines(examined[0], k, 60 * (minutes or DEFAULT_MINUTES)),
    )
    names, best, samples = (
        verdict.compared_metrics(k),
        verdict.best_of(rivals),
        verdict.sampled([*ours, *rivals.values()]),
    )
    theirs, rows = dict(zip(rivals, samples[len(ours) :], strict=True)), []
    for one, result, by_kind, sample in zip(examined, ours, kinds, samples, strict=False):
        gain = verdict.interval(sample - theirs[best], names)
        rows.append(
            {"run": str(one.served.run.path), **result.scores, **one.counts, **by_kind}
            | {
                "interval": verdict.interval(sample, names),
                "gain": gain,
                "gain_over_first": verdict.interval(sample - samples[0], names),
            }
            | {"verdict": verdict.in_words(result.scores, rivals[best].scores, gain, f"the best baseline, {best}")}
        )
    return {
        "users": len(np.unique(later.events.users)),
        "items": len(np.unique(later.events.items)),
        "pairs": int(np.count_nonzero(later.events.first)),
        "seen_events": later.seen_events,
        "runs": rows,
        "baselines": [{"name": n, **rivals[n].scores, "interval": verdict.interval(theirs[n], names)} for n in rivals],
        "best_baseline": best,
    }
