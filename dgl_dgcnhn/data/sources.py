"""Reads the files behind a DATA argument, or an in-memory table, into tables of events."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.columns import find_columns, normalize, roles_needed
from dgl_dgcnhn.data.demo import demo_events
from dgl_dgcnhn.data.folders import ALL, find_files, path_keys
from dgl_dgcnhn.data.layout import COMPRESSED, UNREADABLE, Layout, plain_suffix, recognize
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.records import Choose
from dgl_dgcnhn.data.text import read_text
from dgl_dgcnhn.errors import NoEvents, UserError, first_line

MAX_ROWS = 2**31 - 1
_FURTHER = ("time", "rating", "weight")  # in the order in which a row is dropped for them


def _check_size(rows: int, source: object) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{source} holds at least {rows:,} rows, past the limit of {MAX_ROWS:,}. Use a shorter period.")


@contextmanager
def explaining(path: Path, config: DataConfig) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (UnicodeError, OSError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(
                f"{path} is not {config.encoding} text. If it is damaged, export it again; "
                "otherwise name its encoding, as in --set data.encoding=cp1252"
            ) from None
        raise UserError(f"Can't read {path}: {first_line(error)}. Check the file, or export it again.") from None


def check_readable(path: Path) -> None:
    if plain_suffix(path) in UNREADABLE:
        raise UserError(
            f"{path} is a {plain_suffix(path)} file, which is not read. Unpack it or export it as CSV or Parquet; "
            f"text may be compressed as {', '.join(COMPRESSED)}."
        )


def is_parquet(path: Path, config: DataConfig) -> bool:
    if config.format != "auto":
        return config.format == "parquet"
    with open(path, "rb") as file:
        return plain_suffix(path) in (".parquet", ".pq") or file.read(5) == b"PAR1\x15"


def _stated_rows(path: Path, config: DataConfig) -> int:
    """Only Parquet tells before it is read."""
    with explaining(path, config):
        return pq.read_metadata(path).num_rows if is_parquet(path, config) else 0


def _parquet(path: Path, choose: Choose) -> pa.Table:
    file = pq.ParquetFile(path, page_checksum_verification=True)
    names = {role: file.schema_arrow.names[at] for role, at in choose(file.schema_arrow.names).items()}
    return file.read(list(set(names.values()))).select(list(names.values())).rename_columns(list(names))


def _clean(table: pa.Table, config: DataConfig, source: str, dropped: Counter[str]) -> pa.Table:
    """Without the rows that lack a needed value or fall under the rating threshold."""

    def drop(table: pa.Table, mask: pa.ChunkedArray, reason: str) -> pa.Table:
        count = pc.sum(mask).as_py() or 0
        dropped[reason] += count
        return table.filter(pc.invert(mask)) if count else table

    columns = {role: values.plain(table[role]) for role in ("user", "item", *_FURTHER) if role in table.column_names}
    for role, column in columns.items():
        if role in _FURTHER:
            columns[role] = values.without_placeholders(column)
        else:
            columns[role] = values.as_ids(column, role, source)
    if "rating" in columns:
        columns["rating"] = values.as_ratings(columns["rating"], source)
    if "weight" in columns:
        columns["weight"] = values.as_weights(columns["weight"], config.event_weights)
    table = pa.table(columns)
    table = drop(table, pc.and_(values.is_blank(table["user"]), values.is_blank(table["item"])), "empty row")
    unweighed = "type not in data.event_weights" if config.event_weights else "weight negative or not a number"
    for role in columns:
        table = drop(table, values.is_blank(table[role]), unweighed if role == "weight" else f"missing {role}")
    if "rating" in columns:
        table = drop(table, pc.less(table["rating"], config.min_rating), "rating under data.min_rating")
        table = table.drop_columns("rating")
    return table


def concatenate(tables: Iterable[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, text holds them all."""
    tables = list(tables)
    tables = [table for table in tables if len(table)] or tables
    kinds = {role: {table[role].type for table in tables} for role in tables[0].column_names}
    schema = pa.schema({role: found.pop() if len(found) == 1 else pa.large_string() for role, found in kinds.items()})
    return pa.concat_tables(table.cast(schema) for table in tables)


class _Reader:
    def __init__(self, source: Path, config: DataConfig, reading: Reading) -> None:
        self.source, self.config, self.reading, self.rows = source, config, reading, 0
        self.lists: dict[str, str] = {}  # by suffix, the delimiter of the adjacency lists so far
        self.headers: dict[frozenset[str], Path] = {}

    def _layout(self, path: Path, split: bool) -> Layout | None:
        config, suffix = self.config, plain_suffix(path)
        # A test file with the same number of items on each line is ambiguous alone, but not beside its train file.
        if split and suffix in self.lists:
            config = config.model_copy(update={"format": "adjacency", "delimiter": self.lists[suffix]})
        if (layout := recognize(path, config, split)) is None:
            return None
        if layout.kind == "adjacency":
            self.lists[suffix] = layout.delimiter
            self.reading.took(["the first field", "the other fields"], {"user": 0, "item": 1})
        if layout.guessed:
            self.reading.warnings.append(
                f"a file has no header, and is read as {','.join(layout.names)}. If not, set data.columns."
            )
        self.headers.setdefault(frozenset(map(normalize, layout.names)), path)
        if len(self.headers) > 1:
            first, second = self.headers.values()
            raise UserError(
                f"{first} and {second} have different columns, so they are not one table. Name the file to read."
            )
        return layout

    def _tables(self, path: Path, split: bool) -> Iterator[pa.Table]:
        check_readable(path)
        keys, constants = path_keys(path), {}

        def choose(stored: Sequence[str]) -> dict[str, int]:
            names = [*stored, *(key for key in keys if key not in stored)]
            try:
                found = find_columns(stored, self.config, str(path))
            except UserError:
                found = find_columns(names, self.config, str(path))
            self.reading.took(names, found)
            constants.update({role: keys[names[at]] for role, at in found.items() if at >= len(stored)})
            return {role: at for role, at in found.items() if at < len(stored)}

        tables: Iterable[pa.Table] = ()
        if is_parquet(path, self.config):
            tables = [_parquet(path, choose)]
        elif layout := self._layout(path, split):
            tables = read_text(path, layout, self.config, choose, self.reading.dropped)
        for table in tables:
            self.rows += len(table)
            _check_size(self.rows, self.source)
            for role, value in constants.items():
                table = table.append_column(role, pa.repeat(pa.scalar(value, pa.large_string()), len(table)))
            yield _clean(table, self.config, str(path), self.reading.dropped)

    def read(self, files: list[Path], split: bool) -> pa.Table:
        tables: list[pa.Table] = []
        self.headers.clear()
        for file in files:
            with explaining(file, self.config):
                tables += self._tables(file, split)
        if not any(len(table) for table in tables):
            reasons = ", ".join(f"{count} with {reason}" for reason, count in (+self.reading.dropped).items())
            detail, what = f" (rows dropped: {reasons})" if reasons else "", self.source if files[1:] else files[0]
            raise NoEvents(f"{what} is empty: it holds no interactions{detail}. Check the export and the settings.")
        return concatenate(tables)


def _from_matrix(matrix: Any, config: DataConfig, dropped: Counter[str]) -> pa.Table:
    """Other recommenders mark a dislike by a value below 0. `data.min_rating` takes the place of that rule."""
    ratings = matrix.data.astype(np.float64)
    unliked = ratings == 0 if config.min_rating is not None else ~(ratings > 0)
    dropped["value not above 0"] += int(unliked.sum())
    return pa.table({"user": matrix.row, "item": matrix.col, "rating": ratings}).filter(~unliked)


def _from_memory(data: Any, config: DataConfig, reading: Reading) -> pa.Table:
    kind, is_frame = "the matrix" if scipy.sparse.issparse(data) else "the table", hasattr(data, "iloc")
    try:
        if not is_frame:
            data = _from_matrix(data.tocoo(), config, reading.dropped) if kind == "the matrix" else pa.table(data)
        _check_size(len(data), kind.capitalize())
        names = list(map(str, data.columns)) if is_frame else data.column_names
        reading.took(names, found := find_columns(names, config, "the DataFrame" if is_frame else kind))
        if not is_frame:
            return data.select(list(found.values())).rename_columns(list(found))
        series = {role: data.iloc[:, at] for role, at in found.items()}  # the other columns need not be convertible
        series |= {role: column.astype("string") for role, column in series.items() if column.dtype == object}
        return pa.table({role: pa.array(column, from_pandas=True) for role, column in series.items()})
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"Can't read a {type(data).__name__} ({first_line(error)}). "
            "Pass a path, an Arrow table, a DataFrame or a SciPy sparse matrix."
        ) from None


def read_events(data: Any, config: DataConfig, reading: Reading) -> dict[str, pa.Table]:
    """With columns user, item and perhaps time and weight: a table for "train" and each split that DATA fixes."""
    if not isinstance(data, str | Path) or data == "demo":
        table = _from_memory(demo_events() if isinstance(data, str) else data, config, reading)
        table = _clean(table, config, "the table", reading.dropped)
        if not len(table):
            raise NoEvents(f"The table is empty: no row has a usable {' and '.join(roles_needed(config))}. Check it.")
        return {"train": table}
    found, reader = find_files(Path(data), reading), _Reader(Path(data), config, reading)
    _check_size(sum(_stated_rows(file, config) for files in found.values() for file in files), data)
    return {"train" if split == ALL else split: reader.read(files, split != ALL) for split, files in found.items()}
