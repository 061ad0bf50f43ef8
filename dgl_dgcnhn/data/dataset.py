"""Interactions under dense numbers, split for training."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.ids import doubts, number, spread_sample
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.sources import concatenate, read_events
from dgl_dgcnhn.data.splits import hold_out
from dgl_dgcnhn.data.times import time_order
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.dataset import SplitSizes, Summary

log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
_TRAIN, _VALID, _TEST = range(3)


@dataclass(frozen=True)
class Dataset:
    """`ids[type][n]` is the raw id of node n. Each split is a users x items matrix with sorted rows."""

    ids: dict[str, pa.Array]
    train: csr_array
    valid: csr_array
    test: csr_array
    dropped: dict[str, int]
    times: dict[str, np.ndarray] | None = None  # by split, if they were read: numbers that order its entries

    def ages(self) -> np.ndarray | None:
        """For each training pair, the share of them that came later. It needs no unit, and no outlier can skew it."""
        if self.times is None:
            return None
        times = self.times["train"]
        return (1 - np.searchsorted(np.sort(times), times, "right") / len(times)).astype(np.float32)

    def training_on(self, *splits: str) -> "Dataset":
        """With those splits as its training data, and nothing held out."""
        pairs = [getattr(self, split).tocoo() for split in splits]
        users, items = np.concatenate([m.row for m in pairs]), np.concatenate([m.col for m in pairs])
        order, nothing = np.argsort(users.astype(np.int64) << 32 | items), csr_array(self.train.shape, dtype=bool)
        times = self.times and {"train": np.concatenate([self.times[split] for split in splits])[order]}
        train = _matrix(users[order], items[order], self.train.shape)
        return Dataset(self.ids, train, nothing, nothing, self.dropped, times)

    def degrees(self, *splits: str) -> dict[str, np.ndarray]:
        matrices = [getattr(self, split) for split in splits]
        return {
            "user": np.sum([np.diff(m.indptr) for m in matrices], axis=0),
            "item": np.sum([np.bincount(m.indices, minlength=m.shape[1]) for m in matrices], axis=0),
        }

    def fingerprint(self) -> str:
        """Of the ids and the splits, so the format and the order of a file's rows don't enter it."""
        digest = hashlib.sha256()
        for ids in self.ids.values():
            text = ids.cast(pa.large_string())
            lengths = pc.binary_length(text).to_numpy().astype("<i8")
            digest.update(lengths.data)
            digest.update(text.buffers()[2][: int(lengths.sum())])
        for matrix in (self.train, self.valid, self.test):
            digest.update(matrix.indptr.astype("<i8").data)
            digest.update(np.ascontiguousarray(matrix.indices, "<i4").data)
        return digest.hexdigest()

    def summary(self) -> Summary:
        sizes = SplitSizes(train=int(self.train.nnz), valid=int(self.valid.nnz), test=int(self.test.nnz))
        quantiles = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99, "max": 1}
        return {
            "users": len(self.ids["user"]),
            "items": len(self.ids["item"]),
            "interactions": sizes["train"] + sizes["valid"] + sizes["test"],
            "dropped": self.dropped,
            "splits": sizes,
            "unseen_in_training": {f"{t}s": int(np.sum(d == 0)) for t, d in self.degrees("train").items()},
            "degrees": {
                f"{ntype}s": {name: int(np.quantile(degree, q, method="nearest")) for name, q in quantiles.items()}
                for ntype, degree in self.degrees(*SPLITS).items()
            },
        }


def _earliest_of_each_pair(users: np.ndarray, items: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Row numbers, sorted by user and item. `order` lists the rows from first to last; None is file order."""
    pairs = users.astype(np.int64) << 32 | items
    rows = np.argsort(pairs, kind="stable") if order is None else order[np.argsort(pairs[order], kind="stable")]
    pairs = pairs[rows]
    return rows[np.concatenate([[True], pairs[1:] != pairs[:-1]])]


def _k_core(rows: np.ndarray, users: np.ndarray, items: np.ndarray, k: int) -> np.ndarray:
    while k > 1 and len(rows):
        user, item = users[rows], items[rows]
        keep = (np.bincount(user) >= k)[user] & (np.bincount(item) >= k)[item]
        if keep.all():
            break
        rows = rows[keep]
    return rows


def _close_gaps(numbers: np.ndarray, ids: pa.Array) -> tuple[np.ndarray, pa.Array]:
    used = np.bincount(numbers, minlength=len(ids)) > 0
    return (np.cumsum(used, dtype=np.int32) - 1)[numbers], ids.filter(used)


def _matrix(users: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> csr_array:
    indptr = np.concatenate([[0], np.cumsum(np.bincount(users, minlength=shape[0]))]).astype(np.int32)
    return csr_array((np.ones(len(items), bool), items, indptr), shape=shape)


def read_dataset(data: Any, config: DataConfig, reading: Reading | None = None) -> Dataset:
    """Logs how it read the data, unless the caller takes that over by passing a `reading` to fill."""
    if isinstance(data, Dataset):
        return data
    if reading is None:
        dataset = read_dataset(data, config, reading := Reading())
        reading.announce()
        return dataset
    tables, dropped = read_events(data, config, reading), reading.dropped
    given = set(tables)
    split = np.repeat(np.array([SPLITS.index(name) for name in tables], np.int8), [len(t) for t in tables.values()])
    events = concatenate(tables.values())
    (users, user_ids), (items, item_ids) = number(events["user"]), number(events["item"])
    times = time_order(events["time"], config.time_format, reading) if "time" in events.column_names else None
    for ntype, ids in (("user", user_ids), ("item", item_ids)):
        reading.warnings += doubts(ids, ntype)
        reading.examples[ntype] = spread_sample(ids, 3).to_pylist()
    del tables, events
    pa.default_memory_pool().release_unused()

    order = None if times is None else np.lexsort((times, split))
    if order is not None and config.split == "leave_last":
        times = np.empty_like(order)
        times[order] = np.arange(len(order))  # equal times count in file order
    distinct = _earliest_of_each_pair(users, items, order)
    rows = _k_core(distinct, users, items, config.k_core)
    dropped["repeated pair"] += len(users) - len(distinct)
    dropped["outside data.k_core"] += len(distinct) - len(rows)
    if not len(rows):
        raise UserError(f"No interactions are left at data.k_core={config.k_core}. Lower it.")
    (users, user_ids), (items, item_ids) = _close_gaps(users[rows], user_ids), _close_gaps(items[rows], item_ids)
    split, times = split[rows], None if times is None else times[rows]
    del order, distinct, rows

    for name, label, share in (("test", _TEST, config.test), ("valid", _VALID, config.validation)):
        if name not in given:
            free = split == _TRAIN
            held = hold_out(users[free], items[free], None if times is None else times[free], share, config, label)
            split[free] = np.where(held, np.int8(label), np.int8(_TRAIN))
            if share and config.split == "time" and not held.any():
                raise UserError(
                    "Too few distinct times are left to cut at. Check data.time_column, or use data.split=random"
                )
    if config.test == 0:
        split[split == _TEST] = _TRAIN
    if config.validation == 0:
        split[split == _VALID] = _TRAIN

    shape = (len(user_ids), len(item_ids))
    train, valid, test = (_matrix(users[split == label], items[split == label], shape) for label in range(3))
    by_split = None if times is None else {name: times[split == label] for label, name in enumerate(SPLITS)}
    return Dataset({"user": user_ids, "item": item_ids}, train, valid, test, dict(+dropped), by_split)


def describe(summary: Summary) -> None:
    splits, unseen = summary["splits"], summary["unseen_in_training"]
    log.info(
        f"{summary['users']:,} users, {summary['items']:,} items; "
        f"{splits['train']:,} train, {splits['valid']:,} validation and {splits['test']:,} test interactions."
    )
    if summary["dropped"]:
        log.info("Dropped rows: %s.", ", ".join(f"{reason} {count:,}" for reason, count in summary["dropped"].items()))
    if any(unseen.values()):
        log.info(
            f"{unseen['users']:,} users and {unseen['items']:,} items occur only in held-out data. "
            "They stay in the metrics, and those users get popular items."
        )
