"""Scores a model on test data, beside the baselines."""

import math
import time
from collections.abc import Mapping

import numpy as np
import torch

from dgl_dgcnhn.common.search import GoOn
from dgl_dgcnhn.config import BlendConfig, EvalConfig, Settings
from dgl_dgcnhn.distributed.leader import Leader
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.ranking import baselines
from dgl_dgcnhn.ranking.evaluation import Evaluator, Outcome
from dgl_dgcnhn.ranking.holdout import Holdout, Judge
from dgl_dgcnhn.ranking.metrics import in_groups
from dgl_dgcnhn.ranking.owned import all_pairs, all_rows, dislikes_before, history_before
from dgl_dgcnhn.ranking.scorers import Popularity
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.ranking.verdict import Result, compare, compared_metrics
from dgl_dgcnhn.store.parts import Part
from dgl_dgcnhn.store.runs import Comparison, Tested

QUICK_TRIALS, QUICK_USERS = 6, 2000


def untested() -> Tested:
    return Tested(test={}, popular={}, by_degree={})


def tested_by(tester: Evaluator, outcome: Outcome, degree: np.ndarray, world: World) -> Tested:
    """A collective. `degree` is the items'."""
    popular = tester.rank(Ranker(Popularity(degree), Popularity(degree)))
    groups = {
        name: {"users": sum(world.gather(int(mask.sum())))} | tester.score(outcome, mask)
        for name, mask in in_groups(tester.degree).items()
    }
    tested = Tested(test=tester.score(outcome), popular=tester.score(popular), by_degree=groups)
    if tester.repeats:
        tested["by_kind"] = tester.by_kind(outcome)
    return tested


def against_baselines(
    ours: Result, test: Holdout, settings: Mapping[str, Settings], config: EvalConfig, device: torch.device
) -> Comparison:
    tester, rivals = test.evaluator(config.all_k, device), {}
    for name, blend in settings.items():
        outcome = tester.rank(baselines.baseline_ranker(test.train.matrix, BlendConfig(**blend), test.facts))
        rivals[name] = Result(tester.score(outcome), outcome.values(compared_metrics(config.monitor_k)))
    return compare(ours, rivals, settings, config.monitor_k)


def quickly_tuned(
    names: list[str], validation: Holdout, k: int, device: torch.device, seconds: float = math.inf
) -> dict[str, Settings]:
    """Returns each baseline's settings after a few trials, which may take that long, or else its usual ones."""
    judge = Judge(validation.sampled(QUICK_USERS), compared_metrics(k), device)
    most = QUICK_TRIALS * judge.evaluator.has_users

    def allowance() -> GoOn:
        start = time.perf_counter()

        def go_on(trials: int) -> bool:
            with_one_more = (time.perf_counter() - start) * (trials + 1) / max(trials, 1)
            return trials < most and with_one_more < seconds

        return go_on

    found = baselines.tuned_baselines(names, judge, allowance, keep_weights=False)
    return {name: each.settings for name, each in found.items()}


def against_cheap_baselines(
    part: Part, users: np.ndarray, ours: Result, config: EvalConfig, world: World, repeats: bool
) -> Comparison:
    """A collective. `ours` has a row for each of the owned rows `users`."""
    ids = part.nodes["user"].owned_ids
    per_user = world.concatenate(ours.per_user)[np.argsort(world.concatenate(ids[users]))]
    train = all_pairs(ids, part.train_pairs(), world)
    validation, test = (
        Holdout(
            train,
            all_pairs(ids, history_before(part, split), world),
            all_rows(ids, part.held_out[split].matrix, world),
            repeats,
            dislikes=all_rows(ids, dislikes_before(part, split), world),
        )
        for split in ("valid", "test")
    )

    def on_rank_zero() -> Comparison:
        names = [name for name in baselines.available(part.shape, test.has_times, repeats) if name != baselines.EASE]
        settings = quickly_tuned(names, validation, config.monitor_k, world.device)
        return against_baselines(Result(ours.scores, per_user), test, settings, config, world.device)

    return Leader(world).lead(on_rank_zero)
