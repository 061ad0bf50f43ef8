"""The stage of a `fit` that finds out whether the order of events helps, and if so trains the encoder."""

import logging
import math
import time

import numpy as np

from dgl_dgcnhn.config import Config, Settings
from dgl_dgcnhn.evaluation.validator import clearly_better
from dgl_dgcnhn.recommend.blend import Blend
from dgl_dgcnhn.search.fit_search import WEIGHT_NAMES, FitSearch, in_blend
from dgl_dgcnhn.search.stages import shown
from dgl_dgcnhn.search.weights import choose_weights
from dgl_dgcnhn.terms.log import Context

log = logging.getLogger(__name__)

_LEAST_GAIN = 0.03  # by the followers, for an encoder to be tried
_CLEAR = 2  # standard errors
_FEW_EVENTS = 100  # of an item
_MOST_EPOCHS = 24
_FEWEST_EPOCHS = 0.5
# Of the time that is free, the encoder gets this share and the followers' gain, up to the most.
_LEAST_SHARE = 0.4
_MOST_SHARE = 0.8


def _results(search: FitSearch, blend: Blend, *without: str) -> np.ndarray:
    """Returns each validation user's result under the best weights for the terms that need no graph."""
    scorers = {name: scorer for name, scorer in search.weighed(blend).items() if name not in without}
    weights = choose_weights(scorers, search.fixed, search.validator, None, search.log.has_times)
    return search.validator(blend.changed(**dict.fromkeys(WEIGHT_NAMES, 0) | weights))


def _config(search: FitSearch, settings: Settings) -> Config:
    return search.config(in_blend(settings | {"sequence": 1}))


def _guess(search: FitSearch, share: float) -> Settings:
    """Returns the encoder's settings, with as many epochs as that share of the time has room for.

    Items with few events need more dropout, and so does a wider encoder, which pays only if it can train in full.
    """
    is_sparse = search.log.pairs.in_order.nnz / np.count_nonzero(search.log.degree) < _FEW_EVENTS
    narrow = {"sequence_dropout": 0.4 if is_sparse else 0.1, "sequence_epochs": _MOST_EPOCHS}
    wide = narrow | {"sequence_dropout": 0.6 if is_sparse else 0.2, "sequence_dim": 128, "sequence_lr": 0.003}
    settings = narrow
    if search.budget.seconds < math.inf and "sequence_epochs" not in search.fixed:
        seconds = share * (search.budget.left - search.least_seconds()) / (1 + 2 * Context.further)
        for guess in (wide, narrow):
            epochs = seconds / max(search.runner.encoder_epoch_seconds(_config(search, guess)), 1e-3)
            settings = guess | {"sequence_epochs": round(min(epochs, _MOST_EPOCHS), 1)}
            if epochs >= _MOST_EPOCHS:
                break
    return {key: value for key, value in settings.items() if key not in search.fixed}


def try_the_encoder(search: FitSearch) -> Settings:
    """Returns the `blend.*` settings, without the prefix, of an encoder that helps. It stores its tables."""
    is_asked_for = search.fixed.get("sequence")
    if search.log.pairs.order is None or is_asked_for == 0:
        return {}
    unordered = _results(search, search.terms.changed(history_recency=1.0), "followers")
    ordered = _results(search, search.terms)
    gain = ordered.mean() / max(unordered.mean(), 1e-9) - 1
    helps = gain >= _LEAST_GAIN and clearly_better(ordered, unordered, _CLEAR)
    log.info(f"The order of events changes the score by {gain:+.1%}{'' if helps else ', which is too little'}.")
    if not (helps or is_asked_for):
        return {}
    settings = _guess(search, min(_LEAST_SHARE + max(gain, 0), _MOST_SHARE))
    if settings.get("sequence_epochs", math.inf) < _FEWEST_EPOCHS:
        if not is_asked_for:
            search.note("There is no time to train an encoder. Raise --minutes to have one.")
            return {}
        settings["sequence_epochs"] = _FEWEST_EPOCHS

    start = time.perf_counter()
    tables = search.runner.train_terms(_config(search, settings), {})
    seconds = time.perf_counter() - start
    terms = search.terms.with_tables(tables).changed(**settings)
    with_encoder = _results(search, terms)
    log.info(
        f"The encoder takes the score from {ordered.mean():.4f} to {with_encoder.mean():.4f} in {seconds:.0f} s with "
        + shown(in_blend(settings))
    )
    if not (is_asked_for or clearly_better(with_encoder, ordered)):
        log.info("It is left out, since that is no clear gain.")
        return {}
    search.folder.write_tables("train", tables)
    search.plan.costs.going_on = Context.further * seconds
    search.terms = terms
    return settings
