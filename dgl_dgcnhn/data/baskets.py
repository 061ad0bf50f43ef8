"""Which events share a basket: those of one order, or else those of a user that are close in time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

BASKET = "basket"  # the column, and the attribute of an event: its basket's number, or -1
MOST_LINES = 2**22  # the latest of a longer log are kept
VISIT_SECONDS = 30 * 60  # a longer pause ends a visit
_LONGEST_VISIT = 50  # events, after which another basket begins


def as_codes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a number for each order's id that is the same in every file, and takes less memory than its text."""
    from pandas.util import hash_array

    encoded = column.cast(pa.large_string()).combine_chunks().dictionary_encode()
    codes = pa.array(hash_array(encoded.dictionary.to_numpy(False), categorize=False).view(np.int64))
    return pa.chunked_array([codes.take(encoded.indices)])


def _starts(*keys: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], np.any([np.diff(key) != 0 for key in keys], 0)])


def _by_order(users: np.ndarray, orders: pa.ChunkedArray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of the rows that have an order, by basket, and whether each starts one."""
    codes = orders.fill_null(0).to_numpy()
    rows = rows[pc.is_valid(orders).to_numpy()[rows]]
    rows = rows[np.lexsort((codes[rows], users[rows]))]
    return rows, _starts(users[rows], codes[rows])


def _by_visit(users: np.ndarray, seconds: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows by basket, and whether each starts one."""
    rows = rows[np.lexsort((seconds[rows], users[rows]))]
    starts = _starts(users[rows]) | (np.diff(seconds[rows], prepend=-np.inf) > VISIT_SECONDS)
    place = np.arange(len(rows)) - np.flatnonzero(starts)[np.cumsum(starts) - 1]
    return rows, place % _LONGEST_VISIT == 0


def basket_numbers(
    users: np.ndarray, orders: pa.ChunkedArray | None, seconds: np.ndarray | None, lines: np.ndarray
) -> np.ndarray | None:
    """Returns each event's basket, numbered from the oldest. Only those at the places `lines` can be in one.

    Orders are passed over if none has two lines.
    """
    latest = lines[-MOST_LINES:]
    if seconds is not None and len(latest) < len(lines):
        latest = lines[np.sort(np.argpartition(seconds[lines], -MOST_LINES)[-MOST_LINES:])]
    rows, starts = _by_order(users, orders, latest) if orders is not None else (latest, np.ones(1, bool))
    if starts.all():
        if seconds is None:
            return None
        rows, starts = _by_visit(users, seconds, latest)
    begun = rows[starts] if seconds is None else seconds[rows[starts]]
    numbers = np.full(len(users), -1, np.int32)
    numbers[rows] = np.argsort(np.argsort(begun, kind="stable"))[np.cumsum(starts) - 1]
    return numbers


def basket_matrix(baskets: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> csr_array:
    kept = baskets >= 0
    return csr_array((np.ones(kept.sum(), bool), (baskets[kept], items[kept])), shape)
