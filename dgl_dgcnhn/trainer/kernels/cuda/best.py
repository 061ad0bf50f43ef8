"""Exact top k on a GPU. A program keeps its users' lists in registers, and scores a tile of items at a time."""

from typing import Any

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.trainer.kernels.cuda.tiles import OPTIONS, my_rows
from dgl_dgcnhn.trainer.kernels.interface import ItemBlock, UserBlock
from dgl_dgcnhn.trainer.kernels.links import columns_of

# The sides of a tile. `tl.dot` needs at least 16 of each.
_USERS = 16
_ITEMS = 128
_COLUMNS = 32
_EXTRAS_AT_A_TIME = 2**27
_NO_ID = tl.constexpr(2**31 - 1)


@triton.jit
def _enter(tile: tl.tensor, ids: tl.tensor, items: tl.tensor, scores: tl.tensor, K: tl.constexpr) -> Any:
    """Swaps each list's worst for the tile's best, until no list gains."""
    slot = tl.arange(0, K)[None, :]
    gaining = tl.max(tl.where(tl.max(tile, 1) >= tl.min(scores, 1), 1, 0))
    while gaining > 0:
        best = tl.max(tile, 1)[:, None]
        worst = tl.min(scores, 1)[:, None]
        best_id = tl.min(tl.where(tile == best, ids, _NO_ID), 1)[:, None]
        worst_id = tl.max(tl.where(scores == worst, items, -1), 1)[:, None]
        worst_slot = tl.max(tl.where((scores == worst) & (items == worst_id), slot, 0), 1)[:, None]
        gains = (best > worst) | ((best == worst) & (best_id < worst_id))
        swapped = gains & (slot == worst_slot)
        items = tl.where(swapped, best_id, items)
        scores = tl.where(swapped, best, scores)
        tile = tl.where(ids == best_id, float("-inf"), tile)
        gaining = tl.max(gains.to(tl.int32))
    return items, scores


@triton.jit
def _scan(
    USERS: tl.tensor, VECTORS: tl.tensor, IDS: tl.tensor, BIAS: tl.tensor, EXTRA: tl.tensor, ITEMS: tl.tensor,
    SCORES: tl.tensor, scale: tl.tensor, k: tl.tensor, size: tl.tensor, count: tl.tensor,
    D: tl.constexpr, K: tl.constexpr, R: tl.constexpr, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    user, live = my_rows(count, R)
    entries = user[:, None] * k + tl.arange(0, K)[None, :]
    listed = live[:, None] & (tl.arange(0, K)[None, :] < k)
    items = tl.load(ITEMS + entries, listed, -1)
    scores = tl.load(SCORES + entries, listed, float("inf"))
    for first in range(0, size, T):
        at = first + tl.arange(0, T)[None, :]
        tile = tl.zeros((R, T), tl.float32)
        for done in range(0, D, C):
            across = done + tl.arange(0, C)[None, :]
            down = done + tl.arange(0, C)[:, None]
            rows = tl.load(USERS + user[:, None] * D + across, live[:, None] & (across < D), 0.0)
            columns = tl.load(VECTORS + at.to(tl.int64) * D + down, (at < size) & (down < D), 0.0)
            tile = tl.dot(rows, columns, tile, input_precision="ieee")
        tile = tile * scale + tl.load(EXTRA + user[:, None] * size + at, live[:, None] & (at < size), 0.0)
        tile += tl.load(BIAS + at, at < size, float("-inf"))
        items, scores = _enter(tile, tl.load(IDS + at, at < size, _NO_ID), items, scores, K)
    tl.store(ITEMS + entries, items, listed)
    tl.store(SCORES + entries, scores, listed)


def merge_best(rows: UserBlock, block: ItemBlock, items: torch.Tensor, scores: torch.Tensor) -> None:
    users = rows.vectors
    size = len(block.ids)
    k = items.shape[1]
    columns = columns_of(block.ids, rows.hidden.shape[1])
    hidden = rows.hidden[:, block.ids.cpu().numpy()]
    of_items = (block.vectors.contiguous(), block.ids, block.bias)
    shape = {"D": users.shape[1], "K": triton.next_power_of_2(k), "R": _USERS, "T": _ITEMS, "C": _COLUMNS}
    step = max(_EXTRAS_AT_A_TIME // size // _USERS, 1) * _USERS
    buffer = users.new_empty(min(step, len(users)), size)
    for start in range(0, len(users), step):
        some = slice(start, start + step)
        extra = buffer[: len(users[some])].zero_()  # the neighbour scores, and -inf for a user's hidden items
        for sources, links in zip(rows.sources, block.links, strict=True):
            links.add_to(extra, sources[some], columns)
        extra[tuple(torch.from_numpy(x).to(users.device) for x in hidden[some].nonzero())] = -torch.inf
        arguments = users[some].contiguous(), *of_items, extra, items[some], scores[some], float(block.scale), k
        with torch.cuda.device_of(users):
            _scan[(triton.cdiv(len(extra), _USERS),)](*arguments, size, len(extra), **shape, **OPTIONS)
