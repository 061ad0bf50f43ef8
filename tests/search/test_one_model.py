"""The model that `fit` validates, the one that it tests and the one that it stores have the same terms and weights."""

import pandas as pd
import pytest
from support import QUICK_FIT

import dgl_dgcnhn
from dgl_dgcnhn.evaluation.holdout import Holdout
from dgl_dgcnhn.search import fit, ranker, trials
from dgl_dgcnhn.terms import TERMS

SETTINGS = QUICK_FIT | {"blend.repeats": True, "blend.sequence_epochs": 1, "blend.sequence_dim": 8}
SETTINGS |= {"ranker.candidates": 30, "train.epochs": 1}
WEIGHTS = [term.weights[0] for term in TERMS]
# Each term is stated in one case, and chosen in the others.
CASES = {"none": [], "some": WEIGHTS[1::2], "the others": WEIGHTS[::2]}
CHOSEN_LATER = {"attributes", "new_profile", "new_bias"}  # unless stated, on users and items that are held out whole


def weights_of(blend):
    return {name: weight for name, (weight, _) in blend.terms.items()}


@pytest.fixture
def fitted_with_spies(shop, tmp_path, monkeypatch):
    """Returns the blends that ranked in the trial, for the ranker's examples and in the test, and the stored one."""
    seen = {}
    stages = []

    def noting(module, name):
        work = getattr(module, name)

        def in_stage(*arguments):
            stages.append(name)
            try:
                return work(*arguments)
            finally:
                stages.pop()

        monkeypatch.setattr(module, name, in_stage)

    def rank(holdout, blend, *arguments, rank=Holdout.rank, **options):
        seen.setdefault(stages[-1] if stages else None, blend)
        return rank(holdout, blend, *arguments, **options)

    def judged(search, config, blend, *arguments, judged=ranker._judged):
        seen.setdefault("examples", blend)
        return judged(search, config, blend, *arguments)

    noting(trials, "_weighed")
    noting(fit, "_test_once")
    monkeypatch.setattr(Holdout, "rank", rank)
    monkeypatch.setattr(ranker, "_judged", judged)
    monkeypatch.setattr(ranker, "_wins", lambda *_: True)
    monkeypatch.setattr(trials, "_clear_baseline", lambda *_: None)

    def fitted(settings):
        log = pd.read_csv(shop.log)
        log["order_id"] = log["time"] // 1000
        tables = {"data.item_features": shop.items, "data.user_features": shop.users}
        model = dgl_dgcnhn.fit(log, tmp_path, trials=1, settings=SETTINGS | tables | settings)
        return seen["_weighed"], seen["examples"], seen["_test_once"], model._model.blend

    return fitted


@pytest.mark.parametrize("case", CASES)
def test_the_same_weights_terms_and_inputs(fitted_with_spies, case):
    stated = dict.fromkeys(CASES[case], 0.05)
    validated, examples, tested, stored = fitted_with_spies({f"blend.{name}": x for name, x in stated.items()})
    assert weights_of(examples) == weights_of(tested) == weights_of(stored)
    later = CHOSEN_LATER - stated.keys()
    assert weights_of(validated) == {name: x for name, x in weights_of(stored).items() if name not in later}
    assert weights_of(validated).items() >= stated.items()
    assert tested.ranker.names == stored.ranker.names
    assert tested.ranker.inputs.scorers.keys() == stored.ranker.inputs.scorers.keys()


def test_the_ranker_reads_no_encoder_that_was_kept_and_then_weighted_0(fitted_with_spies, monkeypatch):
    monkeypatch.setattr("dgl_dgcnhn.search.order.clearly_better", lambda *_: True)
    monkeypatch.setattr("dgl_dgcnhn.search.order._LEAST_GAIN", -1)
    choose = trials.choose_weights
    monkeypatch.setattr(trials, "choose_weights", lambda *arguments: choose(*arguments) | {"sequence": 0})
    validated, _, tested, stored = fitted_with_spies({})
    assert "sequence" in validated.scorers and "sequence" not in stored.scorers
    assert tested.ranker.names == stored.ranker.names and "sequence" not in stored.ranker.names
