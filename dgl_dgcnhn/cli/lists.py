"""Id lists in, recommendation lists out."""

import csv
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from types import SimpleNamespace
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location, local_copy, location
from dgl_dgcnhn.storage.locks import locked_name

log = logging.getLogger(__name__)

_ID_COLUMNS = ("user", "query", "item")
_FORMULA_START = r"^\s*[=+\-@]|^[\t\r\n]"
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?$"


def read_id_list(path: str | Location) -> list[str]:
    """Returns the ids of a file that has one in each line, and no header."""
    try:
        with local_copy(location(path)) as copy:
            return [line for line in copy.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read {path}: {first_line(error)}. Give a UTF-8 file with one id a line.") from None


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_list(column.type):
        return pa.chunked_array([[json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()]], pa.string())
    return column.cast(pa.large_string())


def _read_as_formulas(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns whether a spreadsheet would run each id."""
    return pc.and_not(pc.match_substring_regex(ids, _FORMULA_START), pc.match_substring_regex(ids, _NEGATIVE_NUMBER))


def _write_csv(tables: Iterator[pa.Table], file: TextIO, spreadsheet: bool | None) -> None:
    # The writer quotes a carriage return only if its own lines end in one.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")))
    warned = False
    for number, table in enumerate(tables):
        table = table.flatten()
        columns = {name: _as_text(table[name]) for name in table.column_names}
        for name in set(_ID_COLUMNS) & set(columns) if spreadsheet is not False else ():
            formulas = _read_as_formulas(columns[name])
            if not pc.any(formulas).as_py():
                continue
            columns[name] = pc.if_else(formulas, pc.utf8_replace_slice(columns[name], 0, 0, "'"), columns[name])
            if not (warned or spreadsheet):
                log.warning("Warning: ids that would read as formulas get a ' before them; --no-spreadsheet omits it.")
                warned = True
        if number == 0:
            writer.writerow(columns)
        writer.writerows(zip(*(column.to_pylist() for column in columns.values()), strict=True))


def write_lists(tables: Iterable[pa.Table], out: Location | None, spreadsheet: bool | None) -> None:
    """To Parquet or CSV by the name of `out`, or as CSV to standard output.

    Unless `spreadsheet` is False, no id of a CSV reads as a formula. If it is True, a file also starts with the mark
    by which a spreadsheet knows UTF-8.
    """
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
