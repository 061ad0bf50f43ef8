"""Puts a log's events in order, also those of one user at one time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig

_MOSTLY = 0.8  # of the steps from one row to the next, for rows to be sorted
_REPEATED_STEPS = 0.01  # past this share, a column doesn't number the events of a tie
_WHY = {
    "file": "in the order of the file",
    "reversed": "from the last row to the first, since the file has the newest first",
    "none": "in no order, since the file's rows are not in the order of time",
    "by item": "in no order, since the file sorts them by item",
}


def _direction(steps: np.ndarray, errors: float = 0) -> int:
    """Returns 1 if the steps mostly go up, -1 if down, and else 0. They must lean that many standard errors."""
    up = np.count_nonzero(steps > 0)
    down = np.count_nonzero(steps < 0)
    is_clear = max(up, down) >= _MOSTLY * (up + down) and abs(up - down) >= errors * (up + down) ** 0.5
    return int(np.sign(up - down)) if is_clear else 0


def _order_of_rows(users: np.ndarray, times: np.ndarray) -> str:
    """Returns how the file runs, as a value of `data.ties`."""
    direction = _direction(np.diff(times))
    if not direction:
        rows = np.argsort(users, kind="stable")
        steps = np.diff(times[rows])[np.diff(users[rows]) == 0]
        direction = _direction(steps) if steps.any() else 1
    return {1: "file", -1: "reversed", 0: "none"}[direction]


def _tied(rows: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Returns whether each of the rows but the first has the keys of the one before it."""
    return np.all([np.diff(key[rows]) == 0 for key in keys], 0)


def places_in_time(
    table: pa.Table, users: np.ndarray, items: np.ndarray, item_ids: pa.Array, config: DataConfig, reading: Reading
) -> np.ndarray:
    """Returns each row's place among all, from first to last. Without times, all of a user's events are tied."""
    split = table["split"].to_numpy()
    times = table["time"].to_numpy() if "time" in table.column_names else np.zeros(len(table), np.int8)
    how: str = _order_of_rows(users, times) if config.ties == "auto" else config.ties
    rows = np.arange(len(table), dtype=np.int32)[:: -1 if how == "reversed" else 1]
    rows = rows[np.lexsort((times[rows], split[rows]))]
    turns = np.argsort(users[rows], kind="stable").astype(np.int32)
    rows = rows[turns]
    tied = _tied(rows, users, times, split)
    count = np.count_nonzero(np.append(tied, False) | np.append(False, tied))

    def sort_ties_by(key: np.ndarray) -> np.ndarray:
        return rows[np.lexsort((key, np.cumsum(np.append(0, ~tied))))]

    if count and "step" in table.column_names:
        steps = table["step"].fill_null(0).to_numpy()
        by_step = sort_ties_by(steps[rows])
        still_tied = tied & _tied(by_step, steps)
        if np.count_nonzero(still_tied & (steps[by_step[1:]] != 0)) <= _REPEATED_STEPS * count:
            rows = by_step
            tied = still_tied
    if config.ties == "auto" and tied.any():
        as_text = pc.rank(item_ids.cast(pa.large_string())).to_numpy().astype(np.int32)
        if any(_direction(np.diff(ranks[rows])[tied], errors=3) for ranks in (items, as_text[items])):
            how = "by item"
    if how in ("none", "by item") and tied.any():  # a shuffle, which is the same for any order of the file
        rows = sort_ties_by(items[rows])
        key = np.uint64(stream_key(config.seed, Stream.TIES))
        rows = sort_ties_by(mix(key, np.arange(len(rows), dtype=np.uint64)))
    if count:
        why = _WHY[how] if config.ties == "auto" else f"as data.ties={how} says"
        reading.ties = {"events": int(count), "taken": why if tied.any() else "in the order of their steps"}
    places = np.empty(len(rows), np.int32)
    places[rows] = turns
    return places
