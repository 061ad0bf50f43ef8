"""Vectors from the items' features: a ridge regression, fitted to the vectors that training gave."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.terms.feature_rows import FeatureRows

_MOST_TEACHERS = 50_000  # the items with the most interactions, whose vectors are the surest


def _ridge(rows: FeatureRows, targets: np.ndarray, trust: np.ndarray, ridge: float) -> np.ndarray:
    """Conjugate gradients on all columns at once. scikit-learn takes them in turn, and each pass is then sparse."""
    from scipy.sparse.linalg import LinearOperator, cg

    shares = (trust / trust.sum())[:, None]
    mean_row = rows.transposed_times(shares)
    mean_target = shares.T @ targets

    def back(values: np.ndarray) -> np.ndarray:
        return rows.transposed_times(trust[:, None] * (values - shares.T @ values))

    def normal(flat: np.ndarray) -> np.ndarray:
        slopes = flat.reshape(right.shape)
        return (back(rows.times(slopes)) + ridge * slopes).ravel()

    right = back(targets)
    flat, _ = cg(LinearOperator((right.size, right.size), normal, dtype=float), right.ravel(), rtol=1e-7)
    slopes = flat.reshape(right.shape)
    return np.vstack([slopes, mean_target - mean_row.T @ slopes]).astype(np.float32)


def feature_map(
    features: csr_array, degree: np.ndarray, vectors_of: Callable[[np.ndarray], torch.Tensor], ridge: float
) -> np.ndarray:
    """[tokens + 1, dim]; the last row is the intercept. `vectors_of` may be a collective."""
    known = degree * (np.diff(features.indptr) > 0)
    known = known if known.any() else degree  # which leaves only the intercept
    teachers = np.sort(np.argsort(-known, kind="stable")[: min(np.count_nonzero(known), _MOST_TEACHERS)])
    trust = np.sqrt(degree[teachers])
    vectors = vectors_of(teachers).double().cpu().numpy()
    return _ridge(FeatureRows.of(features[teachers].astype(np.float64)), vectors, trust / trust.mean(), ridge)


def predicted(features: csr_array, mapping: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(features @ mapping[:-1] + mapping[-1])


def with_features(
    vectors: torch.Tensor, features: csr_array, degree: np.ndarray, mapping: np.ndarray, prior: float
) -> torch.Tensor:
    """An item's own vector counts by its interactions, and the predicted one by `prior`, or alone if it has none."""
    share = np.where(degree > 0, prior * (np.diff(features.indptr) > 0) / (prior + degree.clip(min=1)), 1)
    shares = torch.from_numpy(share.astype(np.float32)).to(vectors.device)[:, None]
    return torch.lerp(vectors, predicted(features, mapping).to(vectors.device), shares)
