"""A model: its fitted terms, and perhaps a ranker and an index. `Model.fit` is the one way to make one."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.model.fresh_vectors import FreshVectors
from dgl_dgcnhn.recommender.model.index import Index
from dgl_dgcnhn.recommender.model.ranker import Ranker, Reranked
from dgl_dgcnhn.recommender.records.model import FeatureRowsOfItems, HistoryRows
from dgl_dgcnhn.recommender.settings import Config, in_blend
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import Items
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.embeddings import Embeddings, WeightRows
from dgl_dgcnhn.trainer.parts import DISLIKES, Part
from dgl_dgcnhn.trainer.rows import Arrays, as_arrays
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct, Scorer, Users, tensor
from dgl_dgcnhn.trainer.validation.topk import Lists, WeightedSum, scores_of_each, top_k_warm_and_cold

_WIDE_FILTER = 0.5  # of the items. Under a narrower one, lists are exact


def check_blend(config: Config, shape: tuple[int, int], has_times: bool, has_order: bool) -> None:
    """Refuses before the training what would fail after it."""
    blend = config.blend
    has_target = config.data.target_event is not None
    if config.ranker.is_timed and not (has_times and has_order):
        raise UserError(
            "ranker.trees read the times and the order of events, which DATA lacks. Name their column with "
            "data.time_column, partition again with these settings, or set ranker.candidates=0."
        )
    if blend.needing("times") and not has_times:
        raise UserError(
            f"Settings such as blend.{blend.needing('times')[0]} need times. Name their column with "
            "data.time_column; if DATA is parts, partition again with these settings or data.split=time."
        )
    if blend.needing("order") and not has_order:
        raise UserError(
            f"Settings such as blend.{blend.needing('order')[0]} need the order of the events, which these parts "
            "don't hold. Partition again with these settings."
        )
    if (names := blend.widest().needing_a_target()) and not has_target:
        raise UserError(f"blend.{names[0]} needs a type of event that counts. Name it with data.target_event.")
    for term in blend.terms:
        term.check(shape)


class Model:
    """Validation, the test and serving all rank through this."""

    def __init__(self, config: Config, items: Items, index: Index | None = None) -> None:
        self.config = config
        self.items = items
        self.index = index

    @staticmethod
    def fit(log: TrainingLog, embeddings: Embeddings | None, config: Config) -> "Model":
        """A collective, if the log is shared out over ranks. Without `embeddings`, the graph's term is absent."""
        terms = config.blend.widest().terms
        learned = {name: table for term in terms for name, table in term.tables(log, embeddings).items()}
        items = Items(log.degree, log.features, learned, log.world.device, embeddings)
        for term in terms:
            items = term.completed(items)
        return Model(config, items)

    def ranking_through(self, embeddings: Embeddings, index: Index | None = None) -> "Model":
        """Returns it with its own embeddings in another form, and an index for these very settings and tables."""
        return Model(self.config, replace(self.items, embeddings=embeddings), index)

    @cached_property
    def exact(self) -> "Model":
        """The same model without its index."""
        other = copy(self)
        vars(other).update(items=self.items, scorers=self.scorers, ranker=self.ranker, index=None)
        return other

    @cached_property
    def for_new_items(self) -> "Model":
        """The model of the lists that leave out a user's own items. Trees that learned of those don't suit it."""
        blend = self.config.blend
        if not (blend.shared.new_only or ((blend.repeats or self.items.has_types) and self.config.ranker.inputs)):
            return self
        return Model(self.config.without_ranker().changed(in_blend(blend.shared.new_only or {})), self.items)

    def as_arrays(self, piece: Part, world: World) -> Arrays:
        """A collective: returns what this rank stores beside its embeddings."""
        test = piece.truth("test", self.config.blend.repeats)
        hides_test = any(world.gather(test.nnz)) and not piece.test_is_given
        dislikes = piece.held_out[DISLIKES].matrix if DISLIKES in piece.held_out else None
        users = HistoryRows(
            piece.history_before("test"), dislikes, test if hides_test else None, piece.own_attributes()
        )
        own = piece.nodes["item"].owned_ids
        features = None if self.items.features is None else self.items.features[own]
        arrays = as_arrays("user", users) | as_arrays("item", FeatureRowsOfItems(features))
        whole = {name for term in TERMS for name in term.stores_whole}
        for name, table in self.items.learned.items():
            if name not in whole:
                arrays |= as_arrays("item", {name: table[own]})
            elif world.leads:
                arrays |= as_arrays(name, WeightRows(table))
        return arrays

    def vectors_of(self, users: np.ndarray, history: Pairs | None = None) -> torch.Tensor:
        """Returns the vectors of the users of those global ids, or of new ones who have had that `history`."""
        embeddings = self.items.embeddings
        if embeddings is None:
            return torch.empty(len(users), 0, device=self.items.device)
        if history is None:
            return embeddings.user_vectors(users)
        nothing = torch.zeros(len(users), embeddings.config.dim, device=self.items.device)
        return FreshVectors(self.items, users, np.zeros(len(users), int), history).moved(nothing)

    @cached_property
    def scorers(self) -> dict[str, Scorer]:
        """The scorers that it has the data for, before their weights, by the weight's name."""
        return {name: scorer for term in self.config.blend.terms for name, scorer in term.scorers(self.items).items()}

    @cached_property
    def terms(self) -> dict[str, tuple[float, Scorer]]:
        """The scorers that count, each with its weight."""
        weights = self.config.blend.weights
        return {name: (weights[name], scorer) for name, scorer in self.scorers.items() if weights[name]}

    @cached_property
    def ranker(self) -> Ranker | None:
        """Its embeddings must have all items' vectors at hand, or a way to fetch them."""
        return Ranker.of(self.config, self.items, self.scorers)

    @cached_property
    def reads_vectors(self) -> bool:
        """Whether its lists depend on the users' vectors."""
        return bool(self.ranker) or any(type(scorer) is DotProduct for _, scorer in self.terms.values())

    @cached_property
    def bias(self) -> np.ndarray:
        """The part of each item's score that is the same for every user."""
        parts = [weight * scorer.scores for weight, scorer in self.terms.values() if isinstance(scorer, Bias)]
        return sum(parts, np.zeros(len(self.items.degree))).astype(np.float32)

    @cached_property
    def personal(self) -> WeightedSum:
        """The score for a user of whom something is known. The biases are one, to spare passes over the scores."""
        terms = [(weight, scorer) for weight, scorer in self.terms.values() if not isinstance(scorer, Bias)]
        return [*terms, (1.0, Bias(self.bias))] if self.bias.any() else terms

    @cached_property
    def recent_counts(self) -> np.ndarray:
        """Of each item; without times, the number of its users."""
        counts = (term.recent_counts(self.items) for term in self.config.blend.terms)
        return next((each for each in counts if each is not None), self.items.successes).astype(np.float32)

    @cached_property
    def fallback(self) -> Bias:
        """The score for a user of whom nothing is known."""
        by_recency = self.config.blend.shared.cold == "recent"
        return Bias(self.recent_counts if by_recency else self.items.successes.astype(np.float32))

    @cached_property
    def for_the_cold(self) -> WeightedSum:
        scorers = (term.cold_scorer(self.items, self.fallback.scores) for term in self.config.blend.terms)
        return [(1.0, scorer) for scorer in (self.fallback, *scorers) if scorer]

    def ranks_by_index(self, items: np.ndarray | None) -> bool:
        return self.index is not None and (items is None or len(items) >= _WIDE_FILTER * len(self.bias))

    def _exactly(self, users: Users, k: int, items: np.ndarray | None) -> Lists:
        return top_k_warm_and_cold(self.personal, self.for_the_cold, users, k, items)

    def _by_index(self, users: Users, k: int, items: np.ndarray) -> Lists:
        """Past the index's own, a list goes on with the best of all others, so that its pages agree."""
        assert self.index is not None
        k = min(k, len(items))
        lists = np.full((len(users), k), -1, np.int32)
        scores = np.full(lists.shape, -np.inf, np.float32)
        lengths = np.zeros(len(users), int)

        def extend(row: int, more: np.ndarray, values: np.ndarray) -> None:
            start = lengths[row]
            end = lengths[row] = min(start + len(more), k)
            lists[row, start:end] = more[: end - start]
            scores[row, start:end] = values[: end - start]

        for row in range(len(users)):
            extend(row, *self.index.best(self, users[row : row + 1], items))
        if len(short := np.flatnonzero(lengths < k)):
            some = users if len(short) == len(users) else users[short]
            exact = self._exactly(some, k, items)
            for row, best, values in zip(short.tolist(), exact.items.numpy(), exact.scores.numpy(), strict=True):
                is_another = ~np.isin(best, lists[row, : lengths[row]])
                extend(row, best[is_another], values[is_another])
        return Lists(tensor(lists, users.vectors), tensor(scores, users.vectors))

    def _by_sum(self, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
        if self.ranks_by_index(items):
            return self._by_index(users, k, np.arange(len(self.bias)) if items is None else items)
        return self._exactly(users, k, items)

    def reranked(self, users: Users, by_sum: Lists | None = None) -> Reranked:
        """Returns the ranker's candidates. No rule of a request changes them, so all lists of a user agree.

        `by_sum` has the users' lists without any rule, if those are at hand.
        """
        assert self.ranker is not None
        users = users.without_exclusions()
        depth = self.ranker.candidates
        by_sum = by_sum or self._by_sum(users, depth)
        return self.ranker(users, by_sum.items[:, :depth].cpu().numpy(), by_sum.scores[:, :depth].cpu().numpy())

    def all_scores(self, users: Users) -> Iterator[np.ndarray]:
        """Yields each user's exact scores of all items, with minus infinity for the hidden ones."""
        reranked = self.exact.reranked(users) if self.ranker and not users.cold.all() else None
        rows = {
            False: scores_of_each(self.personal, users[~users.cold] if users.cold.any() else users),
            True: scores_of_each(self.for_the_cold, users[users.cold]) if users.cold.any() else iter(()),
        }
        for row, is_cold in enumerate(users.cold.tolist()):
            sums = next(rows[is_cold])
            yield reranked.applied(row, sums) if reranked else sums

    def lists(self, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
        """Returns each user's best k of `items`, which ascend and are all items by default."""
        if self.ranker is None:
            return self._by_sum(users, k, items)
        if users.always_hidden is None and (items is None or len(items) == len(self.bias)):
            deep = self._by_sum(users, max(k, self.ranker.candidates))
            return self.reranked(users, deep).merged(Lists(deep.items[:, :k], deep.scores[:, :k]), users, None)
        model = self if self.ranks_by_index(items) else self.exact
        return model.reranked(users).merged(self._by_sum(users, k, items), users, items)
