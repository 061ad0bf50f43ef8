"""The dot product of the embeddings that the graph network learned. Items' features may complete them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dgl_dgcnhn.common.settings import Penalty, Weight
from dgl_dgcnhn.recommender.terms.content import FEATURE_MAP, feature_map, with_features
from dgl_dgcnhn.recommender.terms.term import Items, SharedSettings, Tables, Term
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.validation.scorers import DotProduct, Scorer, Users

if TYPE_CHECKING:
    from dgl_dgcnhn.recommender.terms.log import TrainingLog


class GraphSettings(SharedSettings):
    embeddings: Weight = 1.0
    """the weight of the embeddings' dot product"""
    feature_ridge: Penalty = 1.0
    """the L2 penalty of the regression from features to vectors"""
    feature_prior: Weight = 0.0
    """the vector that an item's features predict counts for as much as this many of its interactions"""


class Graph(Term[GraphSettings]):
    Settings = GraphSettings
    weights = ("embeddings",)
    stores_whole = (FEATURE_MAP,)
    reads_embeddings = True
    weight_in_similar = 1.0

    def fit(self, log: "TrainingLog", embeddings: Embeddings | None) -> Tables:
        if embeddings is None or log.features is None:
            return {}
        vectors_of = embeddings.dot_product().vectors_of
        return {FEATURE_MAP: feature_map(log.features, log.degree, vectors_of, self.settings.feature_ridge)}

    def completed(self, items: Items) -> Items:
        if items.embeddings is None or items.features is None:
            return items
        own = items.embeddings.item_ids
        mapping = items.learned[FEATURE_MAP]
        prior = self.settings.feature_prior
        mixed = with_features(items.embeddings.item_vectors, items.features[own], items.degree[own], mapping, prior)
        return replace(items, embeddings=items.embeddings.with_item_vectors(mixed))

    def scorers(self, items: Items) -> dict[str, Scorer]:
        return {"embeddings": items.embeddings.dot_product()} if items.embeddings else {}

    def likeness(self, items: Items, scorers: Mapping[str, Scorer], query: Users) -> np.ndarray:
        return DotProduct.of(items.directions).of_one(query)

    def export_weights(self) -> dict[str, float]:
        return {"embeddings": self.settings.embeddings}
