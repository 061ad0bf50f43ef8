"""The scores of the lists that start from items: what is like them, and what is bought with them."""

from typing import Any

import numpy as np
import torch

from dgl_dgcnhn.data.order import last_places
from dgl_dgcnhn.data.pairs import PLACE, Pairs
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.terms.term import Term
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct, ItemItem, Users
from dgl_dgcnhn.trainer.validation.topk import scores_of_one


def _having(model: StoredModel, items: np.ndarray) -> Users:
    """Returns a user who has just had those items, and whose vector is the mean of their directions."""
    history = Pairs.of_events(
        np.zeros(len(items), int), items, {PLACE: last_places(len(items))}, (1, len(model.all_items))
    )
    return Users.of(model.items.directions[torch.from_numpy(items)].mean(0, keepdim=True), history)


def _telling_likeness(model: StoredModel) -> list[Term[Any]]:
    return [term for term in model.config.blend.terms if term.weight_in_similar and term.weights[0] in model.scorers]


def knows_only_vectors(model: StoredModel) -> bool:
    return all(isinstance(model.scorers[term.weights[0]], DotProduct | Bias) for term in _telling_likeness(model))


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
    total[items] = -np.inf
    return total / np.float32(sum(term.weight_in_similar for term in terms))


def bought_with(model: StoredModel, items: np.ndarray) -> np.ndarray:
    """Returns each item's score beside a basket. Where no basket held any of its items, likeness stands in."""
    weights = {term.weights[0]: term.weight_in_together for term in model.config.blend.terms}
    terms = [(weights[name], scorer) for name, scorer in model.scorers.items() if weights.get(name)]
    if not any(isinstance(scorer, ItemItem) and scorer.weights[items].nnz for _, scorer in terms):
        return likeness(model, items)
    return scores_of_one(terms, _having(model, items))
