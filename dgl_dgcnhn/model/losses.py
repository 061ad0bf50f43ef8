"""The losses, as sums over a rank's share of the batch."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from dgl_dgcnhn import buffers
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.kernels.fused import pair_scores

_SOFTMAX_BLOCK = {"cpu": 2**19, "cuda": 2**26}  # scores at a time


@dataclass(frozen=True)
class Batch:
    """int32 row numbers."""

    users: torch.Tensor  # [slots]
    items: torch.Tensor  # [slots, 1 + own negatives], the positive first
    shared: torch.Tensor | None = None  # [negatives], the same for every slot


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


class _LogSumExp(torch.autograd.Function):
    """log(sum(exp(rows @ negatives.T))) for each row, in blocks, so that the scores are never all held."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, negatives: torch.Tensor) -> torch.Tensor:
        ctx.block = max(1, _SOFTMAX_BLOCK[rows.device.type] // len(negatives))
        out = torch.cat([(block @ negatives.T).logsumexp(1) for block in rows.split(ctx.block)])
        ctx.save_for_backward(rows, negatives, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, negatives, out = ctx.saved_tensors
        grad_rows, grad_negatives = buffers.empty(rows), torch.zeros_like(negatives)
        blocks = (tensor.split(ctx.block) for tensor in (rows, out[:, None], grad[:, None], grad_rows))
        for block, log_sum, upstream, target in zip(*blocks, strict=True):
            # The floor keeps out denormal numbers, on which a CPU's matrix product crawls.
            shares = (block @ negatives.T).sub_(log_sum).clamp_(min=-50).exp_().mul_(upstream)
            torch.mm(shares, negatives, out=target)
            grad_negatives.addmm_(shares.T, block)
        return grad_rows, grad_negatives


def _with_hardest_negative(final: Embeddings, batch: Batch) -> torch.Tensor:
    """[slots, 2] items: the positive, and the candidate that the model now scores highest."""
    positives, candidates = batch.items[:, :1], batch.items[:, 1:]
    with torch.no_grad():
        hardest = pair_scores(final["user"], final["item"], batch.users, candidates).argmax(1, keepdim=True)
    return torch.cat([positives, candidates.gather(1, hardest)], 1)


def _log_sum_exp(final: Embeddings, users: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    negatives = final["item"].index_select(0, shared)
    if len(final["user"]) <= len(users):  # it depends on the user alone, and users repeat
        return _LogSumExp.apply(final["user"], negatives).index_select(0, users)
    return _LogSumExp.apply(final["user"].index_select(0, users), negatives)


def batch_loss(final: Embeddings, norms: Embeddings, batch: Batch, l2: float) -> torch.Tensor:
    """The sum over slots of softplus(rival - score(u, i)) + l2 / 2 * (|e_u|^2 + |e_i|^2 + |e_j|^2).

    `norms` holds the squared norms of the layer-0 rows. For BPR the rival is score(u, j). With shared negatives it is
    the log-sum-exp of their scores, which makes the first term a softmax cross entropy, and |e_j|^2 is their mean.
    """
    items = _with_hardest_negative(final, batch) if batch.items.shape[1] > 2 else batch.items
    scores = pair_scores(final["user"], final["item"], batch.users, items)
    user_norms, item_norms = norms["user"].flatten(), norms["item"].flatten()
    penalty = user_norms.index_select(0, batch.users).sum() + item_norms.index_select(0, items.flatten()).sum()
    if batch.shared is None:
        rival = scores[:, 1]
    else:
        rival = _log_sum_exp(final, batch.users, batch.shared)
        penalty = penalty + len(batch.users) * item_norms.index_select(0, batch.shared).mean()
    return F.softplus(rival - scores[:, 0]).sum() + l2 / 2 * penalty
