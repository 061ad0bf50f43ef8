"""What a search's terms have solved for, kept for the trials that need it again."""

import time
from collections.abc import Callable, Hashable

import numpy as np
from scipy.sparse import csr_array

Solve = Callable[[csr_array, np.ndarray], csr_array]  # from all users' rows, a row for each of some items
Solving = Callable[[Solve, csr_array, np.ndarray], csr_array]  # calls it, perhaps on several ranks

REMEMBERED = 3  # the best so far, the one that is being tried, and one that all trials share


def in_this_process(solve: Solve, by_user: csr_array, items: np.ndarray) -> csr_array:
    return solve(by_user, items)


class Solutions:
    def __init__(self, most: int = 0, solving: Solving = in_this_process) -> None:
        self.most = most  # that it keeps
        self.spared_seconds = 0.0  # by those that were needed again
        self._solving = solving
        self._kept: dict[Hashable, tuple[csr_array, float]] = {}

    def get(self, key: Hashable, solve: Solve, by_user: csr_array, items: np.ndarray) -> csr_array:
        """`key` holds all that the solution depends on. One without a key is not kept."""
        if key is None:
            return self._solving(solve, by_user, items)
        if key in self._kept:
            rows, seconds = self._kept.pop(key)
            self.spared_seconds += seconds
        else:
            start = time.perf_counter()
            rows = self._solving(solve, by_user, items)
            seconds = time.perf_counter() - start
        self._kept[key] = rows, seconds
        if len(self._kept) > self.most:
            del self._kept[next(iter(self._kept))]
        return rows

    def forget(self) -> None:
        """It keeps none from now on."""
        self.most = 0
        self._kept.clear()
