"""The search of `fit`: choose on validation data, and then test once."""

import logging
from dataclasses import replace

import numpy as np

from dgl_dgcnhn.recommender.evaluation.compare import Result, compare, tested, untested
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan, StageResult
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import FEWEST_USERS, keeps_links
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.search.presets.encoder import try_the_encoder
from dgl_dgcnhn.recommender.search.presets.new_items import add_new_item_settings
from dgl_dgcnhn.recommender.search.presets.new_users import choose_attribute_settings
from dgl_dgcnhn.recommender.search.presets.sample import SampleSearch, carry_the_terms, search_a_sample
from dgl_dgcnhn.recommender.search.presets.term_settings import tune_baselines, tune_terms
from dgl_dgcnhn.recommender.search.presets.trials import first_guess, run_trials, take_the_best
from dgl_dgcnhn.recommender.search.ranker import keep_the_tests_examples, learn_from_both_cuts, try_the_ranker
from dgl_dgcnhn.recommender.search.stages import Stage, whole
from dgl_dgcnhn.recommender.settings import Config, in_blend
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.log import Context, TrainingLog
from dgl_dgcnhn.recommender.terms.term import Tables
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start
from dgl_dgcnhn.trainer.training.trainer import fine_tuning

log = logging.getLogger(__name__)

_CHANGED = 0.25
_CARRYING = Stage("terms", carry_the_terms)
_UNVALIDATED_WEIGHTS = {"embeddings": 1.0, "neighbours": 10.0}


def _first_stages(search: FitSearch) -> list[Stage]:
    """Returns those that tune the baselines and the terms: on a sample, if there is one with users to validate on."""
    if search.plan.sample_pairs and "baselines" not in search.plan.results:
        samples = [SampleSearch(search)]
        if samples[0].can_validate:
            # The list lets go of the sample once it is searched.
            return [Stage("baselines", lambda _: search_a_sample(search, samples.pop())), _CARRYING]
        search.plan.sample_pairs = 0
    if search.plan.sample_pairs:
        return [_CARRYING]
    return [Stage("baselines", tune_baselines), Stage("terms", tune_terms)]


def search_and_test(search: FitSearch) -> Plan:
    if "chosen" not in search.plan.results:
        _say_how_it_chooses(search)
    if not search.can_validate:
        search.plan.sample_pairs = 0
        return search.run([Stage("chosen", _take_the_guesses), Stage("tested", _test_once)])
    stages = [
        *_first_stages(search),
        Stage("encoder", try_the_encoder),
        Stage("start", first_guess),
        Stage("winner", run_trials),
        Stage("best", take_the_best),
        Stage("attributes", choose_attribute_settings),
        Stage("chosen", add_new_item_settings),
        Stage("ranker", try_the_ranker),
        Stage("tested", _test_once),
        Stage("final_ranker", learn_from_both_cuts),
        Stage("last_refit", lambda _: StageResult(last_refit=search.refit_share(search.forecast.last_refit))),
    ]
    return search.run(stages)


def refit_start(folder: FitFolder, plan: Plan, share: float, *names: str) -> Location | None:
    """Returns the embeddings that a shortened refit starts from: those of one of these names, or else the winner's."""
    if share == 1:
        return None
    paths = [*map(folder.embeddings, names), folder.embeddings(plan.results["winner"])]
    return next((path for path in paths if path.exists()), None)


def changed_items(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Returns, from two counts of their users, a mask of the items whose neighbours a refit solves for again."""
    return after > (1 + _CHANGED) * before


def _links(config: Config, model: Model) -> Tables:
    """Returns those of its tables that a refit can keep, and that no training changes."""
    names = {name for term in config.blend.terms if term.warm_starts and not term.trains for name in term.stores}
    return {name: table for name, table in model.items.learned.items() if name in names}


def _say_how_it_chooses(search: FitSearch) -> None:
    users = search.validator.holdout.size
    if search.can_validate:
        whose = "later sessions, each for its last item from those before it" if search.of_sessions else "users"
        log.info(f"A validation score is the mean of {' and '.join(search.metrics)} over {users:,} {whose}.")
    elif search.config.data.validation:
        log.warning(
            f"This log is too small to validate on: {users} users can have items held out, and {FEWEST_USERS} are "
            "needed. The model comes from the starting guesses."
        )
    else:
        log.info("With data.validation=0 nothing is searched: the stated settings and the starting guesses are used.")


def _take_the_guesses(search: FitSearch) -> StageResult:
    of_terms = {key: value for term in TERMS if term.tuning for key, value in term.tuning.start.items()}
    guesses = search.space.settings(first_guess(search)["start"]) | in_blend(of_terms | _UNVALIDATED_WEIGHTS)
    config = search.changed(search.config, guesses)
    search.announce_memory(config)
    return StageResult(chosen=whole(config))


def _known_log(search: FitSearch) -> TrainingLog:
    """Returns the log of the train and validation data, with any links that it keeps. The search lets go of its own."""
    known = search.log_of(search.known)
    if keeps_links(search.plan):
        links = _links(search.config, search.model(search.config.without_ranker(), None))
        known = replace(known, context=Context(learned=links, stale=changed_items(search.log.degree, known.degree)))
    search.log.fitted.clear()
    vars(search).pop("winners_embeddings", None)
    return known


def _test_once(search: FitSearch) -> StageResult:
    """Tests the chosen settings and the baselines, refitted on train and validation data."""
    results = search.plan.results
    holdout = search.test
    found = untested()
    if holdout.size >= FEWEST_USERS:
        log.info("Refitting on train and validation data, to score the winner and the baselines once on test data.")
        if holdout.size < search.all_of_the_test.size:
            log.info(f"The test ranks all items for a fixed sample of {holdout.size:,} users.")
        config = search.config
        known = _known_log(search)
        search.runner.load(search.known, config)
        search.folder.write_tables("known", search.runner.train_terms(config, search.folder.tables("train")))
        share = search.refit_share(search.forecast.refits)
        earlier = refit_start(search.folder, search.plan, share)
        embeddings = search.train(
            config, Start(fine_tuning(share), embeddings=earlier) if earlier else FROM_SCRATCH, "known"
        )
        search.runner.unload()
        model = search.model(config, embeddings, known, "known")
        if keeps_links(search.plan):
            search.folder.write_links(_links(config, model), known.degree)
        outcome = holdout.rank(model)
        k = config.eval.monitor_k
        ours = Result.of(holdout, outcome, k).with_new_only(holdout, model, k)
        found = tested(holdout, outcome, model.items.successes)
        if results.get("ranker_verdict", {"kept": False})["kept"]:
            keep_the_tests_examples(search, search.model(config.without_ranker(), embeddings, known, "known"))
        del embeddings, model  # before the baselines are fitted
        known = replace(known, context=Context())

        usual = {name: baselines.BASELINES[name].start for name in baselines.available(known, holdout.repeats)}
        rivals = baselines.rivals(known, results.get("baselines", usual))
        (found["comparison"],) = compare([ours], rivals, holdout, k)
    else:
        log.info(f"There is no verdict, since fewer than {FEWEST_USERS} users have test items.")
    if "new_items" in results:
        found["new_items"] = results["new_items"]
    if "new_users" in results:
        found["new_users"] = results["new_users"]
    if "ranker_verdict" in results:
        found["ranker"] = results["ranker_verdict"]
    return StageResult(tested=found)
