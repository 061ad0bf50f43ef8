"""Reads a file or a table of items or users into columns, with its index, and finds a text file's header."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.files.folders import refuse_table_formats
from dgl_dgcnhn.data.files.layout import TITLE_LINES, recognize
from dgl_dgcnhn.data.files.records import in_blocks, json_records
from dgl_dgcnhn.data.files.text import read_text
from dgl_dgcnhn.data.ids import shape
from dgl_dgcnhn.data.settings import IN_MEMORY, DataConfig
from dgl_dgcnhn.data.sources import check_readable, explaining, is_parquet
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.storage.locations import Location, local_copy, location

Named = list[tuple[str, pa.ChunkedArray]]  # an index has the empty name, and names may recur

_NO_NAME = r"Unnamed: \d+|__index_level_\d+__"
_SAMPLE = 200

in_memory: ContextVar[Mapping[str, Any]] = ContextVar("the tables that a caller gave, by their settings")


def table_of(config: DataConfig, ntype: str) -> Any:
    """Returns the path or the table that `data.item_features` or `data.user_features` stands for."""
    key = f"data.{ntype}_features"
    if (setting := getattr(config, f"{ntype}_features")) != IN_MEMORY:
        if not location(setting).exists():
            raise UserError(f"{setting} does not exist. Name the table of {ntype}s with --set {key}=FILE.")
        return setting
    if key not in in_memory.get({}):
        raise UserError(f"These settings had a table in memory as {key}. Give it again, or name its file.")
    return in_memory.get()[key]


def matches(text: pa.ChunkedArray, known: pa.Array) -> int:
    """Returns how many of the `known` ids the column has."""
    return len(text.filter(pc.is_in(text, known)).unique()) if values.is_text(text.type) else 0


def _printed(cell: Any) -> str | None:
    cell = values.as_python(cell)
    if isinstance(cell, set):
        cell = sorted(cell, key=str)
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=lambda inner: _printed(inner))
    return None if cell is None else str(cell)


def _of_frame(frame: Any) -> Named:
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    named = []
    for series in (*levels, *(frame.iloc[:, at] for at in range(frame.shape[1]))):
        cells = series.map(_printed) if series.dtype == object else series
        named.append(("" if series.name is None else str(series.name), pa.chunked_array(pa.table({"": cells})[0])))
    return named


def _of_records(rows: list[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in dict(row))
    return pa.table({name: pa.array([_printed(row.get(name)) for row in rows], pa.string()) for name in names})


def _of_arrow(table: pa.Table) -> Named:
    """pandas stores an index of consecutive numbers only in the metadata."""
    stored = (table.schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [(x["name"] or "", np.arange(x["start"], x["stop"], x["step"])) for x in stored if isinstance(x, dict)]
    index = [(str(name), pa.chunked_array([numbers])) for name, numbers in ranges if len(numbers) == len(table)]
    return [*index, *zip(table.column_names, table.columns, strict=True)]


def _is_header(row: list[str], below: list[list[str]], at: int | None, is_name: Callable[[str], bool]) -> bool:
    """`at` is the column with the log's ids, if one has any. The row has none of them."""
    if any(map(is_name, row if at is None else [row[at]])):
        return True
    if not row[at := at or 0]:
        return True
    columns = [{other[place] for other in below} - {""} for place in range(len(row))]
    for cell, column in zip(row, columns, strict=True):
        if column and shape(cell).isalpha() and {shape(other) for other in column} <= {"9", "9.9"}:
            return True  # a word above numbers
    recurs = any(cell in column for cell, column in zip(row, columns, strict=True))
    return not (recurs or ("9" in shape(row[at]) and shape(row[at]) in set(map(shape, columns[at]))))


def _under_their_header(columns: list[pa.ChunkedArray], known: pa.Array, is_name: Callable[[str], bool]) -> Named:
    """Returns the columns of a text file, without the header and the titles above it if there are any."""
    tops = [values.unquoted(values.canonical_ids(column[:_SAMPLE].cast(pa.large_string()))) for column in columns]
    rows = [[cell or "" for cell in row] for row in zip(*(top.to_pylist() for top in tops), strict=True)]
    filled = [sum(map(bool, row[1:])) for row in rows]
    first = next((place for place, count in enumerate(filled[:TITLE_LINES]) if 2 * count > max(filled)), 0)
    found = [matches(top, known) for top in tops]
    at = int(np.argmax(found)) if any(found) else None
    names = rows[first]
    numbered = [name for name in names if name] == list(map(str, range(sum(map(bool, names)))))  # by pandas
    is_item = at is not None and matches(tops[at][: first + 1], known)
    # New items may be too few to be compared, so only the run's names tell.
    is_header = _is_header(names, rows[first + 1 :], at, is_name) if len(known) else any(map(is_name, names))
    if numbered or (is_header and not is_item):
        return [(name, column[first + 1 :]) for name, column in zip(names, columns, strict=True)]
    return [(f"column {place}", column) for place, column in enumerate(columns, 1)]


def _of_file(
    path: Path, config: DataConfig, known: pa.Array, is_name: Callable[[str], bool], dropped: Counter[str]
) -> Named:
    check_readable(path)
    refuse_table_formats(path)
    if path.is_dir() or is_parquet(path, config):
        return _of_arrow(pq.read_table(path))
    layout = recognize(path, config, of_items=True)
    if layout is None:
        return []
    if layout.kind == "jsonl":
        tables = list(map(_of_records, in_blocks(json_records(path, config))))
        return _of_arrow(pa.concat_tables(tables, promote_options="default")) if tables else []

    def every(names: Sequence[str]) -> dict[str, int]:
        return {str(at): at for at in range(len(names))}

    tables = [table for table in read_text(path, layout, config, every, dropped) if len(table)]
    if not tables:
        return []
    columns = pa.concat_tables(tables).columns
    return (
        list(zip(layout.names, columns, strict=True))
        if layout.has_header
        else _under_their_header(columns, known, is_name)
    )


def read_item_table(
    source: Any, ntype: str, encoding: str, known: pa.Array, is_name: Callable[[str], bool], dropped: Counter[str]
) -> Named:
    """`known` are the log's ids of that type, and `is_name` tells a word that is likely to stand in a header."""
    if isinstance(source, str | Location):
        if not (path := location(source)).exists():
            raise UserError(
                f"{path} does not exist. Give a table with the {ntype}s' ids, and a column for each feature."
            )
        config = DataConfig(encoding=encoding)
        with local_copy(path) as copy, explaining(copy, config):
            named = _of_file(copy, config, known, is_name, dropped)
    else:
        try:
            source = _of_records(source) if isinstance(source, list) else source
            is_frame = hasattr(source, "iloc")
            named = (
                _of_frame(source if source.ndim == 2 else source.to_frame())
                if is_frame
                else _of_arrow(pa.table(source))
            )
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Can't read the {ntype}s ({first_line(error)}). Pass a path, a table or a DataFrame."
            ) from None
    return [
        ("" if re.fullmatch(_NO_NAME, name) else values.in_one_form(name.strip("'\" ")), cells) for name, cells in named
    ]
