"""The scores of the lists that start from items: what is like them, what is bought with them, and who may want them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dgl_dgcnhn.data.order import last_places
from dgl_dgcnhn.data.pairs import AGES_OF, COUNTS_OF, PLACE, TARGET, Pairs
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.terms.popularity import conversion
from dgl_dgcnhn.recommender.terms.term import Term, fading
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct, ItemItem, Users, summed
from dgl_dgcnhn.trainer.validation.topk import scores_of_one

ITEMS_AT_A_TIME = 16  # each needs a score for every user
_USERS_AT_A_TIME = 2**12
_USUAL_ITEMS = 512
_ACTIVITY = 0.4  # the weight of its logarithm, beside the standard deviations by which an item stands out
_ACTIVITY_HALF_LIFE = 0.2


def _having(model: StoredModel, items: np.ndarray) -> Users:
    """Returns a user who has just had those items, and whose vector is the mean of their directions."""
    history = Pairs.of_events(
        np.zeros(len(items), int), items, {PLACE: last_places(len(items))}, (1, len(model.all_items))
    )
    return Users.of(model.items.directions[torch.from_numpy(items)].mean(0, keepdim=True), history)


def _telling_likeness(model: StoredModel) -> list[Term[Any]]:
    return [term for term in model.config.blend.terms if term.weight_in_similar and model.scorers.keys() & term.weights]


def knows_only_vectors(model: StoredModel) -> bool:
    names = {name for term in _telling_likeness(model) for name in term.weights}
    return all(isinstance(model.scorers[name], DotProduct | Bias) for name in names & model.scorers.keys())


def likeness(model: StoredModel, items: np.ndarray) -> np.ndarray:
    """Returns the mean over the terms of an item's score over that term's best, or with vectors alone the cosine."""
    query = _having(model, items)
    if knows_only_vectors(model):
        return scores_of_one([(1.0, DotProduct.of(model.items.directions))], query)
    total = np.zeros(len(model.all_items), np.float32)
    terms = _telling_likeness(model)
    for term in terms:
        scores = term.likeness(model.items, model.scorers, query).copy()
        scores[items] = 0
        total += np.float32(term.weight_in_similar / max(scores.max(), 1e-9)) * scores.clip(min=-scores.max())
    if model.items.has_types:  # what is only ever looked at is like everything, and leads to nothing
        total *= np.where(total > 0, np.exp(conversion(model.items).clip(max=0)), 1)
    total[items] = -np.inf
    return total / np.float32(sum(term.weight_in_similar for term in terms))


def bought_with(model: StoredModel, items: np.ndarray) -> np.ndarray:
    """Returns each item's score beside a basket. Where no basket held any of its items, likeness stands in."""
    weights = {term.weights[0]: term.weight_in_together for term in model.config.blend.terms}
    terms = [(weights[name], scorer) for name, scorer in model.scorers.items() if weights.get(name)]
    if not any(isinstance(scorer, ItemItem) and scorer.weights[items].nnz for _, scorer in terms):
        return likeness(model, items)
    return scores_of_one(terms, _having(model, items))


class Audiences:
    def __init__(self, model: StoredModel, new_only: bool) -> None:
        self._model = model
        self._new_only = new_only

    def _blocks(self, items: np.ndarray) -> Iterator[tuple[Users, np.ndarray]]:
        """Yields all users in turn, with their scores of `items`, which may repeat."""
        distinct, columns = np.unique(items, return_inverse=True)
        terms = self._model.for_lists(self._new_only).personal
        ready = [(weight, scorer.against(distinct)) for weight, scorer in terms]
        numbers = np.arange(len(self._model.ids["user"]))
        for start in range(0, len(numbers), _USERS_AT_A_TIME):
            users = self._model.users(numbers[start : start + _USERS_AT_A_TIME], self._new_only)
            yield users, summed(ready, users, len(distinct)).cpu().numpy()[:, columns]

    @cached_property
    def _habits(self) -> np.ndarray:
        """[3, users]: the mean and the spread of a user's scores of items as they are usually had, and its activity."""
        reach = np.cumsum(self._model.items.successes, dtype=float)
        usual = np.searchsorted(reach, (np.arange(_USUAL_ITEMS) + 0.5) / _USUAL_ITEMS * reach[-1])
        blocks = []
        for users, scores in self._blocks(usual):
            history = users.history
            faded = fading(history, _ACTIVITY_HALF_LIFE, AGES_OF[TARGET])
            activity = history.valued(faded * np.sqrt(history.edge_values(COUNTS_OF[TARGET]))).sum(1)
            blocks.append([scores.mean(1), scores.std(1), activity])
        return np.concatenate(blocks, 1, dtype=np.float32)

    def scores(self, items: np.ndarray) -> np.ndarray:
        """Returns items x users, with minus infinity for a user whose own list could not hold the item."""
        blocks = []
        for users, scores in self._blocks(items):
            scores[users.hidden[:, items].toarray() | users.cold[:, None]] = -np.inf
            blocks.append(scores.T)
        mean, spread, activity = self._habits
        return (np.hstack(blocks) - mean) / np.where(spread > 0, spread, 1) + _ACTIVITY * np.log1p(activity)
