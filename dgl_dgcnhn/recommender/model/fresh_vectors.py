"""Moves users' vectors by what they have done since training."""

from functools import cached_property
from typing import cast

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import Pairs, are_in
from dgl_dgcnhn.recommender.terms.term import Items
from dgl_dgcnhn.trainer.embeddings import StoredEmbeddings
from dgl_dgcnhn.trainer.validation.scorers import tensor


class FreshVectors:
    """Some users' vectors after what they have done since training, and what each of their items adds to them."""

    def __init__(
        self, items: Items, numbers: np.ndarray, degree: np.ndarray, liked: Pairs, gone: csr_array | None = None
    ) -> None:
        """`liked`, and `gone`, which was disliked or returned, have a row for each of the users' `numbers`."""
        self._embeddings = cast(StoredEmbeddings, items.embeddings)  # any will do for users who are all new
        self._numbers = numbers.clip(min=0)
        self._degree = degree
        self._layers = self._embeddings.config.layers

        self._width = len(items.degree)
        # Links are held as the pairs' keys, which spares one user the making of many small matrices.
        self._links = np.zeros(0, np.int64)
        if degree.any():
            links = self._embeddings.training_links().take_pairs(self._numbers, self._width)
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
    def _base(self) -> np.ndarray:
        return self._embeddings.users.weight.take(self._numbers) * (self._degree > 0)[:, None]

    def _matrix(self, rows: np.ndarray, *links: np.ndarray) -> csr_array:
        """Returns those rows of each of the sets of links, below one another."""
        chosen = [keys[are_in(keys >> 32, rows)] for keys in links]
        sizes = [np.bincount(keys >> 32, minlength=len(self._degree))[rows] for keys in chosen]
        items = np.concatenate(chosen).astype(np.int32)  # the lower half of each key
        return Pairs.of_rows(np.concatenate([[0], *sizes]).cumsum(), items, self._width).matrix

    def _vectors_of(self, items: np.ndarray) -> np.ndarray:
        return self._embeddings.dot_product().vectors_of(items).cpu().numpy()

    def moved(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns the vectors, moved by as much as the fresh events change the layers' output."""
        shares = self._shares
        own_share = (self._degree > 0) * (1 if shares is None else 1 - shares.sum(1))
        vectors = stored.cpu().numpy() * own_share.astype(np.float32)[:, None]
        embed = self._embeddings.fold_in.embed
        if self._layers and not len(self._links):  # all are new, and the layers make nothing of nothing
            vectors += embed(np.zeros_like(vectors), self._matrix(np.arange(len(vectors)), self._links_now))
        elif self._layers and len(rows := np.flatnonzero(self._changed)):
            both = embed(self._base[np.tile(rows, 2)], self._matrix(rows, self._links_now, self._links))
            vectors[rows] += both[: len(rows)] - both[len(rows) :]
        if shares is not None:
            items = np.unique(shares.indices)
            vectors += shares[:, items] @ self._vectors_of(items)
        return tensor(vectors, stored)

    def parts(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns some of one user's items, and what each adds to its vector. The rest is the user's own layer 0."""
        shares = csr_array((1, 1), dtype=np.float32) if self._shares is None else self._shares[[row]]
        if shares.nnz or not self._layers or np.sum(self._links >> 32 == row) != self._degree[row]:
            return shares.indices, shares.data[:, None] * self._vectors_of(shares.indices)
        links = self._matrix(np.array([row]), self._links_now)
        return links.indices, self._embeddings.fold_in.by_item(self._base[[row]], links)
