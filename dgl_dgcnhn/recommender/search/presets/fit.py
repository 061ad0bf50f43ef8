"""The search of `fit`: choose on validation data, and then test once."""

import logging
from pathlib import Path

from dgl_dgcnhn.recommender.evaluation.compare import Result, compare, tested, untested
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan, StageResult
from dgl_dgcnhn.recommender.search.fit_search import FEWEST_USERS, REFIT_SHARE, FitSearch
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.search.presets.encoder import try_the_encoder
from dgl_dgcnhn.recommender.search.presets.new_items import add_new_item_settings
from dgl_dgcnhn.recommender.search.presets.new_users import choose_attribute_settings
from dgl_dgcnhn.recommender.search.presets.term_settings import tune_baselines, tune_terms
from dgl_dgcnhn.recommender.search.presets.trials import first_guess, run_trials, take_the_best
from dgl_dgcnhn.recommender.search.ranker import keep_the_tests_examples, learn_from_both_cuts, try_the_ranker
from dgl_dgcnhn.recommender.search.stages import Stage, whole
from dgl_dgcnhn.recommender.settings import in_blend
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.job import FROM_SCRATCH, Start
from dgl_dgcnhn.trainer.training.trainer import fine_tuning

log = logging.getLogger(__name__)

_UNVALIDATED_WEIGHTS = {"embeddings": 1.0, "neighbours": 10.0}


def search_and_test(search: FitSearch) -> Plan:
    stages = [
        Stage("baselines", tune_baselines),
        Stage("terms", tune_terms),
        Stage("encoder", try_the_encoder),
        Stage("start", first_guess),
        Stage("winner", run_trials),
        Stage("best", take_the_best),
        Stage("attributes", choose_attribute_settings),
        Stage("chosen", add_new_item_settings),
        Stage("ranker", try_the_ranker),
        Stage("tested", _test_once),
        Stage("final_ranker", learn_from_both_cuts),
    ]
    without_validation = [
        Stage("chosen", _take_the_guesses),
        Stage("tested", _test_once),
    ]
    if "chosen" not in search.plan.results:
        _say_how_it_chooses(search)
        search.load_training_data()
    return search.run(stages if search.can_validate else without_validation)


def refit_start(folder: FitFolder, plan: Plan, *names: str) -> Path | None:
    """Returns the embeddings that a refit starts from: those of one of these names, or else the winner's."""
    if not plan.results.get("warm_refits"):
        return None
    paths = [*map(folder.embeddings, names), folder.embeddings(plan.results["winner"])]
    return next(filter(Path.exists, paths), None)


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
    return StageResult(chosen=whole(search.changed(search.config, guesses)))


def _test_once(search: FitSearch) -> StageResult:
    """Tests the chosen settings and the baselines, refitted on train and validation data."""
    results = search.plan.results
    holdout = search.test
    found = untested()
    if search.can_test:
        log.info("Refitting on train and validation data, to score the winner and the baselines once on test data.")
        if holdout.size < search.test_users:
            log.info(f"The test ranks all items for a fixed sample of {holdout.size:,} users.")
        search.log.fitted.clear()
        vars(search).pop("winners_embeddings", None)
        config = search.config
        search.runner.load(search.known, config)
        search.folder.write_tables("known", search.runner.train_terms(config, search.folder.tables("train")))
        earlier = refit_start(search.folder, search.plan)
        start = Start(fine_tuning(REFIT_SHARE), embeddings=earlier) if earlier else FROM_SCRATCH
        embeddings = search.train(config, start, "known")
        known = TrainingLog.of(search.known, search.device)
        outcome = holdout.rank(search.model(config, embeddings, known, "known"))
        if results.get("ranker_verdict", {"kept": False})["kept"]:
            keep_the_tests_examples(search, search.model(config.without_ranker(), embeddings, known, "known"))
        del embeddings  # before the baselines are fitted
        known.fitted.clear()
        found = tested(holdout, outcome, known.degree)

        usual = {name: baselines.BASELINES[name].start for name in baselines.available(known, holdout.repeats)}
        rivals = baselines.rivals(known, results.get("baselines", usual))
        k = config.eval.monitor_k
        (found["comparison"],) = compare([Result.of(holdout, outcome, k)], rivals, holdout, k)
    else:
        log.info(f"There is no verdict, since fewer than {FEWEST_USERS} users have test items.")
    if "new_items" in results:
        found["new_items"] = results["new_items"]
    if "new_users" in results:
        found["new_users"] = results["new_users"]
    if "ranker_verdict" in results:
        found["ranker"] = results["ranker_verdict"]
    return StageResult(tested=found)
