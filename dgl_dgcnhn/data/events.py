"""A log's events under dense numbers, each labelled with its split."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.ids import doubts, number, spread_sample
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.sources import concatenate, read_events
from dgl_dgcnhn.data.splits import hold_out
from dgl_dgcnhn.data.times import time_order
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.pairs import TIMES, WEIGHTS, starts_of_pairs

SPLITS = ("train", "valid", "test")
_TRAIN, _VALID, _TEST = range(3)


@dataclass(frozen=True)
class Events:
    """Sorted by user and item, and within a pair from first to last."""

    users: np.ndarray
    items: np.ndarray
    split: np.ndarray  # its place in SPLITS
    marks: dict[str, np.ndarray]

    def __getitem__(self, rows: np.ndarray) -> "Events":
        marks = {name: values[rows] for name, values in self.marks.items()}
        return Events(self.users[rows], self.items[rows], self.split[rows], marks)

    @property
    def first(self) -> np.ndarray:
        return starts_of_pairs(self.users, self.items)


def read_sorted(data: Any, config: DataConfig, reading: Reading) -> tuple[Events, dict[str, pa.Array], set[str]]:
    """The events, the ids by node type, and the splits that DATA fixes."""
    tables = read_events(data, config, reading)
    given = set(tables)
    split = np.repeat(np.array([SPLITS.index(name) for name in tables], np.int8), [len(t) for t in tables.values()])
    table = concatenate(tables.values())
    (users, user_ids), (items, item_ids) = number(table["user"]), number(table["item"])
    ids, marks = {"user": user_ids, "item": item_ids}, {}
    if "time" in table.column_names:
        marks[TIMES] = time_order(table["time"], config.time_format, reading)
    if "weight" in table.column_names:
        marks[WEIGHTS] = table["weight"].to_numpy()
    for (ntype, known), numbers in zip(ids.items(), (users, items), strict=True):
        reading.warnings += doubts(known, numbers, ntype)
        reading.examples[ntype] = spread_sample(known, 3).to_pylist()
    del tables, table
    pa.default_memory_pool().release_unused()

    pairs = users.astype(np.int64) << 32 | items
    if TIMES in marks:
        order = np.lexsort((marks[TIMES], split))
        if config.split == "leave_last":
            marks[TIMES] = np.empty_like(order)
            marks[TIMES][order] = np.arange(len(order))  # equal times count in file order
        order = order[np.argsort(pairs[order], kind="stable")]
    else:
        order = np.argsort(pairs, kind="stable")
    del pairs
    return Events(users, items, split, marks)[order], ids, given


def in_k_core(events: Events, k: int) -> np.ndarray:
    """A mask. A pair counts once, however many events it has."""
    first = events.first
    users, items = events.users[first], events.items[first]
    kept = np.arange(len(users))
    while len(kept):
        user, item = users[kept], items[kept]
        if (enough := (np.bincount(user) >= k)[user] & (np.bincount(item) >= k)[item]).all():
            break
        kept = kept[enough]
    if not len(kept):
        raise UserError(f"No interactions are left at data.k_core={k}. Lower it.")
    return (np.bincount(kept, minlength=len(users)) > 0)[np.cumsum(first, dtype=np.int32) - 1]


def _in_use(split: np.ndarray, config: DataConfig) -> np.ndarray:
    """A split with a share of 0 joins the training data."""
    return np.array([_TRAIN, _VALID if config.validation else _TRAIN, _TEST if config.test else _TRAIN], np.int8)[split]


def _held_out(events: Events, given: set[str], config: DataConfig) -> np.ndarray:
    split, times = events.split.copy(), events.marks.get(TIMES)
    for label, share in ((_TEST, config.test), (_VALID, config.validation)):
        if SPLITS[label] not in given:
            free = split == _TRAIN
            when = None if times is None or config.split == "random" else times[free]
            held = hold_out(events.users[free], events.items[free], when, share, config, label)
            split[free] = np.where(held, np.int8(label), np.int8(_TRAIN))
            if share and config.split == "time" and not held.any():
                raise UserError(
                    "Too few distinct times are left to cut at. Check data.time_column, or use data.split=random"
                )
    return _in_use(split, config)


def _after_their_pairs(events: Events, given: set[str], config: DataConfig) -> np.ndarray:
    """Pairs are split by their first event. A later one goes with its pair, or with a later period if it is in one."""
    firsts = events[first := events.first]
    of_pairs = _held_out(firsts, given, config)
    split = np.maximum(_in_use(events.split, config), of_pairs[np.cumsum(first, dtype=np.int32) - 1])
    for label in (_VALID, _TEST) if config.split != "random" else ():
        if SPLITS[label] not in given:
            held, cuts = of_pairs == label, np.full(events.users[-1] + 1, np.iinfo(np.int64).max)
            np.minimum.at(cuts, firsts.users[held], firsts.marks[TIMES][held])
            later = events.marks[TIMES] >= (cuts.min() if config.split == "time" else cuts[events.users])
            split[later & ~first] = np.maximum(split[later & ~first], label)
    return split


def labelled(events: Events, given: set[str], config: DataConfig) -> Events:
    alone = config.repeats or events.first.all()
    return replace(events, split=(_held_out if alone else _after_their_pairs)(events, given, config))
