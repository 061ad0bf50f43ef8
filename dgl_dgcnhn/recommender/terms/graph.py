"""The dot product of the embeddings that the graph network learned. Items' features may complete them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from dgl_dgcnhn.common.settings import Penalty, Weight
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import FeatureRows, Items, SharedSettings, Tables, Term
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.validation.scorers import DotProduct, Scorer, Users, tensor

FEATURE_MAP = "feature_map"  # the name under which it is stored
_MOST_ROWS = 50_000  # that it is fitted to: the items with the most interactions, whose vectors are the surest


def _ridge(rows: FeatureRows, targets: np.ndarray, sample_weights: np.ndarray, ridge: float) -> np.ndarray:
    """Conjugate gradients on all columns at once. scikit-learn takes them in turn, and each pass is then sparse."""
    shares = (sample_weights / sample_weights.sum())[:, None]
    mean_row = rows.transposed_times(shares)
    mean_target = shares.T @ targets

    def back(values: np.ndarray) -> np.ndarray:
        return rows.transposed_times(sample_weights[:, None] * (values - shares.T @ values))

    def normal(flat: np.ndarray) -> np.ndarray:
        slopes = flat.reshape(right.shape)
        return (back(rows.times(slopes)) + ridge * slopes).ravel()

    right = back(targets)
    flat, _ = cg(LinearOperator((right.size, right.size), normal, dtype=float), right.ravel(), rtol=1e-7)
    slopes = flat.reshape(right.shape)
    return np.vstack([slopes, mean_target - mean_row.T @ slopes]).astype(np.float32)


def feature_map(
    features: csr_array, degree: np.ndarray, vectors_of: Callable[[np.ndarray], Tensor], ridge: float
) -> np.ndarray:
    """[tokens + 1, dim]; the last row is the intercept. `vectors_of` may be a collective."""
    known = degree * (np.diff(features.indptr) > 0)
    known = known if known.any() else degree  # which leaves only the intercept
    fitted = np.sort(np.argsort(-known, kind="stable")[: min(np.count_nonzero(known), _MOST_ROWS)])
    sample_weights = np.sqrt(degree[fitted])
    vectors = vectors_of(fitted).double().cpu().numpy()
    return _ridge(
        FeatureRows.of(features[fitted].astype(np.float64)), vectors, sample_weights / sample_weights.mean(), ridge
    )


def predicted(features: csr_array, mapping: np.ndarray) -> np.ndarray:
    return features @ mapping[:-1] + mapping[-1]


def with_features(
    vectors: Tensor, features: csr_array, degree: np.ndarray, mapping: np.ndarray, prior: float
) -> Tensor:
    """An item's own vector counts by its interactions, and the predicted one by `prior`, or alone if it has none."""
    share = np.where(degree > 0, prior * (np.diff(features.indptr) > 0) / (prior + degree.clip(min=1)), 1)
    return vectors.lerp(
        tensor(predicted(features, mapping), vectors), tensor(share.astype(np.float32), vectors)[:, None]
    )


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

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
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
