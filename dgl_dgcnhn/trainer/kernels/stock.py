"""A step on a GPU from torch's own operators, with no Triton.

The CSR product stands in for DGL's SpMM, since both call cuSPARSE. The rest is `interface.BatchKernels`.
"""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dgl_dgcnhn.common import hashing
from dgl_dgcnhn.trainer.graph.relation import Adjacency, Relation

# torch has no arithmetic on uint64, but int64 sums and products wrap around to the same bits.
_GOLDEN, _FIRST, _SECOND = (int(c.astype(np.int64)) for c in (hashing.GOLDEN, hashing.FIRST, hashing.SECOND))


def _matrix(rows: Adjacency, columns: int) -> torch.Tensor:
    def build() -> torch.Tensor:
        ones = torch.ones(len(rows.indices), device=rows.indices.device)
        # cuSPARSE wants each row's columns in order.
        order = torch.argsort(rows.row_of_each_edge() * columns + rows.indices)
        with warnings.catch_warnings(action="ignore"):  # that sparse CSR support is in beta
            return torch.sparse_csr_tensor(rows.indptr.int(), rows.indices[order], ones, (len(rows), columns))

    return rows.derived("csr", build)


class _CsrSum(torch.autograd.Function):
    """Autograd's own backward would transpose the matrix at every call."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, relation: Relation) -> torch.Tensor:
        ctx.relation = relation
        return _matrix(relation.incoming, len(x)) @ x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _matrix(ctx.relation.outgoing, len(grad)) @ grad.contiguous(), None


def csr_sum(relation: Relation, x: torch.Tensor) -> torch.Tensor:
    return _CsrSum.apply(x, relation)


def weighted_sum(relation: Relation, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Both get a gradient, and no row is made for an edge."""
    rows = relation.incoming
    return F.embedding_bag(rows.indices, x, rows.indptr[:-1].int(), mode="sum", per_sample_weights=weights.flatten())


def padded_width(width: int) -> int:
    return width


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    """One item of each slot at a time, so that memory doesn't grow with the negatives."""
    of_users = user_rows[users]
    return torch.stack([(of_users * item_rows[column]).sum(1) for column in items.unbind(1)], 1)


def rival_gradients(scores: torch.Tensor, positives: int) -> torch.Tensor:
    slopes = (scores[:, None, positives:] - scores[:, :positives, None]).sigmoid_()
    return torch.cat([-slopes.sum(2), slopes.sum(1)], 1) / (slopes.shape[1] * slopes.shape[2])


def add_gradients(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor, grad: torch.Tensor,
    user_grad: torch.Tensor, item_grad: torch.Tensor,
) -> None:  # fmt: skip
    for column, weight in zip(items.unbind(1), grad.split(1, 1), strict=True):
        user_grad.index_add_(0, users.long(), weight * item_rows[column])
        item_grad.index_add_(0, column.long(), weight * user_rows[users])


def add_draws(rows: torch.Tensor, positives: int, draws: torch.Tensor) -> None:
    for some in (rows[:, :positives], rows[:, positives:]):
        if some.shape[1]:
            draws.index_add_(0, some.flatten().long(), draws.new_full((some.numel(),), 1 / some.shape[1]))


def _shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns `x >> bits` as if it were unsigned."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _mix(state: torch.Tensor | int, value: torch.Tensor) -> torch.Tensor:
    """Returns the bits of `hashing.mix`."""
    x = state + (value + 1) * _GOLDEN
    x = (x ^ _shifted(x, 30)) * _FIRST
    x = (x ^ _shifted(x, 27)) * _SECOND
    return x ^ _shifted(x, 31)


def _draws(key: int, step: torch.Tensor, slots: torch.Tensor, count: int) -> torch.Tensor:
    """Returns [slots, count] random 64-bit words."""
    return _mix(_mix(_mix(key, step), slots)[:, None], torch.arange(count, device=slots.device))


def _below(limit: torch.Tensor | int, words: torch.Tensor) -> torch.Tensor:
    """Returns the unsigned words modulo a limit under 2^31, half a word at a time."""
    return (((_shifted(words, 32) % limit) << 32) | (words & (2**32 - 1))) % limit


def draw_from(key: int, step: torch.Tensor, choices: torch.Tensor, count: int) -> torch.Tensor:
    slots = torch.arange(count, device=choices.device)
    return choices[_below(len(choices), _draws(key, step, slots, 1)[:, 0])]


def _unliked_below(liked: Adjacency, items: int) -> torch.Tensor:
    """Returns for each pair its user times `items`, plus the lower items that the user doesn't like. That ascends."""
    users = liked.row_of_each_edge()
    liked_below = torch.arange(len(users), device=users.device) - liked.indptr[users]
    return users * items + liked.indices - liked_below


def draw_items(
    key: int, step: torch.Tensor, slots: torch.Tensor, users: torch.Tensor, liked: Adjacency,
    item_position: torch.Tensor, positives: int, negatives: int,
) -> torch.Tensor:  # fmt: skip
    items = len(item_position)
    user = users.long()[:, None]
    start = liked.indptr[user]
    degree = liked.indptr[user + 1] - start
    words = _draws(key, step, slots, 1 + negatives)
    spread = torch.arange(positives, device=users.device) * degree // positives
    drawn = [liked.indices[start + (_below(degree, words[:, :1]) + spread) % degree].long()]
    if negatives:
        # The r-th item that is not liked is r, plus the number of liked items with at most r unliked ones below.
        r = _below(items - degree, words[:, 1:])
        keys = liked.derived("unliked below", lambda: _unliked_below(liked, items))
        drawn.append(r + torch.searchsorted(keys, user * items + r, right=True) - start)
    return item_position[torch.cat(drawn, 1)]
