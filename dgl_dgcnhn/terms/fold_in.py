"""The graph's layers for a few users, against the items' stored layers. Needs no DGL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import expit

from dgl_dgcnhn.config import ModelConfig
from dgl_dgcnhn.kernels.norms import POWERS
from dgl_dgcnhn.network.mixing import Mixer
from dgl_dgcnhn.store.model import StoredModel
from dgl_dgcnhn.store.pairs import Pairs, are_in
from dgl_dgcnhn.terms.term import Items

Take = Callable[[np.ndarray], np.ndarray]  # the rows of some items
_A_FEW = 2  # rows: one user, before and after


class _Step(NamedTuple):
    h: torch.Tensor  # the users' input
    aggregates: list[torch.Tensor]
    edges: np.ndarray  # [normalizations, links]: their weights
    rows: np.ndarray  # the input of the items that any of the users has
    out: torch.Tensor


class FoldIn:
    """The users hear their items, which don't hear them. `base` is their layer 0, and `links` users x all items."""

    def __init__(
        self,
        config: ModelConfig,
        degree: Take,
        layers: Callable[[np.ndarray], Iterable[np.ndarray]],
        dense: Sequence[Any],
    ) -> None:
        """`layers` gives some items' rows in layers 0 to L - 1, and `dense` the weights of learned mixing."""
        self.config = config
        self._degree = degree
        self._layers = layers
        self._mixers = [Mixer(config) for _ in range(config.layers)]
        for weight, values in zip(torch.nn.ModuleList(self._mixers).parameters(), dense, strict=True):
            weight.data.copy_(torch.as_tensor(values))

    @staticmethod
    def of(stored: StoredModel) -> "FoldIn":
        dense = list(takewhile(lambda weight: weight is not None, map(stored.dense_weight, count())))
        return FoldIn(stored.config.model, stored.items.degree.take, stored.item_layers, dense)

    def _edges(self, links: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the items that any user has, each link's place among them, and [normalizations, links] weights."""
        items, columns = np.unique(links.indices, return_inverse=True)
        sizes = np.diff(links.indptr)
        theirs = self._degree(items).clip(min=1)[columns] ** -0.5
        own = sizes.repeat(sizes) ** -0.5
        weights = [theirs ** POWERS[norm][0] * own ** POWERS[norm][1] for norm in self.config.norms]
        return items, columns, np.array(weights, np.float32)

    def _steps(self, base: torch.Tensor, links: csr_array) -> Iterator[_Step]:
        items, columns, edges = self._edges(links)
        sizes = np.diff(links.indptr)
        # One product serves all normalizations, whose rows stand below one another.
        indptr = np.concatenate([[0], np.tile(sizes, len(edges)).cumsum()])
        stacked = csr_array((edges.ravel(), np.tile(columns, len(edges)), indptr), (len(indptr) - 1, len(items)))
        h = base
        for mixer, rows in zip(self._mixers, self._layers(items), strict=False):
            aggregates = list(torch.from_numpy((stacked @ rows).reshape(len(edges), *h.shape)))
            out = mixer(aggregates, h)
            yield _Step(h, aggregates, edges, rows, out)
            h = out

    def _embed_a_few(self, h: np.ndarray, links: csr_array) -> np.ndarray:
        """The paper's layers in NumPy, since for one user nearly all of torch's and SciPy's time is that of calling."""
        config = self.config
        items, columns, edges = self._edges(links)
        dense = np.zeros((2, len(h), len(items)), np.float32)
        dense[:, np.repeat(np.arange(len(h)), np.diff(links.indptr)), columns] = edges
        total = h
        for rows in self._layers(items):
            left, symmetric = dense @ rows
            difference = left - symmetric
            attention = expit(np.einsum("ud,ud->u", difference, 1 + h) / config.dim + config.left_bias)
            mixed = symmetric + attention[:, None] * difference
            h = h + mixed if config.residual else mixed
            total = total + h
        return total / (config.layers + 1) if config.holistic else h

    @torch.no_grad()
    def embed(self, base: torch.Tensor, links: csr_array) -> torch.Tensor:
        if self.config.is_hybrid and self.config.layers and len(base) <= _A_FEW:
            return torch.from_numpy(self._embed_a_few(base.numpy(), links))
        outputs = [base, *(step.out for step in self._steps(base, links))]
        return torch.stack(outputs).mean(0) if self.config.holistic else outputs[-1]

    @torch.no_grad()
    def by_item(self, base: torch.Tensor, links: csr_array) -> np.ndarray:
        """Returns [items, dim]: what each item of one user sends into its embedding, under the attention as it falls.

        With what remains of `base`, they add up to the embedding.
        """
        config = self.config
        parts = np.zeros((links.nnz, config.dim), np.float32)
        even = torch.full([len(config.norms)], 1 / len(config.norms))
        for layer, (mixer, step) in enumerate(zip(self._mixers, self._steps(base, links), strict=True), 1):
            carrying = config.layers - layer + 1 if config.residual else 1  # the outputs that hold its messages
            kept = carrying / (config.layers + 1) if config.holistic else config.residual or layer == config.layers
            shares = even if mixer.is_average else mixer.weights(step.aggregates, step.h)[0]
            parts += kept * (shares.numpy() @ step.edges)[:, None] * step.rows
        return parts


class FreshVectors:
    """Some users' vectors after what they have done since training, and what each of their items adds to them."""

    def __init__(
        self,
        stored: StoredModel,
        fold_in: FoldIn,
        items: Items,
        item_vectors: torch.Tensor,
        numbers: np.ndarray,
        degree: np.ndarray,
        liked: Pairs,
        gone: csr_array | None,
    ) -> None:
        """`liked`, and `gone`, which was disliked or returned, have a row for each of the users' `numbers`."""
        self._stored = stored
        self._fold_in = fold_in
        self._item_vectors = item_vectors
        self._numbers = numbers.clip(min=0)
        self._degree = degree
        self._layers = fold_in.config.layers

        self._width = len(items.degree)
        # Links are held as the pairs' keys, which spares one user the making of many small matrices.
        self._links = np.zeros(0, np.int64)
        if degree.any():
            links = stored.training_links().take_pairs(self._numbers, self._width)
            self._links = links.keys[degree[links.users] > 0]
        users = liked.users
        unlinked = ~are_in(liked.keys, self._links)
        is_heard = unlinked & (items.degree[liked.matrix.indices] > 0) & (self._layers > 0)
        kept = self._links if gone is None else self._links[~np.isin(self._links, Pairs(gone).keys)]
        self._links_now = np.sort(np.concatenate([kept, liked.keys[is_heard]]))
        self._changed = np.bincount(users[is_heard], minlength=len(degree)) > 0
        if gone is not None:
            self._changed[np.setdiff1d(self._links, kept) >> 32] = True

        def count(mask: np.ndarray) -> np.ndarray:
            return np.bincount(users[mask], minlength=len(degree))

        is_known = unlinked & ~items.untrained[liked.matrix.indices]
        self.cold = (degree == 0) & (count(is_known) == 0)
        # Vectors are averaged in for a model without layers, and for a user with only items that training never saw.
        is_averaged = is_known & ((count(is_heard) == 0) & ((degree == 0) | (self._layers == 0)))[users]
        self._shares = None
        if is_averaged.any():
            averaged = Pairs(liked.matrix).where(is_averaged)
            self._shares = averaged.valued((1 / (degree + averaged.sizes)[averaged.users]).astype(np.float32))

    @cached_property
    def _base(self) -> torch.Tensor:
        return torch.from_numpy(self._stored.users.weight.take(self._numbers) * (self._degree > 0)[:, None])

    def _matrix(self, rows: np.ndarray, *links: np.ndarray) -> csr_array:
        """Returns those rows of each of the sets of links, below one another."""
        chosen = [keys[are_in(keys >> 32, rows)] for keys in links]
        sizes = [np.bincount(keys >> 32, minlength=len(self._degree))[rows] for keys in chosen]
        items = np.concatenate(chosen).astype(np.int32)  # the lower half of each key
        return Pairs.of_rows(np.concatenate([[0], *sizes]).cumsum(), items, self._width).matrix

    def _vectors_of(self, items: np.ndarray) -> np.ndarray:
        return self._item_vectors[torch.from_numpy(items)].cpu().numpy()

    def moved(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns the vectors, moved by as much as the fresh events change the layers' output."""
        shares = self._shares
        own_share = (self._degree > 0) * (1 if shares is None else 1 - shares.sum(1))
        vectors = stored.cpu() * torch.from_numpy(own_share.astype(np.float32))[:, None]
        if self._layers and not len(self._links):  # all are new, and the layers make nothing of nothing
            vectors += self._fold_in.embed(
                torch.zeros_like(vectors), self._matrix(np.arange(len(vectors)), self._links_now)
            )
        elif self._layers and len(rows := np.flatnonzero(self._changed)):
            base = torch.from_numpy(self._base.numpy()[np.tile(rows, 2)])
            both = self._fold_in.embed(base, self._matrix(rows, self._links_now, self._links)).numpy()
            vectors.numpy()[rows] += both[: len(rows)] - both[len(rows) :]
        if shares is not None:
            items = np.unique(shares.indices)
            vectors += torch.from_numpy(shares[:, items] @ self._vectors_of(items))
        return vectors.to(stored.device)

    def parts(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns some of one user's items, and what each adds to its vector. The rest is the user's own layer 0."""
        shares = csr_array((1, 1), dtype=np.float32) if self._shares is None else self._shares[[row]]
        if shares.nnz or not self._layers or np.sum(self._links >> 32 == row) != self._degree[row]:
            return shares.indices, shares.data[:, None] * self._vectors_of(shares.indices)
        links = self._matrix(np.array([row]), self._links_now)
        return links.indices, self._fold_in.by_item(self._base[[row]], links)
