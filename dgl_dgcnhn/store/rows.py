"""Rows that several ranks wrote under their global ids, read back by id at any rank count.

A record is a dataclass that is generic in its fields' type. The writer fills it with arrays, and the reader gets the
same class filled with `Column`s, so a field's name is spelled only where the record is defined.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.store.arrays import ArrayFile
from dgl_dgcnhn.store.files import DamagedFile, Record
from dgl_dgcnhn.store.pairs import STORED_MARKS, Pairs

Arrays = dict[str, np.ndarray]

ROWS = "rows"
_ROWS_AT_A_TIME = 2**16


def rank_file(folder: Path, rank: int, stem: str) -> Path:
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
            arrays |= {f"{name}_{mark}": values for mark, values in value.marks.items()}
            value = value.matrix
        if isinstance(value, csr_array):
            arrays |= {f"{name}_indptr": value.indptr.astype(np.int64), f"{name}_items": value.indices.astype(np.int32)}
            if value.dtype != bool:
                arrays[f"{name}_values"] = value.data
        elif value is not None:
            arrays[name] = value
    return arrays


class RankFiles:
    def __init__(self, folder: Path, ranks: int, stem: str = ROWS) -> None:
        self.files = [ArrayFile(rank_file(folder, rank, stem)) for rank in range(ranks)]
        self._sorted: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}

    def record(self, group: str, kind: type[Record]) -> Record:
        return kind(*(Column(self, group, field.name) for field in fields(kind)))  # type: ignore[arg-type]

    def locate(self, group: str, ids: np.ndarray) -> list[tuple[ArrayFile, np.ndarray, np.ndarray]]:
        """For each file that holds some of `ids`: which of them, and in which rows."""
        found = []
        for rank, file in enumerate(self.files):
            if (rank, group) not in self._sorted:
                order = np.argsort(file[f"{group}.ids"]).astype(np.int32)
                self._sorted[rank, group] = file[f"{group}.ids"][order], order
            held, order = self._sorted[rank, group]
            if len(held):
                at = np.searchsorted(held, ids.astype(held.dtype)).clip(max=len(held) - 1)
                mine = np.flatnonzero(held[at] == ids)
                found += [(file, mine, order[at[mine]])] if len(mine) else []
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
        return self._name in self.source.files[0] or f"{self._name}_indptr" in self.source.files[0]

    def whole(self) -> np.ndarray:
        """Of a dense weight."""
        return self.source.files[0][self._name].copy()

    def take(self, ids: np.ndarray, *columns: slice) -> np.ndarray:
        found = self.source.locate(self.group, ids)
        wanted = (slice(None), *columns)
        sample = (found[0][0] if found else self.source.files[0])[self._name][wanted]
        out = np.empty((len(ids), *sample.shape[1:]), sample.dtype)
        for file, mine, rows in found:
            for start in range(0, len(mine), _ROWS_AT_A_TIME):  # in blocks, to spare a second copy of the table
                block = slice(start, start + _ROWS_AT_A_TIME)
                out[mine[block]] = file[self._name][wanted][rows[block]]
        return out

    def take_sparse(self, ids: np.ndarray, items: int, values_of: str = "values") -> csr_array:
        """ids x items, of a field that was written as a CSR matrix."""
        valued = f"{self._name}_{values_of}"
        pieces, places = [csr_array((0, items), dtype=bool)], [np.empty(0, np.int64)]
        for file, mine, rows in self.source.locate(self.group, ids):
            indptr, indices = file[f"{self._name}_indptr"], file[f"{self._name}_items"]
            counts = indptr[rows + 1] - indptr[rows]
            ends = np.cumsum(counts)
            entries = np.repeat(indptr[rows] - ends + counts, counts) + np.arange(ends[-1])
            values = file[valued][entries] if valued in file else np.ones(len(entries), bool)
            pieces.append(csr_array((values, indices[entries], np.concatenate([[0], ends])), shape=(len(rows), items)))
            places.append(mine)
        return vstack(pieces, format="csr")[np.argsort(np.concatenate(places))]

    def take_pairs(self, ids: np.ndarray, items: int) -> Pairs:
        stored = (mark for mark in STORED_MARKS if f"{self._name}_{mark}" in self.source.files[0])
        marks = {mark: self.take_sparse(ids, items, mark).data.astype(np.float32) for mark in stored}
        return Pairs(self.take_sparse(ids, items), marks)
