"""The model that `fit` validates, the one that it tests and the one that it stores have the same terms and weights."""

import math

import pandas as pd
import pytest
from support import QUICK_FIT

import dgl_dgcnhn
from dgl_dgcnhn.recommender.search import fit_search, ranker
from dgl_dgcnhn.recommender.search.presets import fit, trials
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.trainer.validation.holdout import Holdout

SETTINGS = QUICK_FIT | {"blend.repeats": True, "blend.sequence_epochs": 1, "blend.sequence_dim": 8}
SETTINGS |= {"ranker.candidates": 30, "train.epochs": 1}
WEIGHTS = [term.weights[0] for term in TERMS]
# Each term is stated in one case, and chosen in the others.
CASES = {"none": [], "some": WEIGHTS[1::2], "the others": WEIGHTS[::2]}
CHOSEN_LATER = {"attributes", "new_profile", "new_bias"}  # unless stated, on users and items that are held out whole


def weights_of(model):
    return {name: weight for name, (weight, _) in model.terms.items()}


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

    def rank(holdout, model, *arguments, rank=Holdout.rank, **options):
        seen.setdefault(stages[-1] if stages else None, model)
        return rank(holdout, model, *arguments, **options)

    def judged(search, model, *arguments, judged=ranker._judged):
        seen.setdefault("examples", model)
        return judged(search, model, *arguments)

    noting(trials, "_trial")
    noting(fit, "_test_once")
    monkeypatch.setattr(Holdout, "rank", rank)
    monkeypatch.setattr(ranker, "_judged", judged)
    monkeypatch.setattr(ranker, "_wins", lambda *_: True)
    monkeypatch.setattr(trials, "_NEARLY", math.inf)  # so that no baseline is served

    def fitted(settings):
        log = pd.read_csv(shop.log)
        log["order_id"] = log["time"] // 1000
        tables = {"data.item_features": shop.items, "data.user_features": shop.users}
        model = dgl_dgcnhn.fit(log, tmp_path, trials=1, settings=SETTINGS | tables | settings)
        return seen["_trial"], seen["examples"], seen["_test_once"], model._model

    return fitted


@pytest.mark.parametrize("case", CASES)
def test_the_same_weights_terms_and_inputs(fitted_with_spies, case):
    stated = dict.fromkeys(CASES[case], 0.05)
    validated, examples, tested, stored = fitted_with_spies({f"blend.{name}": x for name, x in stated.items()})
    assert weights_of(examples) == weights_of(tested) == weights_of(stored)
    later = CHOSEN_LATER - stated.keys()
    assert {name for name, _ in weights_of(validated).items() ^ weights_of(stored).items()} <= later
    assert weights_of(validated).items() >= stated.items()
    assert tested.ranker.names == stored.ranker.names
    assert tested.ranker.inputs.scorers.keys() == stored.ranker.inputs.scorers.keys()


def test_the_ranker_reads_no_encoder_that_was_kept_and_then_weighted_0(fitted_with_spies, monkeypatch):
    monkeypatch.setattr("dgl_dgcnhn.recommender.search.presets.encoder.clearly_better", lambda *_: True)
    monkeypatch.setattr("dgl_dgcnhn.recommender.search.presets.encoder._LEAST_GAIN", -1)
    choose = fit_search.choose_weights
    monkeypatch.setattr(fit_search, "choose_weights", lambda *arguments: choose(*arguments) | {"sequence": 0})
    _, _, tested, stored = fitted_with_spies({})
    assert list(stored.run.search.glob("learned-train.*")) and "sequence" not in stored.scorers
    assert tested.ranker.names == stored.ranker.names and "sequence" not in stored.ranker.names
