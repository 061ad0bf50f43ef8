"""Exact top-k lists in bounded memory. Equal scores go to the lower item id, however the items arrive."""

from dataclasses import dataclass

import numpy as np
import torch

from dgl_dgcnhn.ranking.scorers import AddScores, Scorer, Users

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


@dataclass(frozen=True)
class Lists:
    """[users, k], best first."""

    items: torch.Tensor  # -1 where a list ran short
    scores: torch.Tensor


def _offer(lists: Lists, users: Users, ids: np.ndarray, add_scores: AddScores) -> None:
    """Merges a block of items into the lists."""
    device, k = lists.items.device, lists.items.shape[1]
    hidden = users.seen[:, ids]
    row_of_entry = np.repeat(np.arange(len(users), dtype=np.int32), np.diff(hidden.indptr))
    hidden_rows, hidden_columns = (torch.from_numpy(x).to(device) for x in (row_of_entry, hidden.indices))
    block_ids = torch.tensor(ids, dtype=torch.int32, device=device)
    step = SCORES_AT_A_TIME[device.type] // (len(ids) + k) or 1
    buffer = lists.scores.new_empty(min(step, len(users)), len(ids))
    for start in range(0, len(users), step):
        rows = slice(start, min(start + step, len(users)))
        scores = buffer[: rows.stop - start].zero_()
        add_scores(users[rows], scores, 1.0)
        pairs = slice(hidden.indptr[start], hidden.indptr[rows.stop])
        scores[hidden_rows[pairs] - start, hidden_columns[pairs]] = -torch.inf
        columns = _best_columns(scores, k)
        items, by_id = torch.cat([lists.items[rows], block_ids[columns]], 1).sort(1)
        merged = torch.cat([lists.scores[rows], scores.gather(1, columns)], 1).gather(1, by_id)
        best, order = (part[:, :k] for part in merged.sort(dim=1, descending=True, stable=True))
        lists.scores[rows], lists.items[rows] = best, items.gather(1, order).masked_fill_(best == -torch.inf, -1)


def top_k(scorer: Scorer, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
    """Each user's best unseen ones of `items`, which ascend and are all items by default."""
    items = np.arange(users.seen.shape[1]) if items is None else items
    scores = users.vectors.new_full((len(users), min(k, len(items))), -torch.inf)
    lists = Lists(torch.full_like(scores, -1, dtype=torch.int32), scores)
    items = scorer.shortlist(items, k + int(np.diff(users.seen.indptr).max(initial=0)))
    for start in range(0, len(items), ITEM_BLOCK):
        block = items[start : start + ITEM_BLOCK]
        _offer(lists, users, block, scorer.against(block))
    return lists


@dataclass(frozen=True)
class Ranker:
    """A model's lists. `fallback` serves the cold users, whom training learned nothing about."""

    scorer: Scorer
    fallback: Scorer

    def lists(self, users: Users, cold: np.ndarray, k: int, items: np.ndarray | None = None) -> Lists:
        lists = top_k(self.scorer, users, k, items)
        if cold.any():
            rows, instead = torch.from_numpy(cold).to(lists.items.device), top_k(self.fallback, users[cold], k, items)
            lists.items[rows], lists.scores[rows] = instead.items, instead.scores
        return lists
