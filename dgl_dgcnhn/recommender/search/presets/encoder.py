"""The stage of a `fit` that finds out whether the order of events helps, and if so trains the encoder."""

import logging
import math
import time

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.evaluation.compare import clearly_better
from dgl_dgcnhn.recommender.records.search import StageResult
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.stages import shown, whole
from dgl_dgcnhn.recommender.settings import Config, in_blend
from dgl_dgcnhn.recommender.terms.log import Context

log = logging.getLogger(__name__)

_LEAST_GAIN = 0.03  # by the followers, for an encoder to be tried
_CLEAR = 2  # standard errors
_FEW_EVENTS = 100  # of an item
_MOST_EPOCHS = 24
_FEWEST_EPOCHS = 0.5
_ON = {"sequence": 1}
_WIDE = {"sequence_dim": 128, "sequence_lr": 0.003}
# Of the time that is free, the encoder gets this share and the followers' gain, up to the most.
_LEAST_SHARE = 0.4
_MOST_SHARE = 0.8
_SCORINGS = 6  # twice as many as this stage makes
_NO_TIME = "There is no time to train an encoder. Raise --minutes to have one."


def _results(search: FitSearch, config: Config) -> np.ndarray:
    """Returns each validation user's result under the best weights for the terms that need no graph."""
    return search.validator(search.model(search.with_best_weights(config, None, search.validator), None))


def _config(search: FitSearch, settings: Settings) -> Config:
    return search.changed(search.config, in_blend(settings | _ON))


def _free_seconds(search: FitSearch) -> float:
    return search.budget.left - search.forecast.cheapest_model()


def _guess(search: FitSearch, share: float) -> Settings:
    """Returns the encoder's settings, with as many epochs as that share of the time has room for.

    Items with few events need more dropout, and so does a wider encoder, which pays only if it can train in full.
    """
    is_sparse = search.log.pairs.in_order.nnz / np.count_nonzero(search.log.degree) < _FEW_EVENTS
    narrow = {"sequence_dropout": 0.4 if is_sparse else 0.1, "sequence_epochs": _MOST_EPOCHS}
    wide = narrow | {"sequence_dropout": 0.6 if is_sparse else 0.2} | _WIDE
    settings = narrow
    if search.budget.seconds < math.inf and "sequence_epochs" not in search.fixed:
        seconds = share * _free_seconds(search) / (1 + 2 * Context.fine_tuning)
        for guess in (wide, narrow):
            epochs = seconds / max(search.runner.term_epoch_seconds(_config(search, guess)), 1e-3)
            settings = guess | {"sequence_epochs": round(min(epochs, _MOST_EPOCHS), 1)}
            if epochs >= _MOST_EPOCHS:
                break
    return {key: value for key, value in settings.items() if key not in search.fixed}


def try_the_encoder(search: FitSearch) -> StageResult:
    """Turns on an encoder that helps, and stores its tables."""
    without = StageResult(encoder=whole(search.config))
    is_asked_for = search.fixed.get("sequence")
    if search.log.pairs.order is None or is_asked_for == 0:
        return without
    if _free_seconds(search) < _SCORINGS * search.plan.costs.around_a_trial and not is_asked_for:
        search.note(_NO_TIME)
        return without
    all_terms = search.with_all_terms(search.config)
    unordered = _results(search, all_terms.changed({"blend.history_recency": 1.0, "blend.followers": 0}))
    ordered = _results(search, all_terms)
    gain = ordered.mean() / max(unordered.mean(), 1e-9) - 1
    helps = gain >= _LEAST_GAIN and clearly_better(ordered, unordered, _CLEAR)
    log.info(f"The order of events changes the score by {gain:+.1%}{'' if helps else ', which is too little'}.")
    if not (helps or is_asked_for):
        return without
    search.load_training_data()
    try:
        search.runner.check_memory(search.changed(search.config_at(search.space.cheapest), in_blend(_WIDE | _ON)))
    except UserError:
        if is_asked_for:
            raise
        search.note("There is too little memory to train an encoder.")
        return without
    settings = _guess(search, min(_LEAST_SHARE + max(gain, 0), _MOST_SHARE))
    if settings.get("sequence_epochs", math.inf) < _FEWEST_EPOCHS:
        if not is_asked_for:
            search.note(_NO_TIME)
            return without
        settings["sequence_epochs"] = _FEWEST_EPOCHS

    start = time.perf_counter()
    config = _config(search, settings)
    search.folder.write_tables("train", search.runner.train_terms(config, {}))
    seconds = time.perf_counter() - start
    with_encoder = _results(search, search.with_all_terms(config))
    log.info(
        f"The encoder takes the score from {ordered.mean():.4f} to {with_encoder.mean():.4f} in {seconds:.0f} s with "
        + shown(in_blend(settings))
    )
    if not (is_asked_for or clearly_better(with_encoder, ordered)):
        log.info("It is left out, since that is no clear gain.")
        search.folder.write_tables("train", {})
        return without
    search.plan.costs.fine_tuning = Context.fine_tuning * seconds
    return StageResult(encoder=whole(config))
