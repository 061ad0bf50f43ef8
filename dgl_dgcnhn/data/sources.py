"""Finds the files behind a DATA argument, and reads them or an in-memory table into one table of events."""

from collections import Counter
from collections.abc import Iterable, Iterator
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
from dgl_dgcnhn.data.layout import COMPRESSED, Layout, plain_suffix, recognize
from dgl_dgcnhn.data.text import read_text
from dgl_dgcnhn.errors import UserError, first_line

MAX_ROWS = 2**31 - 1
_SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val"), "test": ("test",)}
_PART_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_UNREADABLE_SUFFIXES = (".zip", ".tar", ".tgz", ".xz", ".7z", ".xlsx", ".xls", ".pkl", ".pickle", ".npz")


def check_size(rows: int, source: str) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{source} holds {rows:,} rows, past the limit of {MAX_ROWS:,}. Use a shorter period.")


@contextmanager
def _explaining(path: Path, config: DataConfig) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, OSError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(
                f"{path} is not {config.encoding} text. If it is damaged, export it again; "
                "otherwise name its encoding, as in --set data.encoding=cp1252"
            ) from None
        raise UserError(f"Can't read {path}: {first_line(error)}. Check the file, or export it again.") from None


def _is_parquet(path: Path, config: DataConfig) -> bool:
    if config.format != "auto":
        return config.format == "parquet"
    with open(path, "rb") as file:
        return plain_suffix(path) in (".parquet", ".pq") or file.read(5) == b"PAR1\x15"


def _select(table: pa.Table, config: DataConfig, source: str) -> pa.Table:
    return pa.table({role: table.column(at) for role, at in find_columns(table.column_names, config, source).items()})


def _parquet(path: Path, config: DataConfig) -> pa.Table:
    file = pq.ParquetFile(path, page_checksum_verification=True)
    check_size(file.metadata.num_rows, str(path))
    # Hive-style folders keep some columns in the path: date=2024-01-31/part-0.parquet.
    stored = file.schema_arrow.names
    keys = {k: v for k, _, v in (part.partition("=") for part in path.parent.parts) if v and k not in stored}
    try:
        names, columns = stored, find_columns(stored, config, str(path))
    except UserError:
        names, columns = [*stored, *keys], find_columns([*stored, *keys], config, str(path))
    table = file.read([names[at] for at in columns.values() if at < len(stored)])
    for key in set(keys) & {names[at] for at in columns.values()}:
        table = table.append_column(key, pa.repeat(keys[key], file.metadata.num_rows))
    return pa.table({role: table[names[at]] for role, at in columns.items()})


def column_names(path: Path, config: DataConfig) -> list[str]:
    """Of a Parquet file, or of a text file with a header."""
    with _explaining(path, config):
        if _is_parquet(path, config):
            return pq.read_schema(path).names
        layout = recognize(path, config)
    if layout is None or not layout.has_header:
        raise UserError(f"{path} has no header that names its columns. Add one, or give CSV or Parquet.")
    return list(layout.names)


def _part_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(("_", ".")) for part in file.relative_to(path).parts)
    ]
    files = [file for file in visible if plain_suffix(file) in _PART_SUFFIXES or file.name.startswith("part-")]
    if not files:
        raise UserError(
            f"{path} holds neither train.* and test.* nor Parquet or CSV part files. Name the file to read."
        )
    return files


def _split_paths(folder: Path) -> dict[str, Path]:
    found = {}
    for split, stems in _SPLIT_NAMES.items():
        matches = [path for path in sorted(folder.iterdir()) if path.name.lower().partition(".")[0] in stems]
        if len(matches) > 1:
            raise UserError(f"{folder} holds both {matches[0].name} and {matches[1].name}. Keep one {split} file.")
        if matches:
            found[split] = matches[0]
    if found and "train" not in found:
        raise UserError(f"{folder} holds {next(iter(found.values())).name} but no train.* file. Add it.")
    return found


def _clean(table: pa.Table, config: DataConfig, source: str, dropped: Counter[str]) -> pa.Table:
    """Without the rows that lack a needed value or fall under the rating threshold."""

    def drop(table: pa.Table, mask: pa.ChunkedArray, reason: str) -> pa.Table:
        count = pc.sum(mask).as_py() or 0
        dropped[reason] += count
        return table.filter(pc.invert(mask)) if count else table

    columns = {role: values.plain(table[role]) for role in table.column_names}
    columns |= {role: values.as_ids(columns[role], role, source) for role in ("user", "item")}
    if "rating" in columns:
        columns["rating"] = values.as_ratings(columns["rating"], source)
    table = pa.table(columns)
    table = drop(table, pc.and_(values.is_blank(table["user"]), values.is_blank(table["item"])), "empty row")
    for role in columns:
        table = drop(table, values.is_blank(table[role]), f"missing {role}")
    if "rating" in columns:
        table = drop(table, pc.less(table["rating"], config.min_rating), "rating under data.min_rating")
        table = table.drop_columns("rating")
    return table


def concatenate(tables: Iterable[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, text holds them all."""
    tables = list(tables)
    tables = [table for table in tables if len(table)] or tables
    kinds = {role: {table[role].type for table in tables} for role in tables[0].column_names}
    schema = pa.schema({role: found.pop() if len(found) == 1 else pa.string() for role, found in kinds.items()})
    return pa.concat_tables(table.cast(schema) for table in tables)


class _Reader:
    def __init__(self, config: DataConfig, dropped: Counter[str], split: bool) -> None:
        self.config, self.dropped, self.split = config, dropped, split
        self.adjacency_suffix: str | None = None
        self.headers: dict[frozenset[str], Path] = {}

    def _tables(self, path: Path) -> Iterator[pa.Table]:
        if plain_suffix(path) in _UNREADABLE_SUFFIXES:
            raise UserError(
                f"{path} is a {plain_suffix(path)} file, which is not read. Unpack it or export it as CSV or Parquet; "
                f"text may be compressed as {', '.join(COMPRESSED)}."
            )
        if _is_parquet(path, self.config):
            yield _parquet(path, self.config)
            return
        # A test file with the same number of items on each line is ambiguous alone, but not beside its train file.
        follows_train = self.split and plain_suffix(path) == self.adjacency_suffix
        config = self.config.model_copy(update={"format": "adjacency"}) if follows_train else self.config
        layout: Layout | None = recognize(path, config, self.split)
        if layout is not None:
            if layout.kind == "adjacency":
                self.adjacency_suffix = plain_suffix(path)
            self.headers.setdefault(frozenset(map(normalize, layout.names)), path)
            if len(self.headers) > 1:
                first, second = self.headers.values()
                raise UserError(
                    f"{first} and {second} have different columns, so they are not one table. Name the file to read."
                )
            yield from read_text(path, layout, self.config, self.dropped)

    def read(self, path: Path) -> pa.Table:
        tables = []
        self.headers.clear()
        for file in _part_files(path):
            with _explaining(file, self.config):
                tables += [_clean(table, self.config, str(file), self.dropped) for table in self._tables(file)]
        if not any(len(table) for table in tables):
            reasons = ", ".join(f"{count} with {reason}" for reason, count in (+self.dropped).items())
            detail = f" (rows dropped: {reasons})" if reasons else ""
            raise UserError(f"{path} is empty: it holds no interactions{detail}. Check the export and the settings.")
        return concatenate(tables)


def _from_memory(data: Any, config: DataConfig) -> pa.Table:
    if scipy.sparse.issparse(data):
        matrix = data.tocoo()
        ratings = matrix.data.astype(np.float64)
        table = pa.table({"user": matrix.row, "item": matrix.col, "rating": ratings}).filter(ratings != 0)
        return _select(table, config, "the matrix")
    try:
        if hasattr(data, "iloc"):  # Only the needed columns of a pandas frame have to be convertible.
            columns = find_columns([str(name) for name in data.columns], config, "the DataFrame")
            series = {role: data.iloc[:, at] for role, at in columns.items()}
            series |= {role: column.astype("string") for role, column in series.items() if column.dtype == object}
            return pa.table({role: pa.array(column, from_pandas=True) for role, column in series.items()})
        return _select(pa.table(data), config, "the table")
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Can't read a {type(data).__name__} ({first_line(error)}). "
            "Pass a path, an Arrow table, a DataFrame or a SciPy sparse matrix."
        ) from None


def read_events(data: Any, config: DataConfig, dropped: Counter[str]) -> dict[str, pa.Table]:
    """Tables with columns user, item and perhaps time: one for "train", and one for each split that DATA fixes."""
    if not isinstance(data, str | Path) or data == "demo":
        table = _from_memory(demo_events() if isinstance(data, str) else data, config)
        table = _clean(table, config, "the table", dropped)
        if not len(table):
            raise UserError(f"The table is empty: no row has a usable {' and '.join(roles_needed(config))}. Check it.")
        return {"train": table}
    path = Path(data)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a file, a folder with train.* and test.*, or `demo`.")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device, which can be read only once. Save the data to a file first.")
    splits = _split_paths(path) if path.is_dir() else {}
    reader = _Reader(config, dropped, bool(splits))
    return {split: reader.read(source) for split, source in (splits or {"train": path}).items()}
