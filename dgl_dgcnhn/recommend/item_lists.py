"""The scores of the lists that start from items: what is like them, and what is bought with them."""

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.recommend.topk import scores_of_one
from dgl_dgcnhn.store.order import last_places
from dgl_dgcnhn.store.pairs import PLACE, Pairs
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.baskets import SHARED, TOGETHER
from dgl_dgcnhn.terms.scorers import DotProduct, Users

_LIKENESS = {name: weight for term in TERMS for name, weight in term.likeness.items()}


def _having(model: Model, items: np.ndarray) -> Users:
    """Returns a user who has just had those items, and whose vector is the mean of their directions."""
    history = Pairs.of_events(
        np.zeros(len(items), int), items, {PLACE: last_places(len(items))}, (1, len(model.all_items))
    )
    return Users.of(model.directions[torch.from_numpy(items)].mean(0, keepdim=True), history)


def knows_only_vectors(model: Model) -> bool:
    return not model.blend.scorers.keys() & _LIKENESS.keys() - {"embeddings", "popularity"}


def likeness(model: Model, items: np.ndarray) -> np.ndarray:
    """Returns the mean over the terms of an item's score over that term's best, or with vectors alone the cosine."""
    query = _having(model, items)
    scorers = model.blend.scorers | {"embeddings": DotProduct.of(model.directions)}
    if knows_only_vectors(model):
        return scores_of_one([(1.0, scorers["embeddings"])], query)
    total = np.zeros(len(model.all_items), np.float32)
    weights = 0.0
    for name, weight in _LIKENESS.items():
        if name in scorers:
            scores = scorers[name].of_one(query).copy()
            if name == "profile":
                scores += scorers["new_profile"].of_one(query)
            if name == "popularity" and model.items.new.any():  # which have had no chance yet
                scores[model.items.new] = scores[~model.items.new].mean()
            scores[items] = 0
            total += np.float32(weight / max(scores.max(), 1e-9)) * scores.clip(min=-scores.max())
            weights += weight
    total[items] = -np.inf
    return total / np.float32(weights)


def bought_with(model: Model, items: np.ndarray) -> np.ndarray:
    """Returns each item's score beside a basket. Where no basket held any of its items, likeness stands in."""
    blend = model.blend
    links = model.items.learned.get(SHARED)
    if not isinstance(links, csr_array) or not np.any(links.indptr[items + 1] > links.indptr[items]):
        return likeness(model, items)
    terms = [(weight, blend.scorers[name]) for name, weight in TOGETHER.items() if name in blend.scorers]
    return scores_of_one(terms, _having(model, items))
