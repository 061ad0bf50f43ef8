"""Accuracy and diversity of top-k lists."""

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.trainer.validation.topk import row_blocks

# The paper's groups, by training interactions.
DEGREE_GROUPS = {"0-20": (0, 20), "21-70": (21, 70), "71+": (71, np.inf)}


def in_groups(degree: np.ndarray) -> dict[str, np.ndarray]:
    return {name: (degree >= low) & (degree <= high) for name, (low, high) in DEGREE_GROUPS.items()}


def hits(lists: torch.Tensor, truth: csr_array) -> torch.Tensor:
    """Whether each listed item is in its user's row of `truth`, whose rows are sorted."""
    if not truth.nnz:
        return torch.zeros_like(lists, dtype=torch.bool)
    indptr, indices = (torch.from_numpy(array).to(lists.device) for array in (truth.indptr, truth.indices))
    starts = torch.arange(len(lists), device=lists.device) * truth.shape[1]
    pairs = starts.repeat_interleave(indptr.diff()) + indices
    hit = lists >= 0
    for rows in row_blocks(lists):
        listed = starts[rows, None] + lists[rows]
        hit[rows] &= pairs[torch.searchsorted(pairs, listed).clamp_(max=len(pairs) - 1)] == listed
    return hit


def accuracy(hit: torch.Tensor, relevant: torch.Tensor, k: int) -> dict[str, torch.Tensor]:
    """Recall and NDCG for each user. `relevant` counts the user's held-out items."""
    hit = hit[:, :k]
    gain = 1 / torch.log2(torch.arange(2, hit.shape[1] + 2, device=hit.device, dtype=torch.float64))
    ideal = gain.cumsum(0)[relevant.clamp(max=hit.shape[1]) - 1]
    return {"recall": hit.sum(1).double() / relevant, "ndcg": (hit * gain).sum(1) / ideal}


def exposure(lists: torch.Tensor, items: int) -> torch.Tensor:
    """How many lists hold each item."""
    return torch.bincount(lists.flatten() + 1, minlength=items + 1)[1:]  # past the -1 of a short list


def diversity(counts: torch.Tensor) -> dict[str, float]:
    shares = counts[counts > 0].double() / counts.sum()
    return {"coverage": len(shares) / len(counts), "entropy": float((shares * (1 / shares).log2()).sum())}
