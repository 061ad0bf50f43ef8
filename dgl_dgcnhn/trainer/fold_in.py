"""The graph's layers for some users, against the items' stored layers.

It is NumPy, since for one user nearly all of torch's time would be that of calling it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.trainer.kernels.interface import POWERS
from dgl_dgcnhn.trainer.settings import ModelConfig

_FEW_USERS = 2  # for whom a dense matrix of links is quicker to make than a sparse one
_LEAKY_SLOPE = 0.01


class FoldIn:
    """Users receive from their items, and send nothing back. `base` is their layer 0, and `links` users x items."""

    def __init__(
        self,
        config: ModelConfig,
        degree: Callable[[np.ndarray], np.ndarray],
        layers: Callable[[np.ndarray], Iterable[np.ndarray]],
        dense: Sequence[np.ndarray],
    ) -> None:
        """`layers` gives some items' rows in layers 0 to L - 1, and `dense` the weights of learned mixing."""
        self._config = config
        self._degree = degree
        self._layers = layers
        self._dense = dense

    def _attention(self, layer: int, aggregates: np.ndarray, h: np.ndarray) -> np.ndarray:
        """Returns [normalizations, users] weights, as `network.mixing.Mixer` has them."""
        config = self._config
        if config.mixing == "average" or len(aggregates) == 1:
            return np.full(aggregates.shape[:2], 1 / len(aggregates), np.float32)
        if config.mixing == "learned":
            hidden = (aggregates * (1 + h)) @ self._dense[2 * layer].T
            scores = np.maximum(hidden, _LEAKY_SLOPE * hidden) @ self._dense[2 * layer + 1][0]
        else:
            scores = np.einsum("nud,ud->nu", aggregates, 1 + h) / config.dim
        scores[0] += config.left_bias
        powers = np.exp(scores - np.maximum.reduce(scores))
        return powers / np.add.reduce(powers)

    def _steps(self, h: np.ndarray, links: csr_array) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields each layer's output, its attention, the links' weights by normalization, and their items' rows."""
        items, columns = np.unique(links.indices, return_inverse=True)
        sizes = np.diff(links.indptr)
        theirs = self._degree(items).clip(min=1)[columns] ** -0.5
        own = sizes.repeat(sizes) ** -0.5
        edges = np.array([theirs ** POWERS[x][0] * own ** POWERS[x][1] for x in self._config.norms], np.float32)
        # One product serves all normalizations, whose rows stand below one another.
        if len(h) <= _FEW_USERS:
            stacked: Any = np.zeros((len(edges), len(h), len(items)), np.float32)
            stacked[:, np.arange(len(h)).repeat(sizes), columns] = edges
        else:
            indptr = np.concatenate([[0], np.tile(sizes, len(edges)).cumsum()])
            stacked = csr_array((edges.ravel(), np.tile(columns, len(edges)), indptr), (len(indptr) - 1, len(items)))
        for layer, rows in enumerate(self._layers(items)):
            aggregates = (stacked @ rows).reshape(len(edges), *h.shape)
            attention = self._attention(layer, aggregates, h)
            mixed = np.einsum("nu,nud->ud", attention, aggregates)
            h = h + mixed if self._config.residual else mixed
            yield h, attention, edges, rows

    def embed(self, base: np.ndarray, links: csr_array) -> np.ndarray:
        total = last = base
        for last, *_ in self._steps(base, links):
            total = total + last
        return total / (self._config.layers + 1) if self._config.holistic else last

    def by_item(self, base: np.ndarray, links: csr_array) -> np.ndarray:
        """Returns [items, dim]: what each item of one user sends into its embedding, under the attention as it falls.

        With what remains of `base`, they add up to the embedding.
        """
        config = self._config
        parts = np.zeros((links.nnz, config.dim), np.float32)
        for layer, (_, attention, edges, rows) in enumerate(self._steps(base, links), 1):
            carrying = config.layers - layer + 1 if config.residual else 1  # the outputs that hold its messages
            kept = carrying / (config.layers + 1) if config.holistic else config.residual or layer == config.layers
            parts += kept * (attention[:, 0] @ edges)[:, None] * rows
        return parts
