"""Vectors from the items' features: a ridge regression, fitted to the vectors that training gave."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.recommender.terms.feature_rows import FeatureRows
from dgl_dgcnhn.trainer.validation.scorers import tensor

if TYPE_CHECKING:
    from torch import Tensor

FEATURE_MAP = "feature_map"  # the name under which it is stored
_MOST_ROWS = 50_000  # that it is fitted to: the items with the most interactions, whose vectors are the surest


def _ridge(rows: FeatureRows, targets: np.ndarray, sample_weights: np.ndarray, ridge: float) -> np.ndarray:
    """Conjugate gradients on all columns at once. scikit-learn takes them in turn, and each pass is then sparse."""
    from scipy.sparse.linalg import LinearOperator, cg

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
    features: csr_array, degree: np.ndarray, vectors_of: Callable[[np.ndarray], "Tensor"], ridge: float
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
    vectors: "Tensor", features: csr_array, degree: np.ndarray, mapping: np.ndarray, prior: float
) -> "Tensor":
    """An item's own vector counts by its interactions, and the predicted one by `prior`, or alone if it has none."""
    share = np.where(degree > 0, prior * (np.diff(features.indptr) > 0) / (prior + degree.clip(min=1)), 1)
    return vectors.lerp(
        tensor(predicted(features, mapping), vectors), tensor(share.astype(np.float32), vectors)[:, None]
    )
