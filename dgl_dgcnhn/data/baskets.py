"""Which events share a basket: those of one order, or else those of a user that are close in time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

BASKET = "basket"  # the column, and the mark of an event: its basket's number, or -1
MOST_LINES = 2**22  # the latest of a longer log are kept
_PAUSE_SECONDS = 30 * 60
_LONGEST_VISIT = 50  # events, after which another basket begins


def as_codes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a number for each order's id that is the same in every file, and takes less memory than its text."""
    from pandas.util import hash_array

    encoded = column.cast(pa.large_string()).combine_chunks().dictionary_encode()
    codes = pa.array(hash_array(encoded.dictionary.to_numpy(False), categorize=False).view(np.int64))
    return pa.chunked_array([codes.take(encoded.indices)])


def _starts(*keys: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], np.any([np.diff(key) != 0 for key in keys], 0)])


def basket_numbers(users: np.ndarray, orders: pa.ChunkedArray | None, seconds: np.ndarray | None) -> np.ndarray | None:
    """Returns each event's basket. A column in which no order has two lines is passed over."""
    rows = np.arange(max(len(users) - MOST_LINES, 0), len(users))
    if seconds is not None and len(rows) < len(users):
        rows = np.sort(np.argpartition(seconds, -MOST_LINES)[-MOST_LINES:])
    numbers = np.full(len(users), -1, np.int32)
    if orders is not None and orders.null_count < len(orders) - 1:
        codes = orders.fill_null(0).to_numpy()
        lines = rows[pc.is_valid(orders).to_numpy()[rows]]
        lines = lines[np.lexsort((codes[lines], users[lines]))]
        if not (starts := _starts(users[lines], codes[lines])).all():
            numbers[lines] = np.cumsum(starts) - 1
            return numbers
    if seconds is None:
        return None
    rows = rows[np.lexsort((seconds[rows], users[rows]))]
    starts = _starts(users[rows]) | (np.diff(seconds[rows], prepend=-np.inf) > _PAUSE_SECONDS)
    place = np.arange(len(rows)) - np.flatnonzero(starts)[np.cumsum(starts) - 1]
    numbers[rows] = np.cumsum(place % _LONGEST_VISIT == 0) - 1
    return numbers


def basket_matrix(baskets: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> csr_array:
    kept = baskets >= 0
    return csr_array((np.ones(kept.sum(), bool), (baskets[kept], items[kept])), shape)
