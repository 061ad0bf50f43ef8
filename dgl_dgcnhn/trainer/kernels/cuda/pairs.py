"""Dot products of sampled user and item rows on a GPU, without copying the rows out."""

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.trainer.kernels import stock
from dgl_dgcnhn.trainer.kernels.cuda.tiles import launch, load_rows, my_rows, store_rows

_UNROLL = tl.constexpr(4)


@triton.jit
def _scores(
    USER_ROWS: tl.tensor, ITEM_ROWS: tl.tensor, USERS: tl.tensor, ITEMS: tl.tensor, OUT: tl.tensor, count: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    slot, live = my_rows(count, R)
    user = load_rows(USER_ROWS, tl.load(USERS + slot, live, 0), live, D, W)
    # A tile of scores is stored at once. To store each alone would pass it through shared memory, between barriers.
    column = tl.arange(0, W)[None, :]
    for first in range(0, N, W):
        scores = tl.zeros((R, W), tl.float32)
        for done in range(first, tl.minimum(first + W, N), _UNROLL):
            for step in tl.static_range(_UNROLL):
                wanted = live & (done + step < N)
                item = load_rows(ITEM_ROWS, tl.load(ITEMS + slot * N + done + step, wanted, 0), wanted, D, W)
                scores = tl.where(first + column == done + step, tl.sum(user * item, 1)[:, None], scores)
        tl.store(OUT + slot[:, None] * N + first + column, scores, live[:, None] & (first + column < N))


@triton.jit
def _rival_gradients(
    SCORES: tl.tensor, OUT: tl.tensor, count: tl.tensor, P: tl.constexpr, D: tl.constexpr, W: tl.constexpr,
    R: tl.constexpr,
) -> None:  # fmt: skip
    slot, live = my_rows(count, R)
    scores = load_rows(SCORES, slot, live, D, W)
    column = tl.arange(0, W)[None, :]
    grad = tl.zeros((R, W), tl.float32)
    for n in range(P):
        positive = tl.load(SCORES + slot * D + n, live, 0.0)[:, None]
        slopes = tl.where((column >= P) & (column < D), tl.sigmoid(scores - positive), 0.0)
        grad += tl.where(column == n, -tl.sum(slopes, 1)[:, None], slopes)
    store_rows(OUT, slot, live, grad / (P * (D - P)), D, W)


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
    for done in range(0, N, _UNROLL):
        for step in tl.static_range(_UNROLL):
            wanted = live & (done + step < N)
            item = load_rows(ITEM_ROWS, tl.load(ITEMS + slot * N + done + step, wanted, 0), wanted, D, W)
            total += tl.load(GRAD + slot * N + done + step, wanted, 0.0)[:, None] * item
    _add_rows(USER_GRAD, u, live, total, D, W)
    # Apart from the loads, which spread a row over the threads in another way than the adds do.
    for n in range(N):
        grad = tl.load(GRAD + slot * N + n, live, 0.0)[:, None]
        _add_rows(ITEM_GRAD, tl.load(ITEMS + slot * N + n, live, 0), live, grad * user, D, W)


def pair_scores(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor
) -> torch.Tensor:
    out = user_rows.new_empty(items.shape)
    launch(_scores, len(users), user_rows.shape[1], user_rows, item_rows, users, items, out, N=items.shape[1])
    return out


def rival_gradients(scores: torch.Tensor, positives: int) -> torch.Tensor:
    out = torch.empty_like(scores)
    launch(_rival_gradients, len(scores), scores.shape[1], scores, out, P=positives)
    return out


def add_gradients(
    user_rows: torch.Tensor, item_rows: torch.Tensor, users: torch.Tensor, items: torch.Tensor, grad: torch.Tensor,
    user_grad: torch.Tensor, item_grad: torch.Tensor,
) -> None:  # fmt: skip
    """Like torch's own indexing, it adds in no fixed order unless deterministic algorithms are on."""
    arguments = user_rows, item_rows, users, items, grad, user_grad, item_grad
    if torch.are_deterministic_algorithms_enabled():
        stock.add_gradients(*arguments)
    else:
        launch(_gradients, len(users), user_rows.shape[1], *arguments, N=items.shape[1])


@triton.jit
def _draws(
    ROWS: tl.tensor, DRAWS: tl.tensor, count: tl.tensor, P: tl.constexpr, D: tl.constexpr, W: tl.constexpr,
    R: tl.constexpr,
) -> None:  # fmt: skip
    slot, live = my_rows(count, R)
    column = tl.arange(0, W)[None, :]
    drawn = live[:, None] & (column < D)
    rows = tl.load(ROWS + slot[:, None] * D + column, drawn, 0)
    shares = tl.zeros((R, W), tl.float32) + 1.0 / tl.where(column < P, P, tl.maximum(D - P, 1)).to(tl.float32)
    tl.atomic_add(DRAWS + rows, shares, drawn, sem="relaxed")


def add_draws(rows: torch.Tensor, positives: int, draws: torch.Tensor) -> None:
    if torch.are_deterministic_algorithms_enabled():
        stock.add_draws(rows, positives, draws)
    else:
        launch(_draws, len(rows), rows.shape[1], rows, draws, P=positives)
