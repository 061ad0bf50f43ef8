"""Chooses how items are scored from their features, on a training that is denied a fifth of the items whole."""

import logging
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.config import BlendConfig, Config, Settings
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.jobs.fit.crew import Crew
from dgl_dgcnhn.ranking.content import feature_map, with_features
from dgl_dgcnhn.ranking.holdout import Holdout, Judge, clear_best
from dgl_dgcnhn.ranking.scorers import DotProduct, Profile
from dgl_dgcnhn.ranking.topk import Ranker, top_k
from dgl_dgcnhn.ranking.verdict import Result, compare, compared_metrics
from dgl_dgcnhn.store.runs import NewItems

log = logging.getLogger(__name__)

PROFILE = "a tf-idf profile"
_RIDGES = (0.25, 1.0, 4.0, 16.0)
_PROFILE_WEIGHTS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_PRIORS = (0.0, 0.5, 2.0, 8.0)
_BIASES = 25  # that are tried


def _one_in(many: int, count: int, turn: int) -> np.ndarray:
    return mix(np.uint64(stream_key(turn, Stream.HELD_OUT_ITEMS)), np.arange(count, dtype=np.uint64)) % many == 0


def _only(matrix: csr_array, mask: np.ndarray) -> csr_array:
    matrix = matrix.multiply(mask).tocsr()
    matrix.eliminate_zeros()
    return matrix


class NewItemsTrial:
    """Half of the users' interactions with those items choose the settings, and the other half give the verdict."""

    def __init__(self, dataset: Dataset, names: list[str], most_users: int, device: torch.device) -> None:
        assert dataset.features is not None
        self._features, (users, items) = dataset.features.rows, dataset.train.shape
        held = _one_in(5, items, 0) & (np.diff(self._features.indptr) > 0) & (dataset.degrees("train")["item"] > 0)
        known, self._items = dataset.training_on("train"), np.flatnonzero(held)
        train = known.events["train"]
        self._dataset = replace(known, events=known.events | {"train": train.where(~held[train.matrix.indices])})
        theirs, choosing = _only(dataset.train + dataset.valid, held), _one_in(2, users, 1)[:, None]
        holdout = Holdout.of(self._dataset, dataset.valid)
        self._choosing, self._judging, self._mixed = (
            Judge(replace(holdout, truth=truth).sampled(most_users), names, device)
            for truth in (_only(theirs, choosing), _only(theirs, ~choosing), _only(dataset.valid, choosing))
        )

    @property
    def fewest_users(self) -> int:
        return min(len(judge.evaluator.users) for judge in (self._choosing, self._judging, self._mixed))

    def _train(self, crew: Crew, config: Config) -> None:
        judges = self._choosing, self._judging, self._mixed
        users = np.unique(np.concatenate([judge.evaluator.users for judge in judges]))
        plain = config.model_copy(update={"blend": config.blend.model_copy(update={"feature_prior": 0})})
        crew.load(self._dataset, plain)
        vectors, self._trained = crew.embeddings(plain, users)
        self._users = {
            judge: vectors[torch.from_numpy(np.searchsorted(users, judge.evaluator.users))] for judge in judges
        }
        self._facts, self._maps = self._mixed.holdout.facts(config.blend), dict[float, np.ndarray]()

    def _ranker(self, blend: BlendConfig) -> Ranker:
        degree, ridge = self._facts.degree, blend.feature_ridge
        if ridge not in self._maps:
            self._maps[ridge] = feature_map(self._features, degree, DotProduct.of(self._trained).vectors_of, ridge)
        vectors = with_features(self._trained, self._features, degree, self._maps[ridge], blend.feature_prior)
        return self._facts.ranker(blend, DotProduct.of(vectors))

    def _best_bias(self, blend: BlendConfig) -> float:
        """For lists of all items, which merge each user's best new ones with its best others."""
        judge, scorer = self._mixed, self._ranker(blend).scorer
        users = judge.evaluator.with_vectors(self._users[judge])
        new, old = (top_k(scorer, users, judge.k, np.flatnonzero(mask)) for mask in (self._facts.new, ~self._facts.new))
        # From where the best new item enters one list in twenty, to where it enters nearly all of them.
        gaps = (old.scores[:, -1] - new.scores[:, 0]).nan_to_num(0, 0, 0).cpu().numpy()
        low, high = np.quantile(gaps, [0.05, 0.95])
        biases, items, results = np.linspace(low, 2 * high - low, _BIASES), torch.cat([old.items, new.items], 1), []
        for bias in biases.tolist():
            best = torch.cat([old.scores, new.scores + bias], 1).topk(min(judge.k, items.shape[1])).indices
            results.append(judge.evaluator.outcome(items.gather(1, best)).values(judge.names).mean())
        smoothed = np.convolve(np.pad(results, 2, "edge"), [1, 2, 3, 2, 1], "valid")
        return float(f"{blend.new_bias + biases[smoothed.argmax()]:.3g}")

    def _verdict(self, blend: BlendConfig) -> NewItems:
        judge = self._judging
        ranker, tester = self._ranker(blend), judge.evaluator

        def result(ranker: Ranker) -> Result:
            outcome = tester.rank(ranker, self._users[judge], self._items)
            return Result(tester.score(outcome), outcome.values(compared_metrics(judge.k)))

        ours, theirs = result(ranker), result(replace(ranker, scorer=Profile(self._features, self._facts.new)))
        return NewItems(
            **compare(ours, {PROFILE: theirs}, {PROFILE: {}}, judge.k), items=len(self._items), test=ours.scores
        )

    def run(self, crew: Crew, config: Config, stated: Settings) -> tuple[Settings, NewItems]:
        """The `blend.*` settings that were not stated, without the prefix, and the verdict."""
        log.info(f"Training once without {len(self._items):,} of the items, to score them from their features.")
        self._train(crew, config)
        chosen: Settings = {}

        def blend(**more: float) -> BlendConfig:
            return config.blend.model_copy(update=chosen | more)

        def open_values(key: str, values: tuple[float, ...]) -> tuple[float, ...]:
            return (getattr(config.blend, key),) if f"blend.{key}" in stated else values

        def among_new(point: Settings) -> float:
            return float(self._choosing(self._ranker(blend(**point)), self._users[self._choosing], self._items).mean())

        ridges, weights = open_values("feature_ridge", _RIDGES), open_values("new_profile", _PROFILE_WEIGHTS)
        chosen |= max(({"feature_ridge": r, "new_profile": w} for r in ridges for w in weights), key=among_new)
        if "blend.new_bias" not in stated:
            chosen["new_bias"] = self._best_bias(blend())
        priors, vectors = open_values("feature_prior", _PRIORS), self._users[self._mixed]
        chosen["feature_prior"] = clear_best(
            {x: self._mixed(self._ranker(blend(feature_prior=x)), vectors) for x in priors}
        )
        return chosen, self._verdict(blend())
