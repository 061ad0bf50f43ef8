"""Random numbers as a pure function of a seed and ids, so that no draw depends on a rank or on earlier draws."""

from enum import IntEnum
from typing import Any

import numpy as np

# SplitMix64's constants.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FIRST = np.uint64(0xBF58476D1CE4E5B9)
SECOND = np.uint64(0x94D049BB133111EB)


class Stream(IntEnum):
    """What a draw is for. The values are part of what a seed means."""

    SPLIT = 1
    USER_TABLE = 2
    ITEM_TABLE = 3
    DENSE_WEIGHTS = 4
    USERS = 5
    ITEMS = 6
    LONG_HISTORIES = 7
    JUDGED_USERS = 8
    HELD_OUT_ITEMS = 9
    ENCODER = 10
    HELD_OUT_USERS = 11
    TIES = 12
    SAMPLED_USERS = 13


def mix(state: Any, value: Any) -> Any:
    """A new uint64 state from a state and a uint64 value. Arrays broadcast, and Numba compiles it for scalars."""
    x = state + (value + np.uint64(1)) * GOLDEN
    x = (x ^ (x >> np.uint64(30))) * FIRST
    x = (x ^ (x >> np.uint64(27))) * SECOND
    return x ^ (x >> np.uint64(31))


def stream_key(seed: int, stream: Stream) -> int:
    """Under 2^63, so that it passes into a kernel as a signed integer."""
    return int(mix(mix(np.zeros(1, np.uint64), np.array([seed], np.uint64)), np.array([stream], np.uint64))[0]) >> 1


def keyed_uniform(key: int, ids: np.ndarray, columns: range, bound: float) -> np.ndarray:
    """[ids, columns] float32 values in (-bound, bound), each a function of the key, its id and its column."""
    out = np.empty((len(ids), len(columns)), np.float32)
    block = max(1, 2**16 // len(columns))
    for start in range(0, len(ids), block):
        rows = mix(np.uint64(key), ids[start : start + block, None].astype(np.uint64))
        bits = mix(rows, np.arange(columns.start, columns.stop, dtype=np.uint64)) >> np.uint64(40)
        out[start : start + block] = ((bits + 0.5) / 2**23 - 1) * bound
    return out


def groups_of(ids: np.ndarray, groups: int, stream: Stream, turn: int = 0) -> np.ndarray:
    """Returns for each id one of that many groups, at random."""
    return (mix(np.uint64(stream_key(turn, stream)), ids.astype(np.uint64)) % np.uint64(groups)).astype(int)
