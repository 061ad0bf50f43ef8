"""The search of `fit`: choose on validation data, and then test once."""

import logging
from pathlib import Path

from dgl_dgcnhn.config import Settings
from dgl_dgcnhn.evaluation import baselines
from dgl_dgcnhn.evaluation.compare import Result, compare, tested, untested
from dgl_dgcnhn.search.fit_search import FEWEST_USERS, REFIT_SHARE, FitSearch, in_blend
from dgl_dgcnhn.search.new_items import add_new_item_settings
from dgl_dgcnhn.search.new_users import choose_attribute_settings
from dgl_dgcnhn.search.order import try_the_encoder
from dgl_dgcnhn.search.ranker import keep_the_tests_examples, learn_from_both_cuts, try_the_ranker
from dgl_dgcnhn.search.runner import FROM_SCRATCH, Stretch
from dgl_dgcnhn.search.stages import Stage
from dgl_dgcnhn.search.term_settings import tune_baselines, tune_terms
from dgl_dgcnhn.search.trials import first_guess, run_trials, take_the_best
from dgl_dgcnhn.store.runs import Tested
from dgl_dgcnhn.store.search import FitFolder, Plan
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.log import TrainingLog
from dgl_dgcnhn.training.trainer import going_on

log = logging.getLogger(__name__)

_UNVALIDATED_WEIGHTS = {"embeddings": 1.0, "neighbours": 10.0}


def search_and_test(search: FitSearch) -> Plan:
    stages = [
        Stage("baselines", tune_baselines),
        Stage("neighbours", tune_terms),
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
    if search.plan.chosen is None:
        _say_how_it_chooses(search)
        search.load_training_data()
    return search.run(stages if search.can_validate else without_validation)


def trained_rows(folder: FitFolder, plan: Plan, data: str) -> Path | None:
    """Returns the weights that a refit goes on from. They have seen no more than that data: "train" or "known"."""
    names: list[int | str] = [*["known"] * (data == "known"), *([] if plan.winner is None else [plan.winner])]
    return next((path for path in map(folder.rows_file, names) if plan.warm_refits and path.exists()), None)


def _say_how_it_chooses(search: FitSearch) -> None:
    users = search.validator.holdout.size
    if search.can_validate:
        whose = "later sessions, each for its last item from those before it" if search.of_sessions else "users"
        log.info(f"A validation score is the mean of {' and '.join(search.metrics)} over {users:,} {whose}.")
    elif search.config({}).data.validation:
        log.warning(
            f"This log is too small to validate on: {users} users can have items held out, and {FEWEST_USERS} are "
            "needed. The model comes from the starting guesses."
        )
    else:
        log.info("With data.validation=0 nothing is searched: the stated settings and the starting guesses are used.")


def _take_the_guesses(search: FitSearch) -> Settings:
    of_terms = {key: value for term in TERMS if term.tuning for key, value in term.tuning.start.items()}
    return search.space.settings(first_guess(search)) | in_blend(of_terms | _UNVALIDATED_WEIGHTS)


def _test_once(search: FitSearch) -> Tested:
    """Returns the test metrics of the chosen settings and of the baselines, refitted on train and validation data."""
    plan = search.plan
    holdout = search.test
    found = untested()
    if search.can_test:
        log.info("Refitting on train and validation data, to score the winner and the baselines once on test data.")
        if holdout.size < search.test_users:
            log.info(f"The test ranks all items for a fixed sample of {holdout.size:,} users.")
        vars(search).pop("terms", None)  # their tables are of the training pairs alone
        config = search.config((plan.chosen or {}) | (plan.ranker or {}))
        search.runner.load(search.known, config)
        trained = search.runner.train_terms(config, search.folder.tables("train"))
        if trained:
            search.folder.write_tables("known", trained)
        start = trained_rows(search.folder, plan, "train")
        stretch = Stretch(going_on(REFIT_SHARE), start, search.folder.rows_file("known")) if start else FROM_SCRATCH
        users, items = search.vectors(config, holdout, stretch)
        blend = search.blend_of(config, "known", items)
        outcome = holdout.rank(blend.with_ranker(config.ranker), users)
        if plan.ranker:
            keep_the_tests_examples(search, config, blend, users)
        del blend  # before the baselines are fitted
        known = TrainingLog.of(search.known, search.device)
        found = tested(holdout, outcome, known.degree)

        usual = {name: baselines.BASELINES[name].start for name in baselines.available(known, holdout.repeats)}
        rivals = baselines.rivals(known, plan.baselines or usual)
        k = config.eval.monitor_k
        (found["comparison"],) = compare([Result.of(holdout, outcome, k)], rivals, holdout, k)
    else:
        log.info(f"There is no verdict, since fewer than {FEWEST_USERS} users have test items.")
    if plan.new_items:
        found["new_items"] = plan.new_items
    if plan.new_users:
        found["new_users"] = plan.new_users
    if plan.ranker_verdict:
        found["ranker"] = plan.ranker_verdict
    return found
