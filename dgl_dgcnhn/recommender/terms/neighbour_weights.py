"""Sparse item-to-item weights. Each target item is solved alone, so threads and ranks can share the targets out."""

import bisect
import heapq
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.common.jit import cached
from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.recommender.limits import most_hubs, most_links
from dgl_dgcnhn.recommender.terms.ease import Ease
from dgl_dgcnhn.trainer.graph.locality import find_clusters

Array = np.ndarray

# These keep the work linear in the log. A longer history is sampled. A source with that many times the target's users
# is passed over: its weight could hardly exceed the inverse of that, and fitting it costs a pass over all its users.
LONGEST_HISTORY = 1000
DEGREE_RATIO = 25
SMALL_DEGREE = 100  # a source of this many users is never passed over

_SMALLEST_HUB = 64  # users. A pass over fewer is as quick as a table
_SWEEPS = 100
_TOLERANCE = 1e-3  # of a sweep's largest change, against the largest weight
_TARGETS_AT_A_TIME = 512
_ZERO = np.float32(0)

_without_the_gil = partial(cached, nogil=True, error_model="numpy")


class _Graph(NamedTuple):
    user_ptr: Array
    items_of: Array
    item_ptr: Array
    users_of: Array
    user_weight: Array


class _Links(NamedTuple):
    """The neighbours of all targets. Those of the nth target lie between two entries of `indptr`."""

    indptr: Array
    sources: Array
    weights: Array


Solve = Callable[[Array, Array, _Links], None]  # fills in the links of some rows, which are toward those targets


@_without_the_gil
def _nearest(
    rows: Array, targets: Array, graph: _Graph, degree: Array, ratio: float, shrink: float, by_cosine: bool, out: _Links
) -> None:
    """Each target's nearest items by cosine, ties to the lower id.

    A link's weight is that cosine, or else the summed weight of the users that the two share.
    """
    user_ptr, items_of, item_ptr, users_of, user_weight = graph
    together = np.zeros(len(degree), np.float32)
    touched = np.empty(len(degree) + 1, np.int32)
    for row, target in zip(rows, targets):  # noqa: B905 (Numba has no `strict`)
        found = 0
        for user in users_of[item_ptr[target] : item_ptr[target + 1]]:
            weight = user_weight[user]
            for item in items_of[user_ptr[user] : user_ptr[user + 1]]:
                before = together[np.uint32(item)]
                if before == 0:
                    touched[found] = item
                    found += 1
                together[np.uint32(item)] = before + weight
        best = [(0.0, 0)] * min(found, out.indptr[row + 1] - out.indptr[row])
        most = max(SMALL_DEGREE, ratio * degree[target])
        for item in touched[:found]:
            entry = together[item] / (np.sqrt(degree[item] * degree[target]) + shrink), -int(item)
            if entry > best[0] and item != target and degree[item] <= most:
                heapq.heapreplace(best, entry)
        for slot in range(out.indptr[row] + len(best) - 1, out.indptr[row] - 1, -1):
            cosine, negated = heapq.heappop(best)
            out.sources[slot] = -negated
            out.weights[slot] = together[-negated] if cosine and not by_cosine else cosine
        for item in touched[:found]:
            together[item] = 0


@_without_the_gil
def _add_up_shared(first: int, last: int, graph: _Graph, out: Array) -> None:
    """Into rows of items x hubs, the summed weight of the users that two share. The graph lists only a user's hubs."""
    user_ptr, hubs_of, item_ptr, users_of, user_weight = graph
    for item in range(first, last):
        sums = out[item]
        for user in users_of[item_ptr[item] : item_ptr[item + 1]]:
            weight = user_weight[user]
            for hub in hubs_of[user_ptr[user] : user_ptr[user + 1]]:
                sums[np.uint32(hub)] += weight


@partial(_without_the_gil, fastmath={"reassoc"})
def _descend(
    near: Array, shared: Array, graph: _Graph, own: Array, hub_of: Array, with_hubs: Array, ridge: np.float32,
    lowest: np.float32, fitted: Array,
) -> Array:  # fmt: skip
    """Returns one target's weights, of which none is below `lowest`, by coordinate descent.

    What a hub shares with any source comes from the table. What two others share comes from a pass over the users of
    one of them: `fitted` is what all of those others predict for each user, times that user's weight.
    """
    _, _, item_ptr, users_of, user_weight = graph
    is_hub = hub_of[near] >= 0
    hubs = hub_of[near][is_hub]
    place = is_hub.cumsum() - 1  # of a hub, among this target's
    products = np.empty((len(near), len(hubs)), np.float32)
    for slot in range(len(near)):
        for at in range(len(hubs)):
            products[slot, at] = with_hubs[near[slot], hubs[at]]
    weights = np.zeros(len(near), np.float32)
    hub_weights = np.zeros(len(hubs), np.float32)
    by_the_others = np.zeros(len(hubs), np.float32)

    everything = True
    for _ in range(_SWEEPS):
        change = largest = 0.0
        for slot, item in enumerate(near):
            old = weights[slot]
            if old == 0 and not everything:
                continue
            first, last = (0, 0) if is_hub[slot] else (item_ptr[item], item_ptr[item + 1])
            explained = by_the_others[place[slot]] if is_hub[slot] else _ZERO
            for at in range(len(hubs)):
                explained += products[slot, at] * hub_weights[at]
            for entry in range(first, last):
                explained += fitted[np.uint32(users_of[np.uint32(entry)])]
            new = weights[slot] = np.maximum(lowest, (shared[slot] - explained + own[item] * old) / (own[item] + ridge))
            if is_hub[slot]:
                hub_weights[place[slot]] = new
            elif new != old:
                for at in range(len(hubs)):
                    by_the_others[at] += (new - old) * products[slot, at]
                for entry in range(first, last):
                    user = np.uint32(users_of[np.uint32(entry)])
                    fitted[user] += (new - old) * user_weight[user]
            change = max(change, abs(new - old))
            largest = max(largest, abs(new))
        settled = change <= _TOLERANCE * largest
        if settled and everything:
            break
        everything = settled  # in between, only the weights that aren't zero are visited
    for item in near[~is_hub]:
        for entry in range(item_ptr[item], item_ptr[item + 1]):
            fitted[np.uint32(users_of[np.uint32(entry)])] = 0
    return weights


@_without_the_gil
def _regress(
    rows: Array, graph: _Graph, own: Array, hub_of: Array, with_hubs: Array, ridge: np.float32, lowest: np.float32,
    links: _Links,
) -> None:  # fmt: skip
    """Replaces what `_nearest` found that a source shares with its target by the source's weight."""
    fitted = np.zeros(len(graph.user_weight), np.float32)
    for row in rows:
        first = links.indptr[row]
        last = first + np.count_nonzero(links.weights[first : links.indptr[row + 1]])
        near = links.sources[first:last]
        found = _descend(near, links.weights[first:last], graph, own, hub_of, with_hubs, ridge, lowest, fitted)
        for slot, weight in enumerate(found):
            links.weights[first + slot] = weight


def _in_blocks(work: Callable[[int], None], count: int, description: str) -> None:
    """Calls it with the start of each block of that many targets, on all threads."""
    starts = range(0, count, _TARGETS_AT_A_TIME)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(progress_bar(threads.map(work, starts), total=len(starts), desc=description, unit="block"))


def with_long_histories_sampled(train: csr_array) -> csr_array:
    counts = np.diff(train.indptr)
    kept = np.ones(train.nnz, bool)
    key = np.uint64(stream_key(0, Stream.LONG_HISTORIES))
    for user in np.flatnonzero(counts > LONGEST_HISTORY):
        row = slice(train.indptr[user], train.indptr[user + 1])
        draws = mix(mix(key, np.array([user], np.uint64)), train.indices[row].astype(np.uint64))
        kept[row] = draws < np.partition(draws, LONGEST_HISTORY)[LONGEST_HISTORY]
    indptr = np.concatenate([[0], np.cumsum(np.minimum(counts, LONGEST_HISTORY))]).astype(np.int32)
    return csr_array((train.data[kept], train.indices[kept].astype(np.int32), indptr), shape=train.shape)


def _shared_with_hubs(by_user: csr_array, graph: _Graph, degree: Array) -> tuple[Array, Array]:
    """Returns each item's place among the hubs or -1, and items x hubs: the summed weight of the users of both."""
    hubs = np.argsort(-degree, kind="stable")[: most_hubs(len(degree), by_user.nnz)]
    hubs = np.sort(hubs[degree[hubs] >= _SMALLEST_HUB])
    hub_of = np.full(len(degree), -1, np.int32)
    hub_of[hubs] = np.arange(len(hubs))
    of_users = by_user[:, hubs]
    of_hubs = graph._replace(user_ptr=of_users.indptr, items_of=of_users.indices)
    shared = np.zeros((len(degree), len(hubs)), np.float32)

    def add_up(start: int) -> None:
        _add_up_shared(start, min(start + _TARGETS_AT_A_TIME, len(degree)), of_hubs, shared)

    _in_blocks(add_up, len(degree), "shared users")
    return hub_of, shared


def _sparse_solver(by_user: csr_array, method: str, ridge: float) -> Solve:
    regress = method != "cosine"
    by_item = by_user.T.tocsr()
    degree = np.diff(by_item.indptr).astype(np.float64)
    user_weight = (np.maximum(np.diff(by_user.indptr), 1) ** (-0.5 * regress)).astype(np.float32)
    graph = _Graph(by_user.indptr, by_user.indices, by_item.indptr, by_item.indices, user_weight)
    if not regress:
        return lambda rows, targets, links: _nearest(rows, targets, graph, degree, np.inf, float(ridge), True, links)
    own = by_item @ user_weight
    lowest = np.float32(-np.inf if method == "signed" else 0)
    hub_of, with_hubs = _shared_with_hubs(by_user, graph, degree)

    def solve(rows: Array, targets: Array, links: _Links) -> None:
        _nearest(rows, targets, graph, degree, float(DEGREE_RATIO), 0.0, False, links)
        _regress(rows, graph, own, hub_of, with_hubs, np.float32(ridge), lowest, links)

    return solve


def _pruned_ease_solver(train: csr_array, ridge: float, count: int) -> Solve:
    ease = Ease(train, ridge)

    def solve(rows: Array, targets: Array, links: _Links) -> None:
        weights = ease.weights_toward(targets)
        near = np.argpartition(-np.abs(weights), count - 1)[:, :count]
        slots = links.indptr[rows, None] + np.arange(count)
        links.sources[slots] = near
        links.weights[slots] = np.take_along_axis(weights, near, 1)

    return solve


def counts_within(most: int, count: int, degree: Array) -> Array:
    """Returns each item's most neighbours: `count`, or so many for each of its users that they add up to `most`."""
    degrees, items = np.unique(degree.astype(np.int64), return_counts=True)
    for_a_user = bisect.bisect(range(1, count + 1), most, key=lambda x: int(np.minimum(x * degrees, count) @ items))
    return np.minimum(degree.astype(np.int64) * for_a_user, count)


class Solver:
    """Solves for the weights toward any target items. `train` is users x items."""

    def __init__(self, train: csr_array, method: str, count: int, ridge: float) -> None:
        items = train.shape[1]
        count = min(count, items)
        if method == "ease":
            self.counts = np.full(items, count)
            self._cluster = np.zeros(items, np.int32)
            self._solve = _pruned_ease_solver(train, ridge, count)
        else:  # Cluster by cluster, what a target needs is still in cache from the last, however large the log is.
            by_item = train.T.tocsr()
            self.counts = counts_within(most_links(train.nnz), count, np.diff(by_item.indptr))
            clusters = find_clusters({"user": train, "item": by_item})
            del by_item
            by_user = with_long_histories_sampled(train)[np.argsort(clusters["user"], kind="stable")]
            self._cluster = clusters["item"]
            self._solve = _sparse_solver(by_user, method, ridge)

    def toward(self, targets: Array) -> csr_array:
        """Returns targets x source items, before any scaling by degree."""
        order = np.argsort(self._cluster[targets], kind="stable")
        indptr = np.concatenate([[0], self.counts[targets].cumsum()])
        links = _Links(indptr, np.zeros(indptr[-1], np.int32), np.zeros(indptr[-1], np.float32))

        def solve(start: int) -> None:
            rows = order[start : start + _TARGETS_AT_A_TIME]
            self._solve(rows, targets[rows].astype(np.int64), links)

        _in_blocks(solve, len(targets), "item neighbours")
        indptr = indptr.astype(np.int32 if indptr[-1] < 2**31 else np.int64)
        toward = csr_array((links.weights, links.sources, indptr), (len(targets), len(self.counts)))
        toward.eliminate_zeros()
        return toward
