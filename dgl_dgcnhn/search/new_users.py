"""Chooses how users are scored from their attributes: on some that are held out whole, and on short histories."""

import logging
from dataclasses import replace

import numpy as np
import torch

from dgl_dgcnhn.common.hashing import Stream, groups_of
from dgl_dgcnhn.config import Settings, make_blend
from dgl_dgcnhn.evaluation.compare import Result, against
from dgl_dgcnhn.evaluation.holdout import Holdout
from dgl_dgcnhn.evaluation.next_event import as_fresh
from dgl_dgcnhn.evaluation.validator import Validator, clear_best
from dgl_dgcnhn.recommend.blend import Blend, learn_items
from dgl_dgcnhn.search.fit_search import FEWEST_USERS, FitSearch, in_blend
from dgl_dgcnhn.search.stages import shown
from dgl_dgcnhn.store.pairs import AGES, Pairs
from dgl_dgcnhn.terms.log import TrainingLog

log = logging.getLogger(__name__)

_RIDGES = (2.0, 8.0, 32.0, 128.0, 512.0, 1e6)  # under the last, attributes change nothing
_SIZES = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0)  # of the weight, over what lies between a list's first and last score
_SHORT_HISTORIES = (1, 2, 4, 8)


def _choose_ridge(search: FitSearch, best: Settings) -> Settings:
    """A fifth of the users chooses it, and another fifth gives the verdict. No regression learns from either."""
    pairs = search.log.pairs
    assert search.dataset.attributes is not None
    attributes = search.dataset.attributes.rows
    fifth = groups_of(np.arange(len(pairs.sizes)), 5, Stream.HELD_OUT_USERS)
    fifth[np.diff(attributes.indptr) == 0] = 4
    others = TrainingLog(pairs.where(fifth[pairs.users] > 1), search.log.world, attributes=attributes)

    tokens = {"attribute_tokens": dict(search.config(best).blend)["attribute_tokens"]}

    def validator(number: int) -> Validator:
        truth = pairs.where(fifth[pairs.users] == number).matrix
        k = search.validator.k
        holdout = Holdout.of(others.world, [k], Pairs.none(truth.shape), truth, attributes=attributes)
        return Validator(holdout.sampled(search.most_users), search.metrics, k)

    def blend(ridge: float, log: TrainingLog = others) -> Blend:
        settings = make_blend({"embeddings": 0, "popularity": 1, "attribute_ridge": ridge} | tokens)
        return Blend(settings, learn_items(log, settings))

    chooses = validator(0)
    judges = validator(1)
    if min(chooses.holdout.size, judges.holdout.size) < FEWEST_USERS:
        log.warning("Warning: too few users have attributes to hold some out, so the default settings score them.")
        return {}
    ridges = [search.fixed["attribute_ridge"]] if "attribute_ridge" in search.fixed else _RIDGES
    ridge = max(reversed(ridges), key=lambda ridge: chooses(blend(ridge)).mean())
    ours, popular = (
        Result.of(judges.holdout, judges.holdout.rank(each), judges.k)
        for each in (blend(ridge), blend(ridge, replace(others, attributes=None)))
    )
    search.plan.new_users = against(ours, popular, "the most popular items", judges.k)
    return {"attribute_ridge": ridge}


def _with_short_histories(holdout: Holdout) -> Holdout:
    """Returns the same users as if they were new, and had only had their latest few items."""
    history = holdout.history
    ties = np.random.default_rng(0).random(history.matrix.nnz)
    in_turn = np.lexsort((ties, -history.mark(AGES), history.users))
    users = history.users
    later = history.matrix.indptr[1:][users] - 1 - np.arange(len(users))
    kept = later < np.take(_SHORT_HISTORIES, users % len(_SHORT_HISTORIES))
    short = as_fresh(users[kept], history.matrix.indices[in_turn][kept], history.matrix.shape)
    barred = holdout.users().hidden
    return replace(holdout, history=short, barred=barred, degree=short.sizes, are_new=True)


def _choose_weight(search: FitSearch, settings: Settings) -> Settings:
    """The validation users count as they are, and once more with short histories, which are what the weight is for."""
    config = search.config(settings)
    whole = search.on_a_sample
    short = replace(whole, holdout=_with_short_histories(whole.holdout))
    vectors: list[torch.Tensor] = []
    for validator in (whole, short):
        if (found := search.winners_vectors(config, validator.holdout)) is None:
            return {}
        vectors.append(found[0])
    assert found is not None
    blend = search.blend_of(config, "train", found[1])
    scores = blend.changed(attributes=0).lists(short.holdout.users(vectors[1]), whole.k).scores
    unit = float((scores[:, 0] - scores[:, -1]).nan_to_num(0, 0, 0).mean())

    def results(weight: float) -> np.ndarray:
        changed = blend.changed(attributes=weight)
        return whole(changed, vectors[0]) + short(changed, vectors[1])

    weights = [float(f"{size * unit:.3g}") for size in _SIZES]
    return {"attributes": clear_best({weight: results(weight) for weight in weights})}


def choose_attribute_settings(search: FitSearch) -> Settings:
    if search.dataset.attributes is None:
        return {}
    best = search.plan.best or {}
    chosen = in_blend(_choose_ridge(search, best))
    if "attributes" not in search.fixed:
        chosen |= in_blend(_choose_weight(search, best | chosen))
    log.info("Users' attributes get %s", shown(chosen))
    return chosen
