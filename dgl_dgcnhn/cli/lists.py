"""Id lists in, recommendation lists out."""

import csv
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.locks import locked_name

log = logging.getLogger(__name__)

_ID_COLUMNS = ("user", "query", "item")
_FORMULA_START = r"^([=+\-@\t\r\n])"


def read_id_list(path: Path | None) -> list[str] | None:
    """One id a line, with no header."""
    if path is None:
        return None
    try:
        return [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read {path}: {first_line(error)}. Give a UTF-8 file with one id a line.") from None


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_list(column.type):
        return pa.chunked_array([[json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()]], pa.string())
    return column.cast(pa.large_string())


def _write_csv(tables: Iterator[pa.Table], file: TextIO, spreadsheet: bool) -> None:
    # The writer quotes a carriage return only if its own lines end in one.
    writer, warned = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))), False
    for number, table in enumerate(tables):
        table = table.flatten()
        columns = {name: _as_text(table[name]) for name in table.column_names}
        for name in set(_ID_COLUMNS) & set(columns):
            if spreadsheet:
                columns[name] = pc.replace_substring_regex(columns[name], _FORMULA_START, r"'\1")
            elif not warned and pc.any(pc.starts_with(columns[name], "=")).as_py():
                log.warning("Warning: some ids start with '='. If a spreadsheet will open this, pass --spreadsheet.")
                warned = True
        if number == 0:
            writer.writerow(columns)
        writer.writerows(zip(*(column.to_pylist() for column in columns.values()), strict=True))


def write_lists(tables: Iterable[pa.Table], out: Path | None, spreadsheet: bool) -> None:
    """To Parquet or CSV by the name of `out`, or as CSV to standard output."""
    tables = iter(tables)
    if out is None:
        _write_csv(tables, sys.stdout, spreadsheet)
        return
    with locked_name(out), files.staged(out) as staging:
        if out.suffix.lower() == ".parquet":
            first = next(tables)
            with pq.ParquetWriter(staging, first.schema.with_metadata(files.VERSION_TAG)) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
        else:
            with open(staging, "w", encoding="utf-8-sig" if spreadsheet else "utf-8", newline="") as file:
                _write_csv(tables, file, spreadsheet)
