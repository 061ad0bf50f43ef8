"""Rows that several ranks wrote under their global ids, read back by id at any rank count.

A record is a dataclass that is generic in its fields' type. The writer fills it with arrays, and the reader gets the
same class filled with `Column`s, so a field's name is spelled only where the record is defined.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.data import order
from dgl_dgcnhn.data.pairs import STORED_EDGE_DATA, Pairs, entries_of
from dgl_dgcnhn.storage.arrays import ArrayFile
from dgl_dgcnhn.storage.files import DamagedFile, Record
from dgl_dgcnhn.storage.locations import Location

Arrays = dict[str, np.ndarray]
Places = list[tuple[int, np.ndarray, np.ndarray]]  # for each rank that holds some of the ids: which, and in which rows

ROWS = "rows"
_ROWS_AT_A_TIME = 2**16


def rank_file(folder: Location, rank: int, stem: str) -> Location:
    return folder / f"{stem}-{rank}.arrow"


def dense_name(number: int) -> str:
    """The group of a weight that has no row for each node, and that every rank stores whole."""
    return f"dense.{number}"


def as_arrays(group: str, record: Any, ids: np.ndarray | None = None) -> Arrays:
    """`record` is a dataclass or a dict of arrays, CSR matrices or `Pairs`, with a row for each of `ids`."""
    arrays = {} if ids is None else {f"{group}.ids": ids}
    for field, value in (record if isinstance(record, dict) else vars(record)).items():
        name = f"{group}.{field}"
        if isinstance(value, Pairs):
            arrays |= {f"{name}_{mark}": values for mark, values in value.edge_data.items()}
            arrays |= {f"{name}_{key}": values for key, values in order.as_arrays(value.order).items()}
            value = value.matrix
        if isinstance(value, csr_array):
            arrays |= {f"{name}_indptr": value.indptr.astype(np.int64), f"{name}_items": value.indices.astype(np.int32)}
            if value.dtype != bool:
                arrays[f"{name}_values"] = value.data
        elif value is not None:
            arrays[name] = value
    return arrays


class RankFiles:
    def __init__(self, folder: Location, ranks: int | range, stem: str = ROWS, mapped_above: int = 0) -> None:
        """`ranks` is their number, or those whose files are to be read."""
        ranks = range(ranks) if isinstance(ranks, int) else ranks
        self.files = [ArrayFile(rank_file(folder, rank, stem), mapped_above) for rank in ranks]
        self._places: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def record(self, group: str, kind: type[Record]) -> Record:
        return kind(*(Column(self, group, field.name) for field in fields(kind)))  # type: ignore[arg-type]

    def _places_of(self, group: str) -> tuple[np.ndarray, np.ndarray]:
        """By id: its file, or -1, and its row there. One more entry stands for all ids past the last."""
        if group not in self._places:
            held = [file[f"{group}.ids"] for file in self.files]
            size = max(int(ids.max(initial=-1)) for ids in held) + 2
            owner = np.full(size, -1, np.int16)
            row = np.zeros(size, np.int32)
            for rank, ids in enumerate(held):
                owner[ids] = rank
                row[ids] = np.arange(len(ids))
            self._places[group] = owner, row
        return self._places[group]

    def locate(self, group: str, ids: np.ndarray) -> list[tuple[ArrayFile, np.ndarray, np.ndarray]]:
        return [(self.files[rank], mine, rows) for rank, mine, rows in self.places(group, ids)]

    def places(self, group: str, ids: np.ndarray) -> Places:
        owner, row = self._places_of(group)
        owners = owner.take(ids, mode="clip")
        found = []
        for rank in range(len(self.files)):
            if len(mine := (owners == rank).nonzero()[0]):
                found.append((rank, mine, row[ids[mine]]))
        if sum(len(mine) for _, mine, _ in found) != len(ids):
            raise DamagedFile(f"The files in {self.files[0].path.parent} don't belong together. Restore them.")
        return found


@dataclass(frozen=True)
class Column:
    """One stored field."""

    source: RankFiles
    group: str
    field: str

    @property
    def _name(self) -> str:
        return f"{self.group}.{self.field}"

    def exists(self) -> bool:
        return self._name in self.source.files[0] or self.is_sparse()

    def is_sparse(self) -> bool:
        return f"{self._name}_indptr" in self.source.files[0]

    def whole(self) -> np.ndarray:
        """Of a dense weight."""
        return self.source.files[0][self._name].copy()

    def take(self, ids: np.ndarray, *columns: slice) -> np.ndarray:
        return self.at(self.source.places(self.group, ids), len(ids), *columns)

    def at(self, places: Places, count: int, *columns: slice) -> np.ndarray:
        found = [(self.source.files[rank], mine, rows) for rank, mine, rows in places]
        if len(found) == 1 and not columns:
            return found[0][0][self._name].take(found[0][2], 0)
        wanted = (slice(None), *columns)
        sample = (found[0][0] if found else self.source.files[0])[self._name][wanted]
        out = np.empty((count, *sample.shape[1:]), sample.dtype)
        for file, mine, rows in found:
            for start in range(0, len(mine), _ROWS_AT_A_TIME):  # in blocks, to spare a second copy of the table
                block = slice(start, start + _ROWS_AT_A_TIME)
                out[mine[block]] = file[self._name][wanted][rows[block]]
        return out

    def _compressed(self, ids: np.ndarray, kinds: Iterable[str]) -> tuple[np.ndarray, Arrays]:
        """The rows' starts, and their entries in the arrays of those kinds that were stored."""
        first = self.source.files[0]
        found = self.source.locate(self.group, ids)
        names = {kind: f"{self._name}_{kind}" for kind in ("items", *kinds) if f"{self._name}_{kind}" in first}
        starts = np.empty(len(ids), np.int64)
        indptr = np.zeros(len(ids) + 1, np.int64)
        for file, mine, rows in found:
            stored = file[f"{self._name}_indptr"]
            starts[mine] = stored[rows]
            indptr[mine + 1] = stored[rows + 1] - stored[rows]
        counts = indptr[1:]
        indptr = indptr.cumsum()
        arrays = {kind: np.empty(indptr[-1], first[name].dtype) for kind, name in names.items()}
        for file, mine, _ in found:
            for block in (mine[start : start + _ROWS_AT_A_TIME] for start in range(0, len(mine), _ROWS_AT_A_TIME)):
                here, there = (entries_of(each[block], counts[block]) for each in (indptr, starts))
                for kind, name in names.items():
                    arrays[kind][here] = file[name][there]
        return indptr, arrays

    def take_sparse(self, ids: np.ndarray, items: int) -> csr_array:
        """ids x items, of a field that was written as a CSR matrix."""
        indptr, arrays = self._compressed(ids, ["values"])
        pairs = Pairs.of_rows(indptr, arrays["items"], items)
        return pairs.valued(arrays["values"]) if "values" in arrays else pairs.matrix

    def take_pairs(self, ids: np.ndarray, items: int, with_order: bool = False) -> Pairs:
        """Returns ids x items, and if asked for and stored, with their order."""
        of_events = None
        if with_order and (column := Column(self.source, self.group, f"{self.field}_order")).exists():
            indptr, arrays = column._compressed(ids, ["values"])
            of_events = order.order_of_rows(indptr, arrays["items"], arrays["values"])
        indptr, arrays = self._compressed(ids, STORED_EDGE_DATA)
        return Pairs.of_rows(indptr, arrays.pop("items"), items, arrays, of_events)
