"""The items' features, for products with many vectors at once. A column of vectors fills its tokens for all items."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

_FEWEST_DENSE_TOKENS = 16


class FeatureRows(NamedTuple):
    """Items x tokens. Those that most items have are a dense table, which BLAS can multiply."""

    sparse: csr_array
    dense: np.ndarray
    dense_tokens: np.ndarray

    @staticmethod
    def of(features: csr_array) -> "FeatureRows":
        is_dense = 2 * np.bincount(features.indices, minlength=features.shape[1]) > features.shape[0]
        tokens = np.flatnonzero(is_dense)
        if len(tokens) < _FEWEST_DENSE_TOKENS:
            return FeatureRows(features, np.zeros((features.shape[0], 0), features.dtype), tokens[:0])
        others = features.copy()
        others.data[is_dense[others.indices]] = 0
        others.eliminate_zeros()
        return FeatureRows(others.copy(), features[:, tokens].toarray(), tokens)

    def take(self, items: np.ndarray) -> "FeatureRows":
        return FeatureRows(self.sparse[items], self.dense[items], self.dense_tokens)

    def times(self, by_token: np.ndarray) -> np.ndarray:
        product = self.sparse @ by_token
        if len(self.dense_tokens):
            product += self.dense @ by_token[self.dense_tokens]
        return product

    def transposed_times(self, by_item: np.ndarray) -> np.ndarray:
        product = self.sparse.T @ by_item
        product[self.dense_tokens] += self.dense.T @ by_item
        return product
