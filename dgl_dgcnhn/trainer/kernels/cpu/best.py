"""Exact top k on a CPU. Scores are made in registers, a panel of TILE items at a time, and few pass a list's last one.

Items come in order of falling norm, so lists fill with good ones early. A user skips a panel when |user| |item|, with
the panel's largest bias and neighbour score, can't reach its list.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from scipy.sparse import csr_array, hstack, vstack

from dgl_dgcnhn.common.jit import cached
from dgl_dgcnhn.trainer.kernels.cpu.simd import TILE, lanes_for, load, reaches, store, zeros
from dgl_dgcnhn.trainer.kernels.interface import ItemBlock, UserBlock

Array = np.ndarray
Sparse = tuple[Array, Array, Array]  # compressed rows: their starts, columns and values

_LANES = lanes_for(TILE)
_GROUP = 24  # users that meet a panel while it is in the nearest cache
_TASKS_FOR_A_THREAD = 4
_UNTOUCHED = np.float32(-1)
_ZERO = np.float32(0)
_LOWEST = np.finfo(np.float32).min
_EPSILON = 2.0**-23


@njit
def _is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return score < other_score or (score == other_score and item > other_item)


@njit
def _sink(items: Array, scores: Array, user: int, at: int, item: int, score: float) -> None:
    """Puts the item at or below `at` in the user's heap, whose root is the worst."""
    k = items.shape[1]
    while 2 * at + 1 < k:
        left = 2 * at + 1
        right = min(2 * at + 2, k - 1)
        child = left + _is_worse(scores[user, right], items[user, right], scores[user, left], items[user, left])
        if not _is_worse(scores[user, child], items[user, child], score, item):
            break
        items[user, at] = items[user, child]
        scores[user, at] = scores[user, child]
        at = child
    items[user, at] = item
    scores[user, at] = score


@njit
def _spread(
    user: int, hidden: Sparse, sources: Sparse, links: Sparse, place: Array, extra: Array, lift: Array,
) -> None:  # fmt: skip
    """Into `extra`, the user's neighbour scores, and -inf for its hidden items. `lift` bounds each panel's."""
    indptr, targets, weights = links
    for own in range(sources[0][user], sources[0][user + 1]):
        source = sources[1][own]
        share = sources[2][own]
        for entry in range(indptr[source], indptr[source + 1]):
            at = place[np.uint32(targets[np.uint64(entry)])]
            if at >= 0:
                value = extra[np.uint32(at)] + share * weights[np.uint64(entry)]
                panel = np.uint32(at // TILE)
                extra[np.uint32(at)] = value
                lift[panel] = max(lift[panel], value, _ZERO)
    for own in range(hidden[0][user], hidden[0][user + 1]):
        at = place[hidden[1][own]]
        if at >= 0:
            extra[at] = -np.inf
            lift[at // TILE] = max(lift[at // TILE], _ZERO)


@partial(cached, nogil=True, error_model="numpy")
def _scan(
    first: int, last: int, users: Array, user_reach: Array, scale: np.float32, panels: Array, ids: Array, bias: Array,
    panel_norm: Array, panel_bias: Array, lowest_id: Array, hidden: Sparse, sources: Sparse, links: Sparse,
    place: Array, items: Array, scores: Array,
) -> None:  # fmt: skip
    dim = users.shape[1]
    group = min(_GROUP, last - first)
    extra = np.zeros((group, ids.size), np.float32)
    lift = np.full((group, len(ids)), _UNTOUCHED)
    found = np.empty((group + 1, TILE), np.float32)
    active = np.zeros(group + 1, np.int64)
    worst = np.empty(group)
    for start in range(first, last, group):
        count = min(group, last - start)
        for n in range(count):
            user = start + n
            _spread(user, hidden, sources, links, place, extra[n], lift[n])
            for at in range(items.shape[1] // 2 - 1, -1, -1):
                _sink(items, scores, user, at, items[user, at], scores[user, at])
            worst[n] = max(scores[user, 0], _LOWEST)
        for p in range(len(ids)):
            wanted = 0
            for n in range(count):
                most = user_reach[start + n] * panel_norm[p] + max(lift[n, p], 0) * (1 + 4 * _EPSILON) + panel_bias[p]
                active[wanted] = n
                wanted += (most > worst[n]) | ((most == worst[n]) & (lowest_id[p] < items[start + n, 0]))
            active[wanted] = 0
            for j in range(0, wanted, 2):  # a third tile of sums would spill out of AVX2's registers
                u = np.uint32(start + active[j])
                v = np.uint32(start + active[j + 1])
                a = zeros(_LANES)
                b = zeros(_LANES)
                for k in range(dim):
                    column = load(panels, p, k * TILE, _LANES)
                    a += column * users[u, np.uint64(k)]
                    b += column * users[v, np.uint64(k)]
                store(found, j, 0, a * scale)
                store(found, j + 1, 0, b * scale)
            for j in range(wanted):
                n = active[j]
                tile = load(found, j, 0, _LANES)
                if lift[n, p] != _UNTOUCHED:
                    tile += load(extra, n, p * TILE, _LANES)
                tile += load(bias, p, 0, _LANES)
                if reaches(tile, worst[n]):
                    store(found, j, 0, tile)
                    user = start + n
                    for t in range(TILE):
                        if found[j, t] >= worst[n] and _is_worse(
                            scores[user, 0], items[user, 0], found[j, t], ids[p, t]
                        ):
                            _sink(items, scores, user, 0, ids[p, t], found[j, t])
                            worst[n] = max(scores[user, 0], _LOWEST)
        for n in range(count):
            for p in range(len(ids)):
                if lift[n, p] != _UNTOUCHED:
                    store(extra, n, p * TILE, zeros(_LANES))
                    lift[n, p] = _UNTOUCHED


def _in_panels(values: torch.Tensor, filling: float) -> torch.Tensor:
    return F.pad(values, (0, -len(values) % TILE), value=filling).view(-1, TILE)


def _sparse(matrix: csr_array) -> Sparse:
    arrays = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float32)
    indptr, indices, values = (np.require(x, kind, ["C", "W"]) for x, kind in arrays)
    return indptr, indices, values


def merge_best(rows: UserBlock, block: ItemBlock, items: torch.Tensor, scores: torch.Tensor) -> None:
    users = rows.vectors
    dim = rows.vectors.shape[1]
    everything = rows.hidden.shape[1]
    norm = block.vectors.double().norm(dim=1)
    order = torch.argsort(norm if dim else block.bias, descending=True, stable=True)
    ids = _in_panels(block.ids[order], -1)
    bias = _in_panels(block.bias[order], -torch.inf)
    panels = block.vectors[_in_panels(order, 0)].transpose(1, 2).reshape(len(ids), dim * TILE).contiguous()
    place = np.full(everything, -1, np.int32)
    place[block.ids[order].numpy()] = np.arange(len(order))
    # The bounds leave room for all the rounding in a score.
    reach = users.double().norm(dim=1) * abs(block.scale) * (1 + (dim + 8) * _EPSILON)
    largest = bias.amax(1).double()
    bounds = _in_panels(norm[order], 0).amax(1), largest + largest.abs() * 4 * _EPSILON, ids.amin(1)
    dense = [x.contiguous().numpy() for x in (panels, ids, bias, *bounds)]
    sources = hstack([csr_array((len(users), 0), dtype=np.float32), *rows.sources], format="csr")
    links = [each.weights for each in block.links] or [csr_array((0, everything), dtype=np.float32)]
    sparse = map(_sparse, (rows.hidden, sources, links[0] if len(links) == 1 else vstack(links, format="csr")))
    arguments = users.contiguous().numpy(), reach.numpy(), np.float32(block.scale), *dense, *sparse, place

    def scan(first: int) -> None:
        _scan(first, min(first + step, len(users)), *arguments, items.numpy(), scores.numpy())

    # Python's threads, since a server may fork or call from several threads, which Numba's own pool doesn't survive.
    threads = torch.get_num_threads()
    step = -(-len(users) // (threads * _TASKS_FOR_A_THREAD)) or 1
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(scan, range(0, len(users), step)))
