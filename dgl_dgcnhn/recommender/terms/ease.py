"""EASE (Steck, 2019): every item regressed on all the others, in closed form."""

import time

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.validation.scorers import AddScores, Scorer, Users

MAX_SIDE = 12_000  # of the matrix that is inverted
MAX_VALUES = 2**28  # that are kept


def ease_allowed(shape: tuple[int, int]) -> bool:
    return min(shape) <= MAX_SIDE and min(shape) * shape[1] <= MAX_VALUES


def check_ease(shape: tuple[int, int]) -> None:
    if not ease_allowed(shape):
        raise UserError(
            f"EASE needs at most {MAX_SIDE:,} users or items, and at most {MAX_VALUES:,} for the fewer of them "
            "times the items. Use blend.method=regression"
        )


def solving_seconds(shape: tuple[int, int]) -> float:
    """Returns about how long one solution takes, from this machine's speed on a small matrix."""
    small = torch.eye(1024)
    torch.cholesky_inverse(small)
    start = time.perf_counter()
    torch.cholesky_inverse(torch.linalg.cholesky(small))
    return (time.perf_counter() - start) * (min(shape) / 1024) ** 2.7


class Ease(Scorer):
    """With P = (X'X + ridge I)^-1, the weight of item i toward item j is -P_ij / P_jj, which is `basis[i] . keys[j]`.

    With fewer users than items, Woodbury's identity inverts XX' instead, and an item's basis row is its users.
    """

    def __init__(self, train: csr_array, ridge: float) -> None:
        check_ease(train.shape)
        rows = train.astype(np.float32)
        self._basis = rows.T.tocsr() if rows.shape[0] < rows.shape[1] else None
        gram = torch.from_numpy((rows.T @ rows if self._basis is None else rows @ self._basis).toarray())
        gram.diagonal().add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise UserError(f"EASE can't be solved with a ridge of {ridge:g}. Raise blend.ridge.")
        del gram
        inverse = torch.cholesky_inverse(factor).contiguous().numpy()
        if self._basis is None:
            self._keys = np.divide(inverse, -inverse.diagonal()[:, None], out=inverse)
        else:
            self._keys = self._basis @ inverse
            self._keys /= (1 - self._basis.multiply(self._keys).sum(1))[:, None]
        self._to_itself = self._keys.diagonal() if self._basis is None else self._basis.multiply(self._keys).sum(1)

    def weights_toward(self, targets: np.ndarray) -> np.ndarray:
        """[targets, source items]"""
        weights = self._keys[targets] if self._basis is None else (self._basis @ self._keys[targets].T).T
        weights[np.arange(len(targets)), targets] = 0
        return weights

    def against(self, items: np.ndarray) -> AddScores:
        def add(users: Users, out: torch.Tensor, weight: float) -> None:
            seen = users.history.matrix.astype(np.float32)
            if self._basis is None:
                scores = torch.from_numpy(seen @ columns)
            else:
                scores = torch.from_numpy((seen @ self._basis).toarray()) @ torch.from_numpy(columns)
            liked = seen[:, items].tocoo()
            scores.numpy()[liked.row, liked.col] -= self._to_itself[items[liked.col]]
            out.add_(scores.to(out.device), alpha=weight)

        columns = np.ascontiguousarray(self._keys[items].T)
        return add
