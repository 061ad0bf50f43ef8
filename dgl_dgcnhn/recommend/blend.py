"""The terms with their weights: all that it takes to rank."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dgl_dgcnhn.config import BlendConfig, Config, RankerConfig
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommend.index import Index
from dgl_dgcnhn.recommend.ranker import Ranker, Reranked
from dgl_dgcnhn.recommend.topk import Lists, WeightedSum, best_of, scores_of_each, scores_of_one, top_k, total_of_one
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.ease import check_ease
from dgl_dgcnhn.terms.log import TrainingLog
from dgl_dgcnhn.terms.scorers import Bias, Scorer, Users, tensor
from dgl_dgcnhn.terms.term import Items, Table
from dgl_dgcnhn.terms.trend import RECENT_COUNTS

_WIDE_FILTER = 0.5  # of the items. Under a narrower one, lists are exact


def check_blend(config: Config, shape: tuple[int, int], has_times: bool, has_order: bool) -> None:
    """Refuses before the training what would fail after it."""
    blend = config.blend
    if config.ranker.is_timed and not (has_times and has_order):
        raise UserError(
            "ranker.trees read the times and the order of events, which DATA lacks. Name their column with "
            "data.time_column, partition again with these settings, or set ranker.candidates=0."
        )
    if blend.needing_times() and not has_times:
        raise UserError(
            f"Settings such as blend.{blend.needing_times()[0]} need times. Name their column with "
            "data.time_column; if DATA is parts, partition again with these settings or data.split=time."
        )
    if blend.needing_order() and not has_order:
        raise UserError(
            f"Settings such as blend.{blend.needing_order()[0]} need the order of the events, which these parts "
            "don't hold. Partition again with these settings."
        )
    if dict(blend)["method"] == "ease":
        check_ease(shape)


def learn_items(log: TrainingLog, settings: BlendConfig, trained: Mapping[str, Table] | None = None) -> Items:
    """Returns what all terms learn from the log, but for those that train if their tables are given. A collective."""
    settings = settings.widest()
    learned: dict[str, Table] = {}
    for term in TERMS:
        if trained is None or not term.trains:
            learned |= term.learn(log, settings)
        elif term.is_on(settings):  # one that is off would have learned nothing
            learned |= {name: trained[name] for name in (*term.stores, *term.stores_whole) if name in trained}
    return Items(log.degree, log.features, learned, log.world.device)


@dataclass(frozen=True)
class Blend:
    settings: BlendConfig
    items: Items
    given: Mapping[str, Scorer] = field(default_factory=dict)  # by weight: scorers that are made elsewhere
    index: Index | None = None  # for these very settings and tables
    ranker: Ranker | None = None  # likewise

    @staticmethod
    def learn(log: TrainingLog, settings: BlendConfig, **given: Scorer) -> "Blend":
        return Blend(settings, learn_items(log, settings), given)

    def with_tables(self, tables: Mapping[str, Table]) -> "Blend":
        return replace(
            self, items=replace(self.items, learned={**self.items.learned, **tables}), index=None, ranker=None
        )

    def changed(self, **settings: Any) -> "Blend":
        """Returns it with other weights, or other settings that need nothing to be learned again."""
        return replace(self, settings=self.settings.model_copy(update=settings), index=None, ranker=None)

    def _with(self, **fields: Any) -> "Blend":
        other = copy(self)  # with all that it has worked out
        vars(other).pop("exact", None)
        vars(other).update(fields)
        return other

    def with_ranker(self, config: RankerConfig) -> "Blend":
        """The graph's scorer must have its whole table, or a way to fetch its rows."""
        return self._with(ranker=Ranker.of(config, self))

    @cached_property
    def scorers(self) -> dict[str, Scorer]:
        """The scorers that it has the data for, before their weights, by the weight's name."""
        own = {name: scorer for term in TERMS for name, scorer in term.scorers(self.items, self.settings).items()}
        return {**self.given, **own}

    @cached_property
    def terms(self) -> dict[str, tuple[float, Scorer]]:
        """The scorers that count, each with its weight."""
        weights = dict(self.settings)
        return {name: (weights[name], scorer) for name, scorer in self.scorers.items() if weights[name]}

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
    def fallback(self) -> Bias:
        """The score for a user of whom nothing is known."""
        by_recency = self.settings.cold == "recent" and RECENT_COUNTS in self.items.learned
        return Bias((self.items.learned[RECENT_COUNTS] if by_recency else self.items.degree).astype(np.float32))

    @cached_property
    def for_the_cold(self) -> WeightedSum:
        scorers = (term.cold_scorer(self.items, self.settings, self.fallback.scores) for term in TERMS)
        return [(1.0, scorer) for scorer in (self.fallback, *scorers) if scorer]

    def _all_sums(self, users: Users) -> Iterator[np.ndarray]:
        if len(users) == 1:
            yield scores_of_one(self.for_the_cold if users.cold[0] else self.personal, users)
            return
        rows = {
            False: scores_of_each(self.personal, users[~users.cold]),
            True: scores_of_each(self.for_the_cold, users[users.cold]),
        }
        yield from (next(rows[is_cold]) for is_cold in users.cold.tolist())

    @cached_property
    def exact(self) -> "Blend":
        """It without its index."""
        return self._with(index=None)

    def ranks_by_index(self, items: np.ndarray | None) -> bool:
        return self.index is not None and (items is None or len(items) >= _WIDE_FILTER * len(self.bias))

    def _without_index(self, users: Users, k: int, items: np.ndarray) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Returns each user's best k of `items`, and their scores."""
        if len(users) == 1:
            (sums,) = self._all_sums(users)
            best = items[best_of(sums[items], k)]
            return [(best, sums[best])]
        lists = self.exact._by_sum(users, k, items)  # noqa: SLF001
        return zip(lists.items.numpy(), lists.scores.numpy(), strict=True)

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
            for row, (best, values) in zip(short.tolist(), self._without_index(some, k, items), strict=True):
                is_another = ~np.isin(best, lists[row, : lengths[row]])
                extend(row, best[is_another], values[is_another])
        return Lists(tensor(lists, users.vectors), tensor(scores, users.vectors))

    def _by_sum(self, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
        if self.ranks_by_index(items):
            return self._by_index(users, k, np.arange(len(self.bias)) if items is None else items)
        lists = top_k(self.personal, users, k, items)
        if users.cold.any():
            instead = top_k(self.for_the_cold, users[users.cold], k, items)
            rows = torch.from_numpy(users.cold).to(lists.items.device)
            lists.items[rows] = instead.items
            lists.scores[rows] = instead.scores
        return lists

    def _of_one(self, user: Users, ranker: Ranker) -> tuple[np.ndarray, Reranked]:
        """Returns a warm user's sums and its candidates. The trees read the terms' scores that made the sums."""
        plain = user.without_exclusions()
        terms = {name: term for name, term in self.terms.items() if not isinstance(term[1], Bias)}
        each = {name: scorer.of_one(plain) for name, (_, scorer) in terms.items()}
        sums = total_of_one([*((terms[name][0], part) for name, part in each.items()), (1, self.bias)], plain)
        best = best_of(sums, ranker.candidates)[None]
        reranked = ranker(plain, best, sums[best], each)
        sums[user.hidden.indices] = -np.inf
        return sums, reranked

    def _candidates(self, by_sum: Lists, users: Users, ranker: Ranker) -> Reranked:
        items, sums = (each[:, : ranker.candidates].cpu().numpy() for each in (by_sum.items, by_sum.scores))
        return ranker(users, items, sums)

    def reranked(self, users: Users) -> Reranked:
        """Returns the ranker's candidates. No rule of a request changes them, so all lists of a user agree."""
        assert self.ranker is not None
        if len(users) == 1 and not users.cold[0] and not self.index:
            return self._of_one(users, self.ranker)[1]
        users = users.without_exclusions()
        return self._candidates(self._by_sum(users, self.ranker.candidates), users, self.ranker)

    def all_scores(self, users: Users) -> Iterator[np.ndarray]:
        """Yields each user's exact scores of all items, with minus infinity for the hidden ones."""
        if self.ranker is None or users.cold.all():
            yield from self._all_sums(users)
        elif len(users) == 1:
            sums, reranked = self._of_one(users, self.ranker)
            yield reranked.applied(0, sums)
        else:
            reranked = self.exact.reranked(users)
            yield from (reranked.applied(row, sums) for row, sums in enumerate(self._all_sums(users)))

    def lists(self, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
        """Returns each user's best k of `items`, which ascend and are all items by default."""
        if self.ranker is None:
            return self._by_sum(users, k, items)
        if users.always_hidden is None and (items is None or len(items) == len(self.bias)):
            deep = self._by_sum(users, max(k, self.ranker.candidates))
            reranked = self._candidates(deep, users, self.ranker)
            return reranked.merged(Lists(deep.items[:, :k], deep.scores[:, :k]), users, None)
        blend = self if self.ranks_by_index(items) else self.exact
        return blend.reranked(users).merged(self._by_sum(users, k, items), users, items)
