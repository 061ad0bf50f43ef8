"""Chooses how users are scored from their attributes: on some that are held out whole, and on short histories."""

import logging
from dataclasses import replace

import numpy as np

from dgl_dgcnhn.common.hashing import Stream, groups_of
from dgl_dgcnhn.data.pairs import AGES, TYPES, Pairs
from dgl_dgcnhn.recommender.evaluation.compare import Result, Validator, against, clear_best
from dgl_dgcnhn.recommender.evaluation.next_event import as_fresh
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.runs import Comparison
from dgl_dgcnhn.recommender.records.search import StageResult
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import FEWEST_USERS
from dgl_dgcnhn.recommender.search.stages import shown, whole
from dgl_dgcnhn.recommender.settings import Config, in_blend, make_config
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.validation.holdout import Holdout

log = logging.getLogger(__name__)

_RIDGES = (2.0, 8.0, 32.0, 128.0, 512.0, 1e6)  # under the last, attributes change nothing
_SIZES = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0)  # of the weight, over what lies between a list's first and last score
_SHORT_HISTORIES = (1, 2, 4, 8)


def _choose_ridge(search: FitSearch, config: Config) -> tuple[Config, Comparison | None]:
    """A fifth of the users chooses it, and another fifth gives the verdict. No regression learns from either."""
    pairs = search.log.pairs
    assert search.dataset.attributes is not None
    attributes = search.dataset.attributes.rows
    fifth = groups_of(np.arange(len(pairs.sizes)), 5, Stream.HELD_OUT_USERS)
    fifth[np.diff(attributes.indptr) == 0] = 4
    others = TrainingLog(pairs.where(fifth[pairs.users] > 1), search.log.world, attributes=attributes)

    tokens = {"attribute_tokens": config.blend.settings()["attribute_tokens"]}

    def validator(number: int) -> Validator:
        truth = pairs.where(fifth[pairs.users] == number).targets
        k = search.validator.k
        holdout = Holdout.of(others.world, [k], Pairs.none(truth.shape), truth, attributes=attributes)
        return Validator(holdout.sampled(search.most_users), search.metrics, k)

    def model(ridge: float, log: TrainingLog = others) -> Model:
        return Model.fit(log, None, make_config(in_blend({"popularity": 1, "attribute_ridge": ridge} | tokens)))

    chooses = validator(0)
    judges = validator(1)
    if min(chooses.holdout.size, judges.holdout.size) < FEWEST_USERS:
        log.warning("Warning: too few users have attributes to hold some out, so the default settings score them.")
        return config, None
    ridges = [search.fixed["attribute_ridge"]] if "attribute_ridge" in search.fixed else _RIDGES
    ridge = max(reversed(ridges), key=lambda ridge: chooses(model(ridge)).mean())
    ours, popular = (
        Result.of(judges.holdout, judges.holdout.rank(each), judges.k)
        for each in (model(ridge), model(ridge, replace(others, attributes=None)))
    )
    return config.changed({"blend.attribute_ridge": ridge}), against(ours, popular, "the most popular items", judges.k)


def _with_short_histories(holdout: Holdout) -> Holdout:
    """Returns the same users as if they were new, and had only had their latest few items."""
    history = holdout.history
    ties = np.random.default_rng(0).random(history.matrix.nnz)
    in_time_order = np.lexsort((ties, -history.edge_values(AGES), history.users))
    users = history.users
    later = history.matrix.indptr[1:][users] - 1 - np.arange(len(users))
    kept = later < np.take(_SHORT_HISTORIES, users % len(_SHORT_HISTORIES))
    furthest = np.argmax([history.has(each) for each in range(len(TYPES))], 0)
    types = furthest[in_time_order][kept] if history.has_types else None
    short = as_fresh(users[kept], history.matrix.indices[in_time_order][kept], history.matrix.shape, types)
    barred = holdout.users().hidden
    return replace(holdout, history=short, barred=barred, degree=short.sizes, are_new=True)


def _choose_weight(search: FitSearch, config: Config, as_they_are: Validator) -> float:
    """The validation users count as they are, and once more with short histories, which are what the weight is for."""
    short = replace(as_they_are, holdout=_with_short_histories(as_they_are.holdout))

    def model(weight: float) -> Model:
        return search.model(config.without_ranker().changed({"blend.attributes": weight}), search.winners_embeddings)

    users = short.holdout.users(without := model(0))
    scores = without.lists(users, short.k, short.items).scores
    unit = float((scores[:, 0] - scores[:, -1]).nan_to_num(0, 0, 0).mean())
    weights = [float(f"{size * unit:.3g}") for size in _SIZES]
    results = {weight: as_they_are(each := model(weight)) + short(each, users.vectors) for weight in weights}
    return clear_best(results)


def choose_attribute_settings(search: FitSearch) -> StageResult:
    if search.dataset.attributes is None:
        return StageResult(attributes=whole(search.config))
    config, verdict = _choose_ridge(search, search.config)
    if "attributes" not in search.fixed:
        config = config.changed({"blend.attributes": _choose_weight(search, config, search.on_a_sample)})
        new_only = config.blend.shared.new_only
        of_new = search.on_a_sample.of_new_items()
        if new_only and of_new.holdout.size and "new_only" not in search.fixed:  # whose scores have another scale
            weight = _choose_weight(search, config.changed(in_blend(new_only)), of_new)
            config = config.changed({"blend.new_only": new_only | {"attributes": weight}})
    log.info("Users' attributes get %s", shown(config.settings(), search.config.settings()) or "no weight")
    return (
        StageResult(attributes=whole(config), new_users=verdict) if verdict else StageResult(attributes=whole(config))
    )
