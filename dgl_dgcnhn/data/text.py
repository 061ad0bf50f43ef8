"""Reads the text layouts into Arrow tables with a text column for each role."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.columns import find_columns, roles_needed
from dgl_dgcnhn.data.layout import SPACES, Layout, open_text
from dgl_dgcnhn.errors import UserError

_BLOCK_BYTES = 2**24
_JSON_BLOCK_LINES = 100_000


def _split_lines(path: Path, layout: Layout, config: DataConfig) -> Iterator[pa.ListArray]:
    """The fields of each line that isn't blank, for delimiters that Arrow's CSV reader doesn't take."""
    with open_text(path, config) as text:
        for _ in range(layout.skip):
            text.readline()
        while block := text.readlines(_BLOCK_BYTES):
            lines = pc.ascii_trim_whitespace(pa.array(block))
            lines = lines.filter(pc.not_equal(lines, ""))
            if layout.delimiter == SPACES:
                yield pc.ascii_split_whitespace(lines)
            else:
                yield pc.split_pattern(lines, layout.delimiter)


def _adjacency(path: Path, layout: Layout, config: DataConfig, dropped: Counter[str]) -> Iterator[pa.Table]:
    if len(roles_needed(config)) > 2:
        raise UserError(
            f"{path} lists users and items, without times or ratings. Use data.split=random and no data.min_rating."
        )
    for lines in _split_lines(path, layout, config):
        items = pc.list_slice(lines, 1)
        dropped["missing item"] += int(np.sum(pc.list_value_length(items).to_numpy() == 0))
        yield pa.table({"user": pc.list_element(lines, 0).take(pc.list_parent_indices(items)), "item": items.flatten()})


def _split_table(path: Path, layout: Layout, config: DataConfig, dropped: Counter[str]) -> Iterator[pa.Table]:
    columns = find_columns(layout.names, config, str(path))
    for lines in _split_lines(path, layout, config):
        whole = lines.filter(pc.equal(pc.list_value_length(lines), len(layout.names)))
        dropped["wrong number of fields"] += len(lines) - len(whole)
        yield pa.table({role: pc.list_element(whole, at) for role, at in columns.items()})


def _check_quotes(path: Path, layout: Layout, config: DataConfig, rows: int) -> None:
    """After a quote mark that is never closed, Arrow takes the following rows for one long value, without a word."""
    with open_text(path, config) as text:
        lines, quotes, last = 0, False, "\n"
        while block := text.read(_BLOCK_BYTES):
            lines, quotes, last = lines + block.count("\n"), quotes or '"' in block, block[-1]
    if not quotes or lines + (last != "\n") == layout.skip + rows:
        return
    with open_text(path, config) as text:
        reader = csv.reader(islice(text, layout.skip, None), delimiter=layout.delimiter, strict=True)
        while True:
            first = reader.line_num + 1
            try:
                next(reader)
            except StopIteration:
                return
            except csv.Error:
                if reader.line_num > first:
                    raise UserError(
                        f"Line {layout.skip + first} of {path} opens a quote that is never closed. "
                        "Correct it, or if quote marks are plain text in this file, use --set data.quoted=false"
                    ) from None


def _csv(path: Path, layout: Layout, config: DataConfig, dropped: Counter[str]) -> Iterator[pa.Table]:
    columns = find_columns(layout.names, config, str(path))
    ragged: list[bool] = []  # for each such row, whether it holds anything

    def skip(row: Any) -> str:
        ragged.append(bool(row.text.strip(f" \t{layout.delimiter}")))
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.input_stream(str(path)),
        pyarrow.csv.ReadOptions(
            column_names=[str(at) for at in range(len(layout.names))],
            skip_rows=layout.skip,
            encoding=config.encoding,
            block_size=_BLOCK_BYTES,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if config.quoted else False,
            newlines_in_values=config.quoted,
            invalid_row_handler=skip,
        ),
        pyarrow.csv.ConvertOptions(
            include_columns=[str(at) for at in columns.values()],
            column_types={str(at): pa.string() for at in columns.values()},
        ),
    ).rename_columns(list(columns))
    if config.quoted:
        _check_quotes(path, layout, config, len(table) + len(ragged))
    dropped["wrong number of fields"] += sum(ragged)
    yield table


def _json_lines(path: Path, config: DataConfig) -> Iterator[pa.Table]:
    # Arrow's JSON reader refuses a column of both numbers and strings, and rounds long numeric ids.
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    keys: dict[str, str] = {}
    with open_text(path, config) as text:
        numbered = ((number, line) for number, line in enumerate(text, 1) if line.strip())
        while block := list(islice(numbered, _JSON_BLOCK_LINES)):
            records = []
            for number, line in block:
                try:
                    records.append(decode(line))
                except ValueError:
                    records.append(None)
                if not isinstance(records[-1], dict):
                    raise UserError(f"Line {number} of {path} is not a JSON object. Write one whole object a line.")
            if not keys:
                names = list(dict.fromkeys(key for record in records for key in record))
                keys = {role: names[at] for role, at in find_columns(names, config, str(path)).items()}
            yield pa.table({role: pa.array([r.get(key) for r in records], pa.string()) for role, key in keys.items()})


def read_text(path: Path, layout: Layout, config: DataConfig, dropped: Counter[str]) -> Iterator[pa.Table]:
    if layout.kind == "jsonl":
        yield from _json_lines(path, config)
        return
    if layout.kind == "adjacency":
        yield from _adjacency(path, layout, config, dropped)
        return
    columns = find_columns(layout.names, config, str(path))
    with open_text(path, config) as text:
        if not any(line.strip() for line in islice(text, layout.skip, None)):
            return
    reader = _csv if len(layout.delimiter) == 1 and layout.delimiter != SPACES else _split_table
    kept, ragged_before = 0, dropped["wrong number of fields"]
    for table in reader(path, layout, config, dropped):
        kept += len(table)
        if layout.padded:
            table = pa.table({role: pc.utf8_trim(table[role], ' \t"') for role in columns})
        if layout.has_header:  # files that were joined with cat
            is_header = pc.and_(*(pc.equal(table[role], layout.names[columns[role]]) for role in ("user", "item")))
            if repeats := pc.sum(is_header).as_py():
                dropped["repeated header"] += repeats
                table = table.filter(pc.invert(is_header))
        yield table
    if dropped["wrong number of fields"] - ragged_before > kept:
        raise UserError(
            f"Most rows of {path} don't have {len(layout.names)} fields, one for each column name. "
            "Correct the header, or check data.delimiter and data.columns."
        )
