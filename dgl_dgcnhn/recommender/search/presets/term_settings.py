"""The stages of a `fit` that need no training: the baselines, and the terms' own settings."""

import logging
from typing import Any

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.evaluation.compare import clear_best
from dgl_dgcnhn.recommender.records.search import StageResult
from dgl_dgcnhn.recommender.search.fit_search import WEIGHT_NAMES, FitSearch, without_weights
from dgl_dgcnhn.recommender.search.memory import ease_bytes, has_room
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.search.stages import shown, whole
from dgl_dgcnhn.recommender.settings import Config, in_blend
from dgl_dgcnhn.recommender.terms.blend import TERMS, Blend
from dgl_dgcnhn.recommender.terms.ease import solving_seconds
from dgl_dgcnhn.recommender.terms.term import Term, Tuning

log = logging.getLogger(__name__)

_MOST_TRIALS = 16  # for each baseline, and for each term
# Their shares of the time that is left.
_OF_A_BASELINE = 0.05
_OF_A_TERM = 0.1
# How a user's items count. The first value is off.
_HISTORY = {
    "history_half_life": (None, 0.8, 0.4, 0.2, 0.1, 0.05),
    "history_recency": (1.0, 0.97, 0.9),
    "strength": (0.0, 0.125, 0.25, 0.5, 1.0),
}


def tune_baselines(search: FitSearch) -> StageResult:
    whole_log = search.whole
    shape = whole_log.dataset.train.shape
    names = baselines.available(whole_log.log, search.dataset.repeats)
    if baselines.EASE not in names:
        search.note("EASE is left out: the log has too many users and items for it.")
    elif solving_seconds(shape) > min(whole_log.budget.left / 12, search.budget.left / 4):
        search.note("EASE is left out: it would take too much of the time. Raise --minutes to have it.")
        names.remove(baselines.EASE)
    elif not has_room(ease_bytes(shape)):
        search.note("EASE is left out: it would take too much memory.")
        names.remove(baselines.EASE)
    share = _OF_A_BASELINE * search.tuning_time
    found = baselines.tune_all(names, search.log, search.on_a_sample, lambda: search.budget.share(share, _MOST_TRIALS))
    search.plan.costs.baselines = sum(each.seconds for each in found.values())
    log.info("Baselines: %s.", ", ".join(f"{name} {each.score:.4f}" for name, each in found.items()))
    scores = {name: each.score for name, each in found.items()}
    return StageResult(baselines={name: each.settings for name, each in found.items()}, baseline_scores=scores)


def keeps(settings: Settings, fixed: Settings) -> bool:
    """Returns whether a blend has all of the `fixed` settings."""
    return Blend.of(settings).settings().items() >= fixed.items()


def _beside_the_others(search: FitSearch, weight: str, settings: Settings) -> float:
    """Returns a term's score beside the other cheap ones, which may make up for what it lacks alone."""
    cheap = {term.weights[0]: 0 for term in TERMS if term.tuning or term.needs == "item_features"}
    config = search.with_all_terms(search.config).changed(in_blend(settings | cheap | {weight: 1}))
    return float(
        search.on_a_sample(
            search.model(search.with_best_weights(config, None, search.on_a_sample, {weight: 1.0}), None)
        ).mean()
    )


def _tune_term(search: FitSearch, term: type[Term[Any]], tuning: Tuning, shared: Settings) -> Settings:
    """Returns the settings with which the term does best alone, or those of a better baseline of that term."""
    results = search.plan.results
    weight = term.weights[0]
    fixed = without_weights(search.fixed)
    axes = {key: axis for key, axis in tuning.axes.items() if key not in fixed}
    for name, settings in results["baselines"].items():
        if baselines.BASELINES[name].axes is tuning.axes and not fixed.keys() & tuning.start:  # it is this very term
            return {key: settings[key] for key in tuning.start}
    alone = Tuning({"embeddings": 0.0, weight: 1.0} | tuning.start | fixed, axes)
    go_on = search.budget.share(_OF_A_TERM * search.tuning_time, _MOST_TRIALS)
    best = baselines.tune(alone, search.log, search.on_a_sample, go_on)
    better = [
        settings
        for name, settings in results["baselines"].items()
        if settings.get(weight) == 1 and results["baseline_scores"][name] > best.score and keeps(settings, fixed)
    ]
    rivals = [without_weights(each) | shared for each in (best.settings, *better)]
    found = max(rivals, key=lambda settings: _beside_the_others(search, weight, settings)) if better else rivals[0]
    log.info("For blend.%s: %s", weight, shown(in_blend(found)))
    return found


def _tune_history(search: FitSearch, config: Config) -> Config:
    """Returns it with how much a user's items count, by their age and their strength, as suits the neighbour score."""
    if search.fixed.get("neighbours") == 0:
        return config
    known = {
        "history_half_life": search.log.has_times,
        "history_recency": search.log.pairs.order is not None,
        "strength": search.space.has_strengths,
    }
    alone = dict.fromkeys(WEIGHT_NAMES, 0) | {"neighbours": 1, "new_only": None}
    go_on = search.budget.share(_OF_A_TERM, len(_HISTORY))
    for turn, (key, values) in enumerate(_HISTORY.items()):
        if known[key] and key not in search.fixed and go_on(turn):
            models = ((x, search.model(config.changed(in_blend(alone | {key: x})), None)) for x in values)
            best = clear_best({x: search.on_a_sample(model) for x, model in models})
            config = config.changed({f"blend.{key}": best})
            log.info("In a user's history, blend.%s %s.", key, "adds nothing" if best == values[0] else f"is {best}")
    return config


def tune_terms(search: FitSearch) -> StageResult:
    """Chooses the `blend.*` settings that are no weights."""
    tuned = search.plan.results["baselines"]
    shared = baselines.cold_settings(tuned, search.plan.results["baseline_scores"])
    for name in (name for name in (baselines.OWN, baselines.OPEN) if name in tuned):
        shared["own_half_life"] = tuned[name]["own_half_life"]
    found = dict(shared)
    for term in TERMS:
        if term.tuning and search.log.provides(term.needs) and search.fixed.get(term.weights[0]) != 0:
            found |= _tune_term(search, term, term.tuning, shared)
    config = search.changed(search.config, in_blend(found))
    search.fit_terms(config)
    return StageResult(terms=whole(_tune_history(search, config)))
