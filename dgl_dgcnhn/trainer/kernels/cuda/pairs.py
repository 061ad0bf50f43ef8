"""Dot products of sampled user and item rows on a GPU, without copying the rows out."""

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.trainer.kernels import stock
from dgl_dgcnhn.trainer.kernels.cuda.tiles import launch, load_rows, my_rows


@triton.jit
def _scores(
    USER_ROWS: tl.tensor, ITEM_ROWS: tl.tensor, USERS: tl.tensor, ITEMS: tl.tensor, OUT: tl.tensor, count: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    slot, live = my_rows(count, R)
    user = load_rows(USER_ROWS, tl.load(USERS + slot, live, 0), live, D, W)
    for n in range(N):
        item = load_rows(ITEM_ROWS, tl.load(ITEMS + slot * N + n, live, 0), live, D, W)
        tl.store(OUT + slot * N + n, tl.sum(user * item, 1), live)


@triton.jit
def _add_rows(
    X: tl.tensor, rows: tl.tensor, live: tl.tensor, tile: tl.tensor, D: tl.constexpr, W: tl.constexpr
) -> None:
    column = tl.arange(0, W)[None, :]
    tl.atomic_add(X + rows.to(tl.int64)[:, None] * D + column, tile, live[:, None] & (column < D), sem="relaxed")


@triton.jit
def _gradients(
    USER_ROWS: tl.tensor, ITEM_ROWS: tl.tensor, USERS: tl.tensor, ITEMS: tl.tensor, GRAD: tl.tensor,
    USER_GRAD: tl.tensor, ITEM_GRAD: tl.tensor, count: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    slot, live = my_rows(count, R)
    u = tl.load(USERS + slot, live, 0)
    user = load_rows(USER_ROWS, u, live, D, W)
    total = tl.zeros((R, W), tl.float32)
    for n in range(N):
        i = tl.load(ITEMS + slot * N + n, live, 0)
        grad = tl.load(GRAD + slot * N + n, live, 0.0)[:, None]
        total += grad * load_rows(ITEM_ROWS, i, live, D, W)
        _add_rows(ITEM_GRAD, i, live, grad * user, D, W)
    _add_rows(USER_GRAD, u, live, total, D, W)


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    out = user_rows.new_empty(items.shape)
    launch(_scores, len(users), user_rows.shape[1], user_rows, item_rows, users, items, out, N=items.shape[1])
    return out


def pair_gradients(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Like torch's own indexing, it adds in no fixed order unless deterministic algorithms are on."""
    if torch.are_deterministic_algorithms_enabled():
        return stock.pair_gradients(user_rows, item_rows, users, items, grad)
    user_grad = torch.zeros_like(user_rows)
    item_grad = torch.zeros_like(item_rows)
    arguments = user_rows, item_rows, users, items, grad, user_grad, item_grad
    launch(_gradients, len(users), user_rows.shape[1], *arguments, N=items.shape[1])
    return user_grad, item_grad
