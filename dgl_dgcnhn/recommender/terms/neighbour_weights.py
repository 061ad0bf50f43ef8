"""Sparse item-to-item weights. Each target item is solved alone, so threads and ranks can share the targets out."""

import heapq
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.common.jit import cached
from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.recommender.terms.ease import Ease
from dgl_dgcnhn.trainer.graph.locality import find_clusters

Array = np.ndarray
Solve = Callable[[Array], tuple[Array, Array]]  # from targets, [targets, count] sources and their weights

# These keep the work linear in the log. A longer history is sampled. A source with that many times the target's users
# is passed over: its weight could hardly exceed the inverse of that, and fitting it costs a pass over all its users.
LONGEST_HISTORY = 1000
DEGREE_RATIO = 25
SMALL_DEGREE = 100  # a source of this many users is never passed over

_SWEEPS = 100
_TOLERANCE = 1e-3  # of a sweep's largest change, against the largest weight
_TARGETS_AT_A_TIME = 512
_ZERO = np.float32(0)

_without_the_gil = partial(cached, nogil=True, error_model="numpy")


@_without_the_gil
def _nearest(
    targets: Array, user_ptr: Array, items_of: Array, item_ptr: Array, users_of: Array, user_weight: Array,
    degree: Array, ratio: float, shrink: float, near: Array, shared: Array,
) -> None:  # fmt: skip
    """Each target's nearest items by cosine, ties to the lower id, and the summed weight of the users they share."""
    together = np.zeros(len(degree), np.float32)
    touched = np.empty(len(degree) + 1, np.int32)
    for row, target in enumerate(targets):
        found = 0
        for user in users_of[item_ptr[target] : item_ptr[target + 1]]:
            for item in items_of[user_ptr[user] : user_ptr[user + 1]]:
                touched[found] = item
                found += together[item] == 0
                together[item] += user_weight[user]
        best = [(0.0, 0)] * near.shape[1]
        most = max(SMALL_DEGREE, ratio * degree[target])
        for item in touched[:found]:
            entry = together[item] / (np.sqrt(degree[item] * degree[target]) + shrink), -int(item)
            if entry > best[0] and item != target and degree[item] <= most:
                heapq.heapreplace(best, entry)
        for slot in range(near.shape[1] - 1, -1, -1):
            similarity, negated = heapq.heappop(best)
            near[row, slot] = -negated
            shared[row, slot] = together[-negated] if similarity else 0
        for item in touched[:found]:
            together[item] = 0


@partial(_without_the_gil, fastmath={"reassoc"})
def _regress(
    item_ptr: Array, users_of: Array, user_weight: Array, own: Array, near: Array, shared: Array, ridge: np.float32,
    weights: Array,
) -> None:  # fmt: skip
    """Coordinate descent. `fitted` is the target's current prediction for each user, times that user's weight."""
    fitted = np.zeros(len(user_weight), np.float32)
    for row in range(len(near)):
        everything = True
        for _ in range(_SWEEPS):
            change = largest = 0.0
            for slot in range(near.shape[1]):
                item = near[row, slot]
                old = weights[row, slot]
                if old == 0 and not (everything and shared[row, slot]):
                    continue
                users = users_of[item_ptr[item] : item_ptr[item + 1]]
                explained = np.float32(0)
                for at in range(len(users)):
                    explained += fitted[np.uint32(users[at])]
                new = np.maximum(_ZERO, (shared[row, slot] - explained + own[item] * old) / (own[item] + ridge))
                if new != old:
                    for user in users:
                        fitted[np.uint32(user)] += (new - old) * user_weight[np.uint32(user)]
                weights[row, slot] = new
                change = max(change, abs(new - old))
                largest = max(largest, new)
            settled = change <= _TOLERANCE * largest
            if settled and everything:
                break
            everything = settled  # in between, only the weights above zero are visited
        for item in near[row]:
            for user in users_of[item_ptr[item] : item_ptr[item + 1]]:
                fitted[np.uint32(user)] = 0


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


def _sparse_solver(by_user: csr_array, regress: bool, ridge: float, count: int) -> Solve:
    by_item = by_user.T.tocsr()
    degree = np.diff(by_item.indptr).astype(np.float64)
    user_weight = (np.maximum(np.diff(by_user.indptr), 1) ** (-0.5 * regress)).astype(np.float32)
    graph = (by_item.indptr, by_item.indices, user_weight)
    own = by_item @ user_weight
    ratio, shrink = (float(DEGREE_RATIO), 0.0) if regress else (np.inf, ridge)

    def solve(targets: Array) -> tuple[Array, Array]:
        near = np.zeros((len(targets), count), np.int32)
        (shared, weights) = np.zeros((2, len(targets), count), "f")
        _nearest(targets, by_user.indptr, by_user.indices, *graph, degree, ratio, shrink, near, shared)
        if not regress:
            return near, shared / (np.sqrt(degree[near] * degree[targets, None]) + shrink)
        _regress(*graph, own, near, shared, np.float32(ridge), weights)
        return near, weights

    return solve


def _pruned_ease_solver(train: csr_array, ridge: float, count: int) -> Solve:
    ease = Ease(train, ridge)

    def solve(targets: Array) -> tuple[Array, Array]:
        weights = ease.weights_toward(targets)
        near = np.argpartition(-np.abs(weights), count - 1)[:, :count]
        return near, np.take_along_axis(weights, near, 1)

    return solve


class Solver:
    """Solves for the weights toward any target items. `train` is users x items."""

    def __init__(self, train: csr_array, method: str, count: int, ridge: float) -> None:
        self._items = train.shape[1]
        self.count = min(count, self._items)
        if method == "ease":
            self._cluster = np.zeros(self._items, np.int32)
            self._solve = _pruned_ease_solver(train, ridge, self.count)
        else:  # Cluster by cluster, what a target needs is still in cache from the last, however large the log is.
            clusters = find_clusters({"user": train, "item": train.T.tocsr()})
            by_user = with_long_histories_sampled(train)[np.argsort(clusters["user"], kind="stable")]
            self._cluster = clusters["item"]
            self._solve = _sparse_solver(by_user, method == "regression", ridge, self.count)

    def toward(self, targets: Array) -> csr_array:
        """Returns targets x source items, before any scaling by degree."""
        order = np.argsort(self._cluster[targets], kind="stable")
        near = np.empty((len(targets), self.count), np.int32)
        weights = np.empty(near.shape, np.float32)

        def solve(start: int) -> None:
            rows = order[start : start + _TARGETS_AT_A_TIME]
            near[rows], weights[rows] = self._solve(targets[rows].astype(np.int64))

        starts = range(0, len(targets), _TARGETS_AT_A_TIME)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(progress_bar(threads.map(solve, starts), total=len(starts), desc="item neighbours", unit="block"))
        indptr = np.arange(0, near.size + 1, self.count, dtype=np.int32 if near.size < 2**31 else np.int64)
        toward = csr_array((weights.ravel(), near.ravel(), indptr), (len(targets), self._items))
        toward.eliminate_zeros()
        return toward
