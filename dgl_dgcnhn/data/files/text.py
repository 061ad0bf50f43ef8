"""Reads the text layouts into Arrow tables with a text column for each role."""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dgl_dgcnhn.data.files.columns import roles_needed
from dgl_dgcnhn.data.files.layout import BLOCK_BYTES, SPACES, FileLayout, open_text
from dgl_dgcnhn.data.files.quoting import find_quoting
from dgl_dgcnhn.data.files.records import Choose, json_records, read_records
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import NoTimes, UserError

RolePlaces = dict[str, int]  # by role

# Past both of these, rows of another width are no accident.
_RAGGED_SHARE = 0.2
_FEW_ROWS = 10


def _split_lines(path: Path, layout: FileLayout, config: DataConfig) -> Iterator[pa.ListArray]:
    """The fields of each line that isn't blank, for delimiters that Arrow's CSV reader doesn't take."""
    with open_text(path, config) as text:
        for _ in range(layout.skip):
            text.readline()
        while block := text.readlines(BLOCK_BYTES):
            lines = pc.ascii_rtrim_whitespace(pa.array(block))
            lines = lines.filter(pc.not_equal(lines, ""))
            if layout.delimiter == SPACES:
                yield pc.ascii_split_whitespace(pc.ascii_ltrim_whitespace(lines))
            else:
                yield pc.split_pattern(pc.ascii_ltrim(lines, " "), layout.delimiter)


def _adjacency(path: Path, layout: FileLayout, config: DataConfig, dropped: Counter[str]) -> Iterator[pa.Table]:
    if len(needed := roles_needed(config)) > 2:
        raise (NoTimes if needed[2:] == ["time"] else UserError)(
            f"{path} lists users and items, without times or ratings. "
            "Use data.split=random, and no setting of ratings, quantities or weights."
        )
    for lines in _split_lines(path, layout, config):
        items = pc.list_slice(lines, 1)
        dropped["missing item"] += int(np.sum(pc.list_value_length(items).to_numpy() == 0))
        users = pc.ascii_trim(pc.list_element(lines, 0), " ").take(pc.list_parent_indices(items))
        yield pa.table({"user": users, "item": pc.ascii_trim(items.flatten(), " ")})


def _split_table(
    path: Path, layout: FileLayout, columns: RolePlaces, config: DataConfig, dropped: Counter[str]
) -> Iterator[pa.Table]:
    for lines in _split_lines(path, layout, config):
        whole = lines.filter(pc.equal(pc.list_value_length(lines), len(layout.names)))
        dropped["wrong number of fields"] += len(lines) - len(whole)
        yield pa.table({role: pc.list_element(whole, at) for role, at in columns.items()})


def _csv(
    path: Path, layout: FileLayout, columns: RolePlaces, config: DataConfig, dropped: Counter[str]
) -> Iterator[pa.Table]:
    quoting = find_quoting(path, layout, config, columns.values())
    reasons = []
    too_long = []

    def skip(row: Any) -> str:
        if row.actual_columns > row.expected_columns and "weight" in columns and row.text.strip(layout.delimiter):
            too_long.append(row.text)
        if layout.delimiter in row.text or row.text.strip():
            reasons.append("wrong number of fields" if row.text.strip(f" \t{layout.delimiter}") else "empty row")
        return "skip"

    read = [str(at) for at in set(columns.values())]  # a column may play two roles
    table = pyarrow.csv.read_csv(
        pa.input_stream(str(path)),
        pyarrow.csv.ReadOptions(
            column_names=[str(at) for at in range(len(layout.names))],
            skip_rows=layout.skip,
            encoding=config.encoding,
            block_size=BLOCK_BYTES,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=quoting != "plain" and '"',
            escape_char=quoting == "backslash" and "\\",
            newlines_in_values=quoting != "plain",
            invalid_row_handler=skip,
        ),
        pyarrow.csv.ConvertOptions(include_columns=read, column_types=dict.fromkeys(read, pa.string())),
    )
    if too_long:  # as a weight of 1,201 without quotes makes it
        raise UserError(
            f"The row {too_long[0][:80]!r} of {path} has too many fields. Quote values that hold the delimiter."
        )
    dropped.update(reasons)
    yield pa.table({role: table[str(at)] for role, at in columns.items()})


def _without_repeated_headers(table: pa.Table, names: dict[str, str], dropped: Counter[str]) -> pa.Table:
    """Of files that were joined with cat, each perhaps with its byte order mark."""
    forms = {role: pa.array([name, f"\ufeff{name}", f'\ufeff"{name}"']) for role, name in names.items()}
    is_header = reduce(pc.and_, (pc.is_in(table[role], spellings) for role, spellings in forms.items()))
    dropped["repeated header"] += (repeats := pc.sum(is_header).as_py() or 0)
    return table.filter(pc.invert(is_header)) if repeats else table


def read_text(
    path: Path, layout: FileLayout, config: DataConfig, choose: Choose, dropped: Counter[str]
) -> Iterator[pa.Table]:
    if layout.kind == "jsonl":
        yield from read_records(json_records(path, config), choose)
        return
    if layout.kind == "adjacency":
        yield from _adjacency(path, layout, config, dropped)
        return
    columns = choose(layout.names)
    with open_text(path, config) as text:
        if not any(line.strip() for line in islice(text, layout.skip, None)):
            return
    reader = _csv if len(layout.delimiter) == 1 and (layout.delimiter != SPACES or layout.quoted) else _split_table
    kept = 0
    ragged_before = dropped["wrong number of fields"]
    for table in reader(path, layout, columns, config, dropped):
        kept += len(table)
        if layout.padded:
            table = pa.table({role: pc.utf8_trim(table[role], ' \t"') for role in columns})
        if layout.has_header:
            table = _without_repeated_headers(table, {role: layout.names[at] for role, at in columns.items()}, dropped)
        yield table
    ragged = dropped["wrong number of fields"] - ragged_before
    if ragged > min(kept, max(_RAGGED_SHARE * kept, _FEW_ROWS)):
        raise UserError(
            f"{'Most' if ragged > kept else ragged} rows of {path} don't have {len(layout.names)} fields, one for each "
            "column name. Correct them or the header, or check data.delimiter and data.columns."
        )
