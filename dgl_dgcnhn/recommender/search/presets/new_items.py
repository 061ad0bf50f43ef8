"""Chooses how items are scored from their features, on a training that is denied a fifth of the items whole."""

import logging
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, groups_of
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.events import hold_out
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.evaluation.compare import Result, Rival, Validator, clear_best, compare
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.runs import NewItems
from dgl_dgcnhn.recommender.records.search import StageResult
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import FEWEST_USERS
from dgl_dgcnhn.recommender.search.stages import shown, whole
from dgl_dgcnhn.recommender.settings import Config, in_blend
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.trainer.job import FROM_SCRATCH
from dgl_dgcnhn.trainer.validation.holdout import Holdout
from dgl_dgcnhn.trainer.validation.topk import top_k

log = logging.getLogger(__name__)

_RIDGES = (0.25, 1.0, 4.0, 16.0)
_PROFILE_WEIGHTS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_PRIORS = (0.0, 0.5, 2.0, 8.0)
_BIASES = 25  # that are tried


def _one_in(many: int, count: int, turn: int) -> np.ndarray:
    return groups_of(np.arange(count), many, Stream.HELD_OUT_ITEMS, turn) == 0


def _only(matrix: csr_array, mask: np.ndarray) -> csr_array:
    matrix = matrix.multiply(mask).tocsr()
    matrix.eliminate_zeros()
    return matrix


class _WithoutItems:
    """Half of the users' interactions with those items choose the settings, and the other half give the verdict."""

    def __init__(self, search: FitSearch, features: csr_array) -> None:
        dataset = search.dataset
        self._search = search
        users, items = dataset.train.shape
        held = _one_in(5, items, 0) & (np.diff(features.indptr) > 0) & (search.log.degree > 0)
        self.held_items = np.flatnonzero(held)
        known = dataset.training_on("train")
        train = known.events["train"]
        valid = dataset.valid
        if search.of_sessions:  # then no user of the validation period was trained on
            is_valid = hold_out(train.users, train.matrix.indices, None, 0.1, DataConfig(), 0)
            valid = train.where(is_valid).targets
            train = train.where(~is_valid)
        events = known.events | {"train": train.where(~held[train.matrix.indices])}
        baskets = {split: _only(lines, ~held) for split, lines in known.baskets.items()}
        self._dataset = replace(known, events=events, baskets=baskets)

        def validator(truth: csr_array, items: np.ndarray | None = None) -> Validator:
            holdout = Holdout.of_dataset(self._dataset, truth, search.eval.all_k, search.device)
            return Validator.of(holdout, search.metrics, search.most_users, items)

        theirs = _only(dataset.pairs["train"].targets + valid, held)
        chooses = _one_in(2, users, 1)[:, None]
        self._among_new = validator(_only(theirs, chooses), self.held_items)
        self._among_all = validator(_only(valid, chooses))
        self._for_the_verdict = validator(_only(theirs, ~chooses))
        self.holdouts = [each.holdout for each in (self._among_new, self._among_all, self._for_the_verdict)]

    def train(self, config: Config) -> None:
        self._config = config.without_ranker()
        self._search.runner.load(self._dataset, config)
        self._embeddings = self._search.train(config, FROM_SCRATCH, "without-items")
        self._log = self._search.log_of(self._dataset)

    def _model(self, changes: Settings) -> Model:
        return self._search.model(self._config.changed(in_blend(changes)), self._embeddings, self._log)

    def _best_bias(self, changes: Settings, validator: Validator) -> float:
        """Returns the bias for lists of all items, which merge each user's best new ones with its best others."""
        model = self._model(changes)
        users = validator.holdout.users(model)
        new = top_k(model.personal, users, validator.k, np.flatnonzero(model.items.new))
        old = top_k(model.personal, users, validator.k, np.flatnonzero(~model.items.new))
        # From where the best new item enters one list in twenty, to where it enters nearly all of them.
        gaps = (old.scores[:, -1] - new.scores[:, 0]).nan_to_num(0, 0, 0).cpu().numpy()
        low, high = np.quantile(gaps, [0.05, 0.95])
        biases = np.linspace(low, 2 * high - low, _BIASES)
        items = torch.cat([old.items, new.items], 1)
        results = []
        for bias in biases.tolist():
            best = torch.cat([old.scores, new.scores + bias], 1).topk(min(validator.k, items.shape[1])).indices
            results.append(validator.holdout.outcome(items.gather(1, best)).values(validator.names).mean())
        smoothed = np.convolve(np.pad(results, 2, "edge"), [1, 2, 3, 2, 1], "valid")
        return float(f"{self._config.blend.weights['new_bias'] + biases[smoothed.argmax()]:.3g}")

    def choose(self) -> Settings:
        """Returns the `blend.*` settings of new items, without the prefix."""
        fixed = self._search.fixed

        def open_values(key: str, values: tuple[float, ...]) -> tuple[float, ...]:
            return (fixed[key],) if key in fixed else values

        points = [
            {"feature_ridge": ridge, "new_profile": weight}
            for ridge in open_values("feature_ridge", _RIDGES)
            for weight in open_values("new_profile", _PROFILE_WEIGHTS)
        ]
        chosen = max(points, key=lambda point: self._among_new(self._model(point)).mean())
        if "new_bias" not in fixed:
            chosen["new_bias"] = self._best_bias(chosen, self._among_all)
        priors = open_values("feature_prior", _PRIORS)
        results = {prior: self._among_all(self._model(chosen | {"feature_prior": prior})) for prior in priors}
        chosen["feature_prior"] = clear_best(results)
        new_only = self._config.blend.shared.new_only
        of_new = self._among_all.of_new_items()
        if new_only and of_new.holdout.size and not fixed.keys() & {"new_only", "new_bias"}:
            # Those lists' scores are on a scale of their own.
            unbiased = chosen | new_only | {"new_bias": self._config.blend.weights["new_bias"]}
            return chosen | {"new_only": new_only | {"new_bias": self._best_bias(unbiased, of_new)}}
        return chosen

    def verdict(self, chosen: Settings) -> NewItems:
        validator = self._for_the_verdict
        holdout = validator.holdout
        outcome = holdout.rank(self._model(chosen), items=self.held_items)
        ours = Result.of(holdout, outcome, validator.k)
        profile = self._model(Blend.of({"embeddings": 0, "profile": 1, "new_profile": 1}).settings())
        (comparison,) = compare([ours], [Rival("a tf-idf profile", {}, profile)], holdout, validator.k, self.held_items)
        return NewItems(**comparison, items=len(self.held_items), test=ours.scores)


def add_new_item_settings(search: FitSearch) -> StageResult:
    config = search.config
    if search.dataset.features is None:
        return StageResult(chosen=whole(config))
    if "winner" in search.plan.results and not search.has_time_for(search.forecast.new_items(search.plan.winner.point)):
        search.note("There is no time to hold out items, so new ones are scored by the default settings.")
        return StageResult(chosen=whole(config))
    trial = _WithoutItems(search, search.dataset.features.rows)
    if min(holdout.size for holdout in trial.holdouts) < FEWEST_USERS:
        log.warning("Warning: the log is too small to hold out items, so new ones are scored by the default settings.")
        return StageResult(chosen=whole(config))
    log.info(f"Training once without {len(trial.held_items):,} of the items, to score them from their features.")
    trial.train(config)
    chosen = trial.choose()
    log.info("New items get %s", shown(in_blend(chosen)))
    return StageResult(chosen=whole(config.changed(in_blend(chosen))), new_items=trial.verdict(chosen))
