"""The losses, as sums over a rank's share of the batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from dgl_dgcnhn.common import buffers
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.kernels.choice import batch_kernels
from dgl_dgcnhn.trainer.kernels.fused import padded
from dgl_dgcnhn.trainer.kernels.interface import BatchKernels
from dgl_dgcnhn.trainer.settings import Kernel, Loss


class ColumnGroup(Protocol):
    """The ranks that have the tables' other columns, and this one."""

    size: int

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]: ...


@dataclass(frozen=True)
class Batch:
    """int32 row numbers. A slot has one user, some of its items, and equally many negatives for each of its rivals."""

    users: torch.Tensor  # [slots]
    items: torch.Tensor  # [slots, positives + rivals x negatives]
    positives: int = 1
    rivals: int = 1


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


Rivals = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def _bpr(items: torch.Tensor, scores: torch.Tensor) -> Rivals:
    """A rival is the negative that the model now scores highest."""
    best, hardest = scores.max(2, keepdim=True)
    return best[..., 0], items.gather(2, hardest), None


def _softmax(items: torch.Tensor, scores: torch.Tensor) -> Rivals:
    """A rival is the log-sum-exp of its negatives' scores, which makes the loss a cross entropy."""
    rivals = scores.logsumexp(2, keepdim=True)
    return rivals[..., 0], items, (scores - rivals).exp_()


# From [slots, rivals, negatives], each gives the rivals' scores, the negatives that count, and their shares in a rival.
_LOSSES = {"bpr": _bpr, "softmax": _softmax}


def _of_scores(
    batch: Batch, scores: torch.Tensor, loss: Loss, kernels: BatchKernels
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the slots' summed loss, the items that count, and the gradient of those items' scores."""
    first = batch.positives
    items = batch.items
    shares = None
    if (negatives := (items.shape[1] - first) // batch.rivals) > 1:
        by_rival = (x[:, first:].unflatten(1, (batch.rivals, negatives)) for x in (items, scores))
        rivals, counted, shares = _LOSSES[loss](*by_rival)
        items = torch.cat([items[:, :first], counted.flatten(1)], 1)
        scores = torch.cat([scores[:, :first], rivals], 1)
    # The value is only reported, so some pairs stand in for all. The gradient is that of all.
    some = min(first, batch.rivals)
    value = F.softplus(scores[:, first : first + some] - scores[:, :some]).sum() / some
    grad = kernels.rival_gradients(scores, first)
    if shares is not None:
        grad = torch.cat([grad[:, :first], (shares * grad[:, first:, None]).flatten(1)], 1)
    return value, items, grad


def _scored(
    pieces: Iterable[Batch], score: Callable[[Batch], torch.Tensor], columns: ColumnGroup | None
) -> Iterator[tuple[Batch, torch.Tensor]]:
    """Yields each piece with its scores. On column ranks, those are summed while the pieces around it are worked on."""
    if columns is None:
        yield from ((batch, score(batch)) for batch in pieces)
        return
    under_way = []
    for batch in pieces:
        under_way.append((batch, columns.start_sum(score(batch))))
        if len(under_way) > 1:
            earlier, arrival = under_way.pop(0)
            yield earlier, arrival()
    yield from ((batch, arrival()) for batch, arrival in under_way)


class _RankingLoss(torch.autograd.Function):
    """Forward takes the gradient too, so that no piece of the batch is kept. It also counts each row's draws."""

    @staticmethod
    def forward(
        ctx: Any, user_rows: torch.Tensor, item_rows: torch.Tensor, pieces: Iterable[Batch], loss: Loss,
        columns: ColumnGroup | None, kernels: BatchKernels,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
        tables = user_rows, item_rows
        ctx.gradients = [buffers.empty(rows).zero_() for rows in tables]
        user_draws, item_draws = (rows.new_zeros(len(rows)) for rows in tables)
        summed = user_rows.new_zeros(())
        for batch, scores in _scored(pieces, lambda x: kernels.pair_scores(*tables, x.users, x.items), columns):
            value, items, grad = _of_scores(batch, scores, loss, kernels)
            summed += value
            kernels.add_gradients(*tables, batch.users, items, grad, *ctx.gradients)
            kernels.add_draws(batch.users[:, None], 1, user_draws)
            kernels.add_draws(items, batch.positives, item_draws)
        ctx.mark_non_differentiable(user_draws, item_draws)
        return summed, user_draws, item_draws

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        user_grad, item_grad = vars(ctx).pop("gradients")
        return user_grad.mul_(grad), item_grad.mul_(grad), None, None, None, None


def batch_loss(
    final: ByNodeType,
    norms: ByNodeType,
    pieces: Iterable[Batch],
    l2: float,
    loss: Loss = "bpr",
    columns: ColumnGroup | None = None,
    kernel: Kernel = "auto",
) -> torch.Tensor:
    """The sum over slots of softplus(rival - score(u, i)) + l2 / 2 * (|e_u|^2 + |e_i|^2 + |e_j|^2).

    Each term is a mean over the slot's positives i, its rivals, and the negatives j that count. `norms` holds the
    squared norms of the layer-0 rows. On column ranks, the loss is the mean of their results.
    """
    kernels = batch_kernels(final["user"].device, kernel)
    tables = (padded(final[ntype], kernels) for ntype in ("user", "item"))
    value, user_draws, item_draws = _RankingLoss.apply(*tables, pieces, loss, columns, kernels)
    penalty = (norms["user"].flatten() * user_draws).sum() + (norms["item"].flatten() * item_draws).sum()
    if columns:  # each rank has the whole `value`, but only its own columns' penalty. This spares an all-reduce
        penalty = penalty + (columns.size - 1) * penalty.detach()
    return value + l2 / 2 * penalty
