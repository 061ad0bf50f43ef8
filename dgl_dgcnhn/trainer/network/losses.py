"""The losses, as sums over a rank's share of the batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.kernels.fused import pair_scores
from dgl_dgcnhn.trainer.settings import Kernel, Loss

PairScores = Callable[[torch.Tensor], torch.Tensor]  # of the batch's users for [slots, n] items


@dataclass(frozen=True)
class Batch:
    """int32 row numbers."""

    users: torch.Tensor  # [slots]
    items: torch.Tensor  # [slots, 1 + negatives], the positive first


class _SquaredNorms(torch.autograd.Function):
    """With one pass over the table each way, where autograd's makes several temporary ones."""

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(table)
        return torch.linalg.vector_norm(table, dim=1, keepdim=True).square_()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        (table,) = ctx.saved_tensors
        return torch.mul(table, 2 * grad, out=buffers.empty(table))


def squared_norms(table: torch.Tensor) -> torch.Tensor:
    """[rows, 1]"""
    return _SquaredNorms.apply(table)


def _bpr(score: PairScores, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The rival is the score of the negative, or of the candidate that the model now scores highest."""
    if items.shape[1] > 2:
        positives = items[:, :1]
        candidates = items[:, 1:]
        with torch.no_grad():
            hardest = score(candidates).argmax(1, keepdim=True)
        items = torch.cat([positives, candidates.gather(1, hardest)], 1)
    scores = score(items)
    return items, scores, scores[:, 1]


def _softmax(score: PairScores, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The rival is the log-sum-exp of the negatives' scores, which makes the loss a cross entropy."""
    scores = score(items)
    return items, scores, scores[:, 1:].logsumexp(1)


# Each gives the items that count, with the positive first; their scores; and each slot's rival.
_LOSSES = {"bpr": _bpr, "softmax": _softmax}


def batch_loss(
    final: ByNodeType,
    norms: ByNodeType,
    batch: Batch,
    l2: float,
    loss: Loss = "bpr",
    total: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    kernel: Kernel = "auto",
) -> torch.Tensor:
    """The sum over slots of softplus(rival - score(u, i)) + l2 / 2 * (|e_u|^2 + |e_i|^2 + |e_j|^2).

    `norms` holds the squared norms of the layer-0 rows, and |e_j|^2 is the mean over the negatives that count.
    Where the tables hold only some columns, `total` adds the other columns' terms to a sum.
    """

    def score(items: torch.Tensor) -> torch.Tensor:
        return total(pair_scores(final["user"], final["item"], batch.users, items, kernel))

    items, scores, rival = _LOSSES[loss](score, batch.items)
    user_norms = norms["user"].flatten().index_select(0, batch.users)
    item_norms = norms["item"].flatten().index_select(0, items.flatten()).view(items.shape)
    share = 1 / (items.shape[1] - 1)
    penalty = user_norms.sum() + item_norms.sum() * share
    if share < 1:
        penalty = penalty + item_norms[:, 0].sum() * (1 - share)
    return F.softplus(rival - scores[:, 0]).sum() + l2 / 2 * total(penalty)
