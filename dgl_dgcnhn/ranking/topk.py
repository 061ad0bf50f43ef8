"""Exact top-k lists in bounded memory. Equal scores go to the lower item id, however the items arrive."""

import numpy as np
import torch
from scipy.sparse import csr_array

ITEM_BLOCK = 2**16
SCORES_AT_A_TIME = {"cpu": 2**22, "cuda": 2**27}


def _best_columns(scores: torch.Tensor, k: int) -> torch.Tensor:
    """In no particular order."""
    if k >= scores.shape[1]:
        return torch.arange(scores.shape[1], device=scores.device).expand(len(scores), -1)
    values, columns = scores.topk(k + 1)
    tied = (values[:, k - 1] == values[:, k]).nonzero().flatten()
    columns = columns[:, :k]
    if len(tied):  # torch would choose among the last equal scores at will
        rows, last = scores[tied], values[tied, k, None]
        earliest = -torch.arange(scores.shape[1], device=scores.device, dtype=scores.dtype)
        columns[tied] = torch.where(rows > last, 1.0, torch.where(rows == last, earliest, -torch.inf)).topk(k).indices
    return columns


class TopK:
    """The best items so far for each query row. `items` is [queries, k], with -1 where a list ran short."""

    def __init__(self, queries: torch.Tensor, k: int, excluded: csr_array) -> None:
        """`excluded` is queries x all item ids."""
        self.queries, self.excluded = queries, excluded
        self.scores = queries.new_full((len(queries), k), -torch.inf)
        self.items = torch.full_like(self.scores, -1, dtype=torch.int32)

    def offer(self, ids: np.ndarray, vectors: torch.Tensor) -> "TopK":
        """Score more items. `ids` ascend."""
        for start in range(0, len(ids), ITEM_BLOCK):
            self._offer_block(ids[start : start + ITEM_BLOCK], vectors[start : start + ITEM_BLOCK])
        return self

    def _offer_block(self, ids: np.ndarray, vectors: torch.Tensor) -> None:
        device, k = vectors.device, self.items.shape[1]
        hidden = self.excluded[:, ids]
        hidden_rows = torch.from_numpy(
            np.repeat(np.arange(hidden.shape[0], dtype=np.int32), np.diff(hidden.indptr))
        ).to(device)
        hidden_columns = torch.from_numpy(hidden.indices).to(device)
        block_ids, step = (
            torch.tensor(ids, dtype=torch.int32, device=device),
            SCORES_AT_A_TIME[device.type] // (len(ids) + k) or 1,
        )
        buffer, columns_first = vectors.new_empty(min(step, len(self.queries)), len(ids)), vectors.T.contiguous()
        for start in range(0, len(self.queries), step):
            rows = slice(start, min(start + step, len(self.queries)))
            scores = torch.mm(self.queries[rows], columns_first, out=buffer[: rows.stop - start])
            pairs = slice(hidden.indptr[start], hidden.indptr[rows.stop])
            scores[hidden_rows[pairs] - start, hidden_columns[pairs]] = -torch.inf
            columns = _best_columns(scores, k)
            items, by_id = torch.cat([self.items[rows], block_ids[columns]], 1).sort(1)
            merged = torch.cat([self.scores[rows], scores.gather(1, columns)], 1).gather(1, by_id)
            best, order = (part[:, :k] for part in merged.sort(dim=1, descending=True, stable=True))
            self.scores[rows], self.items[rows] = best, items.gather(1, order).masked_fill_(best == -torch.inf, -1)


def popular_candidates(degree: np.ndarray, k: int, most_excluded: int) -> np.ndarray:
    """The positions, ascending, of the only items that can enter a most-popular list. `degree` is in id order."""
    return np.sort(np.argsort(-degree, kind="stable")[: k + most_excluded])
