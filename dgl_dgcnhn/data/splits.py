"""Which interactions are held out. Each function returns a mask over its rows."""

import numpy as np

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.data.pairs import starts_of_pairs
from dgl_dgcnhn.data.settings import DataConfig


def _random(users: np.ndarray, items: np.ndarray, share: float, key: int) -> np.ndarray:
    """`share` of each user's rows, but never the last one. The rows are sorted by user and item."""
    counts = np.bincount(users)
    # Rounding a running total keeps the overall share even when every user has only a few items.
    running = np.ceil(np.cumsum(np.where(counts > 1, counts, 0)) * share - 1e-6).astype(np.int64)
    quota = np.minimum(np.diff(running, prepend=0), np.maximum(counts - 1, 0))
    keys = np.empty(len(users), np.uint64)
    if not (first := starts_of_pairs(users, items)).all():  # each event of a pair gets a draw of its own
        items = items + (np.arange(len(first)) - np.flatnonzero(first)[np.cumsum(first) - 1] << 32)
    for start in range(0, len(users), 2**18):
        user, item = (column[start : start + 2**18].astype(np.uint64) for column in (users, items))
        keys[start : start + 2**18] = user << np.uint64(32) | mix(mix(np.uint64(key), user), item) >> np.uint64(32)
    held = np.empty(len(users), bool)
    runs = np.stack([quota, counts - quota], axis=1).ravel()
    held[np.argsort(keys, kind="stable")] = np.repeat(np.tile([True, False], len(counts)), runs)
    return held


def _latest(times: np.ndarray, share: float) -> np.ndarray:
    """All after one cut. Rows of one instant stay together, on the side that comes nearer to `share`."""
    wanted = max(1, round(share * len(times)))
    cut = np.partition(times, len(times) - wanted)[len(times) - wanted]
    usable = [held for held in (times >= cut, times > cut) if 0 < held.sum() < len(times)]
    return min(usable, key=lambda held: abs(int(held.sum()) - wanted), default=np.zeros(len(times), bool))


def _last_of_each_user(users: np.ndarray, sequence: np.ndarray) -> np.ndarray:
    counts = np.bincount(users)
    last = np.full(len(counts), -1)
    np.maximum.at(last, users, sequence)
    return (sequence == last[users]) & (counts > 1)[users]


def hold_out(
    users: np.ndarray, items: np.ndarray, times: np.ndarray | None, share: float, config: DataConfig, turn: int
) -> np.ndarray:
    """`turn` tells the test draw from the validation draw. For leave_last, `times` holds no two equal values."""
    if share == 0 or not len(users):
        return np.zeros(len(users), bool)
    if times is None:
        return _random(users, items, share, stream_key(config.seed, Stream.SPLIT) ^ turn)
    return _latest(times, share) if config.split == "time" else _last_of_each_user(users, times)
