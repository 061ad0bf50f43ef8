"""The stages of a `fit` that need no training: the baselines, and the terms' own settings."""

import logging
from dataclasses import replace

from dgl_dgcnhn.config import Settings, make_blend
from dgl_dgcnhn.evaluation import baselines
from dgl_dgcnhn.evaluation.validator import clear_best
from dgl_dgcnhn.recommend.blend import Blend
from dgl_dgcnhn.search.fit_search import WEIGHT_NAMES, FitSearch, in_blend, without_weights
from dgl_dgcnhn.search.stages import shown
from dgl_dgcnhn.search.weights import choose_weights
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.ease import solving_seconds
from dgl_dgcnhn.terms.term import Term, Tuning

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


def tune_baselines(search: FitSearch) -> dict[str, Settings]:
    names = baselines.available(search.log, search.dataset.repeats)
    if baselines.EASE not in names:
        search.note("EASE is left out: the log has too many users and items for it.")
    elif solving_seconds(search.dataset.train.shape) > search.budget.left / 12:
        search.note("EASE is left out: it would take too much of the time. Raise --minutes to have it.")
        names.remove(baselines.EASE)
    found = baselines.tune_all(
        names, search.log.remembering(), search.on_a_sample, lambda: search.budget.share(_OF_A_BASELINE, _MOST_TRIALS)
    )
    search.plan.baseline_scores = {name: each.score for name, each in found.items()}
    search.plan.costs.baselines = sum(each.seconds for each in found.values())
    log.info("Baselines: %s.", ", ".join(f"{name} {each.score:.4f}" for name, each in found.items()))
    return {name: each.settings for name, each in found.items()}


def keeps(settings: Settings, fixed: Settings) -> bool:
    """Returns whether a blend has all of the `fixed` settings."""
    return dict(make_blend(settings)).items() >= fixed.items()


def _beside_the_others(search: FitSearch, weight: str, settings: Settings) -> float:
    """Returns a term's score beside the other cheap ones, which may make up for what it lacks alone."""
    blend = Blend.learn(
        search.log, make_blend(settings | {"embeddings": 0, weight: 1, "repeats": search.dataset.repeats})
    )
    blend = replace(blend, items=replace(blend.items, features=None))
    weights = choose_weights(blend.scorers, {weight: 1.0}, search.on_a_sample, None, search.log.has_times)
    return float(search.on_a_sample(blend.changed(**weights)).mean())


def _tune_term(search: FitSearch, term: Term, tuning: Tuning, shared: Settings) -> Settings:
    """Returns the settings with which the term does best alone, or those of a better baseline of that term."""
    plan = search.plan
    weight = term.weights[0]
    fixed = without_weights(search.fixed)
    axes = {key: axis for key, axis in tuning.axes.items() if key not in fixed}
    for name, settings in (plan.baselines or {}).items():
        if baselines.BASELINES[name].axes is tuning.axes and not fixed.keys() & tuning.start:  # it is this very term
            return {key: settings[key] for key in tuning.start}
    alone = Tuning({"embeddings": 0.0, weight: 1.0} | tuning.start | fixed, axes)
    best = baselines.tune(
        alone, search.log.remembering(), search.on_a_sample, search.budget.share(_OF_A_TERM, _MOST_TRIALS)
    )
    better = [
        settings
        for name, settings in (plan.baselines or {}).items()
        if settings.get(weight) == 1 and plan.baseline_scores[name] > best.score and keeps(settings, fixed)
    ]
    rivals = [without_weights(each) | shared for each in (best.settings, *better)]
    found = max(rivals, key=lambda settings: _beside_the_others(search, weight, settings)) if better else rivals[0]
    log.info("For blend.%s: %s", weight, shown(in_blend(found)))
    return found


def _tune_history(search: FitSearch) -> Settings:
    """Returns how much a user's items count in the neighbour score, by their age and their strength."""
    chosen: Settings = {key: values[0] for key, values in _HISTORY.items()}
    if "neighbours" not in search.terms.scorers:
        return chosen
    known = {
        "history_half_life": search.log.has_times,
        "history_recency": search.log.pairs.order is not None,
        "strength": search.space.has_strengths,
    }
    alone = search.terms.changed(**dict.fromkeys(WEIGHT_NAMES, 0) | {"neighbours": 1})
    go_on = search.budget.share(_OF_A_TERM, len(_HISTORY))
    for turn, (key, values) in enumerate(_HISTORY.items()):
        if known[key] and key not in search.fixed and go_on(turn):
            others = chosen | without_weights(search.fixed)
            chosen[key] = clear_best({x: search.on_a_sample(alone.changed(**others | {key: x})) for x in values})
            log.info(
                "In a user's history, blend.%s %s.",
                key,
                "adds nothing" if chosen[key] == values[0] else f"is {chosen[key]}",
            )
    return chosen


def tune_terms(search: FitSearch) -> Settings:
    """Returns the `blend.*` settings that are no weights, without the prefix."""
    plan = search.plan
    assert plan.baselines is not None
    shared = baselines.cold_settings(plan.baselines, plan.baseline_scores)
    if baselines.OWN in plan.baselines:
        shared["own_half_life"] = plan.baselines[baselines.OWN]["own_half_life"]
    found = dict(shared)
    for term in TERMS:
        has_its_data = search.log.pairs.order is not None or not term.needs_order
        if term.tuning and has_its_data and search.fixed.get(term.weights[0]) != 0:
            found |= _tune_term(search, term, term.tuning, shared)
    search.terms = search.learn_terms(found)
    history = _tune_history(search)
    search.terms = search.terms.changed(**history | without_weights(search.fixed))
    return found | history
