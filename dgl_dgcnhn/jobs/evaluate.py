"""Finished runs and the baselines, scored on a later log."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig, DataConfig, Settings, make_config
from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.later import read_like
from dgl_dgcnhn.data.splits import hold_out
from dgl_dgcnhn.distributed.devices import choose_device
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.testing import quickly_tuned
from dgl_dgcnhn.ranking import baselines, verdict
from dgl_dgcnhn.ranking.blend import ItemFacts
from dgl_dgcnhn.ranking.evaluation import Evaluator, Outcome
from dgl_dgcnhn.ranking.holdout import Holdout
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.ranking.verdict import Result
from dgl_dgcnhn.serving.served import Served
from dgl_dgcnhn.store.pairs import Pairs
from dgl_dgcnhn.store.published import FinishedRun


class _Examined:
    """One run before the log's users, under the run's own item numbers."""

    def __init__(self, served: Served, later: Dataset, ks: Sequence[int], k: int) -> None:
        users, items = (served.lookup[ntype].numbers(later.ids[ntype]) for ntype in ("user", "item"))
        if np.all(users < 0):
            here, there = (str(ids["user"][0].as_py()) for ids in (later.ids, served.ids))
            raise UserError(
                f"The log shares no user with {served.run.path}: its ids look like {here!r}, and the run's like "
                f"{there!r}. Check the log, or data.user_column."
            )
        known, (rows, columns) = len(served.all_items), later.train.nonzero()
        # An item that the run doesn't know gets a column past all of its own: it counts, and can't be listed.
        numbers = np.where(items >= 0, items, known + np.arange(len(items)))
        truth = csr_array((np.ones(len(rows), bool), (rows, numbers[columns])), shape=(len(users), known + len(items)))
        self.served, self._users, self._k = served, served.users(users), k
        self._evaluator = Evaluator(
            self._users.history, truth, served.degree(users), ks, World(served.device), served.run.config.blend.repeats
        )
        self.counts = {
            "unknown_users": int(np.sum(users < 0)),
            "unknown_items": int(np.sum(items < 0)),
            "seen_pairs": int(truth[:, :known].multiply(self._users.hidden).sum()),
        }

    def own_result(self) -> tuple[Result, dict[str, Any]]:
        """And under blend.repeats, its results for new and for repeated pairs."""
        outcome = self._evaluator.rank(self.served.ranker, self._users.vectors)
        return self._scored(outcome), {"by_kind": self._evaluator.by_kind(outcome)} if self._evaluator.repeats else {}

    def result(self, ranker: Ranker) -> Result:
        return self._scored(self._evaluator.rank(ranker, self._users.vectors))

    def _scored(self, outcome: Outcome) -> Result:
        return Result(self._evaluator.score(outcome), outcome.values(verdict.compared_metrics(self._k)))


def _baselines(one: _Examined, k: int) -> dict[str, Result]:
    """Fitted on the run's histories, with the run's own tuning of them where it has one."""
    served = one.served
    history, recent = served.history(np.arange(len(served.ids["user"]))), served.facts.recent
    train, repeats = history.matrix, served.run.config.blend.repeats
    comparison = served.run.metrics().get("comparison") if served.run.finished() else None
    settings = {name: each["settings"] for name, each in comparison["baselines"].items()} if comparison else {}
    names = baselines.available(train.shape, recent is not None, repeats)
    if untuned := [name for name in names if name not in settings and name not in (baselines.RECENT, baselines.OWN)]:
        users, items = train.nonzero()
        held = csr_array((hold_out(users, items, None, 0.1, DataConfig(), 0), (users, items)), shape=train.shape)
        held.eliminate_zeros()
        rest = Pairs(train > held)
        settings |= quickly_tuned(untuned, Holdout(rest, rest, held), k, served.device)
    known = Holdout(Pairs(train), history, train)

    def facts_of(blend: BlendConfig) -> ItemFacts:
        return replace(known.facts(blend), recent=recent)

    blends = {name: BlendConfig(**settings.get(name, baselines.FAMILIES[name].start)) for name in names}
    # Cold users get from the personal baselines what they get from the run, so that those users decide nothing.
    cold = {"cold": served.run.config.blend.cold}
    blends |= {
        name: blend.model_copy(update=cold) for name, blend in blends.items() if blend.neighbours or blend.repeats
    }
    return {name: one.result(baselines.baseline_ranker(train, blend, facts_of)) for name, blend in blends.items()}


def evaluate(paths: Sequence[Path], data: Any, stated: Settings) -> dict[str, Any]:
    if not paths:
        raise UserError("There is no run to evaluate. Give at least one.")
    config, runs = make_config(stated), [FinishedRun(path) for path in paths]
    k, device, later = (
        config.eval.monitor_k,
        choose_device(config.runtime.device),
        read_like(runs[0].config, stated, partial(read_dataset, data)),
    )
    examined = [_Examined(Served(run, device), later, config.eval.all_k, k) for run in runs]
    (ours, kinds), rivals = zip(*(one.own_result() for one in examined), strict=True), _baselines(examined[0], k)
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
        "users": later.train.shape[0],
        "items": later.train.shape[1],
        "pairs": int(later.train.nnz),
        "runs": rows,
        "baselines": [{"name": n, **rivals[n].scores, "interval": verdict.interval(theirs[n], names)} for n in rivals],
        "best_baseline": best,
    }
