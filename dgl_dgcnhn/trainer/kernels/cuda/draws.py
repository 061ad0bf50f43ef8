"""The sampler's draws on a GPU: bit for bit those of the CPU."""

from typing import Any

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.common import hashing
from dgl_dgcnhn.trainer.graph.relation import Adjacency
from dgl_dgcnhn.trainer.kernels.cuda.tiles import OPTIONS, my_rows

_SLOTS = 128  # in one program
_GOLDEN, _FIRST, _SECOND = (tl.constexpr(int(c)) for c in (hashing.GOLDEN, hashing.FIRST, hashing.SECOND))


@triton.jit
def _mix(state: tl.tensor, value: tl.tensor) -> Any:
    x = state + (value.to(tl.uint64) + 1) * _GOLDEN
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    return x ^ (x >> 31)


@triton.jit
def _below(limit: tl.tensor, key: tl.tensor, STEP: tl.tensor, slot: tl.tensor, draw: tl.tensor) -> Any:
    zero = tl.zeros_like(slot)  # makes int64 vectors of scalars, and of numbers that Triton has folded to constants
    state = _mix(_mix(_mix((zero + key).to(tl.uint64), zero + tl.load(STEP)), slot), zero + draw)
    return (state % tl.maximum(zero + limit, 1).to(tl.uint64)).to(tl.int64)


@triton.jit
def _draw_from(
    CHOICES: tl.tensor, STEP: tl.tensor, OUT: tl.tensor, key: tl.tensor, choices: tl.tensor, count: tl.tensor,
    R: tl.constexpr,
) -> None:  # fmt: skip
    slot, live = my_rows(count, R)
    tl.store(OUT + slot, tl.load(CHOICES + _below(choices, key, STEP, slot, 0)), live)


@triton.jit
def _draw_items(
    SLOTS: tl.tensor, USERS: tl.tensor, INDPTR: tl.tensor, LIKED: tl.tensor, POSITION: tl.tensor, STEP: tl.tensor,
    OUT: tl.tensor, key: tl.tensor, items: tl.tensor, count: tl.tensor, P: tl.constexpr, N: tl.constexpr,
    R: tl.constexpr,
) -> None:  # fmt: skip
    at, live = my_rows(count, R)
    slot = tl.load(SLOTS + at, live, 0)
    user = tl.load(USERS + at, live, 0)
    start = tl.load(INDPTR + user, live, 0)
    liked = tl.load(INDPTR + user + 1, live, 0) - start
    first = _below(liked, key, STEP, slot, 0)
    for n in range(P):
        positive = tl.load(LIKED + start + (first + n * liked // P) % tl.maximum(liked, 1), live, 0)
        tl.store(OUT + at * N + n, tl.load(POSITION + positive), live)
    for n in range(P, N):
        r = _below(items - liked, key, STEP, slot, n - P + 1)
        low = tl.zeros_like(liked)
        high = liked
        while tl.max(high - low) > 0:
            searching = low < high
            middle = (low + high) >> 1
            passed = searching & (tl.load(LIKED + start + middle, searching, 0) - middle <= r)
            low = tl.where(passed, middle + 1, low)
            high = tl.where(passed, high, middle)
        tl.store(OUT + at * N + n, tl.load(POSITION + r + low, live, 0), live)


def draw_from(key: int, step: torch.Tensor, choices: torch.Tensor, count: int) -> torch.Tensor:
    out = choices.new_empty(count)
    _draw_from[(triton.cdiv(count, _SLOTS),)](choices, step, out, key, len(choices), count, R=_SLOTS, **OPTIONS)
    return out


def draw_items(
    key: int, step: torch.Tensor, slots: torch.Tensor, users: torch.Tensor, liked: Adjacency,
    item_position: torch.Tensor, positives: int, negatives: int,
) -> torch.Tensor:  # fmt: skip
    out = item_position.new_empty(len(users), positives + negatives)
    if len(users):
        arguments = slots, users, liked.indptr, liked.indices, item_position, step, out, key, len(item_position)
        _draw_items[(triton.cdiv(len(users), _SLOTS),)](
            *arguments, len(users), P=positives, N=out.shape[1], R=_SLOTS, **OPTIONS
        )
    return out
