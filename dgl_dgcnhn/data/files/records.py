"""Reads nested records. JSON has one on each line, or is a document as pandas and web services write it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from dgl_dgcnhn.data.files.layout import open_text
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.values import as_cell
from dgl_dgcnhn.errors import UserError

Choose = Callable[[Sequence[str]], dict[str, int]]  # from a file's column names, the position of each role
Paths = dict[str, tuple[str, ...]]  # by role: the keys on the way to its value

_RECORDS_AT_A_TIME = 100_000
_DEEPEST = 6
# Arrow's JSON reader refuses a column of both numbers and strings, and rounds long numeric ids.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _are(kind: type, values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _unpacked(document: Any) -> list[Any]:
    """The records of a document, which may be one itself."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if _are(list, [document.get("columns"), document.get("data")]) and _are(list, document["data"]):
        rows = zip(document.get("index") or [None] * len(document["data"]), document["data"], strict=True)
        return [{"": index} | dict(zip(map(str, document["columns"]), row, strict=True)) for index, row in rows]
    if len(lists := [x for x in values if isinstance(x, list) and x and _are(dict, x)]) == 1:
        return lists[0]
    if _are(list, values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not _are(dict, values):
        return [document]
    # Rows are the side with numbers for keys, or else the longer one. Their keys are an index, without a name.
    inner = dict.fromkeys(key for value in values for key in value)
    if (all(map(str.isdigit, document)), len(document)) > (all(map(str.isdigit, inner)), len(inner)):
        return [{"": index} | row for index, row in document.items()]
    return [{"": index} | {name: column.get(index) for name, column in document.items()} for index in inner]


def _from_documents(path: Path, text: str) -> Iterator[Any]:
    documents = []
    gap = re.compile(r"\s*")
    at = 0
    try:
        while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            document, at = _DECODER.raw_decode(text, at)
            documents.append(document)
        records = (
            documents if len(documents) > 1 and _are(dict, documents) else [r for d in documents for r in _unpacked(d)]
        )
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a whole JSON table: {error}. Export it again.") from None
    if not _are(dict, records):
        raise UserError(f"{path} holds JSON values that are not objects. Write an object for each event.")
    yield from records


def _as_object(line: str) -> Any:
    try:
        return record if isinstance(record := _DECODER.decode(line), dict) else None
    except (ValueError, RecursionError):
        return None


def json_records(path: Path, config: DataConfig) -> Iterator[Any]:
    with open_text(path, config) as text:
        first, *more = islice(filter(str.strip, text), 2)
    with open_text(path, config) as text:
        start = first.lstrip()[0]
        if start == "[" or (start == "{" and not (more and _as_object(first))):
            yield from _from_documents(path, text.read())
            return
        for number, line in enumerate(text, 1):
            if line.strip():
                if (record := _as_object(line)) is None:
                    raise UserError(f"Line {number} of {path} is not a JSON object. Write one whole object a line.")
                yield record


def in_blocks(records: Iterable[Any]) -> Iterator[list[Any]]:
    records = iter(records)
    return iter(lambda: list(islice(records, _RECORDS_AT_A_TIME)), [])


def _paths(values: list[Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the keys on the way to each plain value, through objects and lists of them."""
    within = [each for value in values for each in (value if isinstance(value, list) else [value])]
    objects = [each for each in within if isinstance(each, dict)]
    if above and (not objects or any(isinstance(each, str | int) for each in within)):
        yield above
    for key in dict.fromkeys(key for each in objects for key in each) if len(above) < _DEEPEST else ():
        yield from _paths([each[key] for each in objects if key in each], (*above, key))


def _at(value: Any, path: tuple[str, ...]) -> Any:
    """Returns the value at the end of the path, or a tuple of them if it leads through a list."""
    for depth, key in enumerate(path):
        if isinstance(value, list):
            return tuple(_at(each, path[depth:]) for each in value)
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _rows(record: Any, paths: Paths) -> Iterable[tuple[Any, ...]]:
    """Returns a record's row, or a row for each of its items if it lists them, as an order does."""
    cells = {role: _at(record, path) for role, path in paths.items()}
    item = next((cell for role, cell in cells.items() if role.startswith("item") and cell not in (None, ())), None)
    count = len(item) if isinstance(item, tuple) else 1
    listed = (cell if isinstance(cell, tuple) else (cell,) * count for cell in cells.values())
    return zip(*(cell if len(cell) == count else (None,) * count for cell in listed), strict=True)


def read_records(records: Iterable[Any], choose: Choose, paths: Paths | None = None) -> Iterator[pa.Table]:
    """Yields tables with a text column for each role. A nested key is named like `properties.product_id`."""
    for block in in_blocks(records):
        if paths is None:
            found = list(_paths(block))
            paths = {role: found[at] for role, at in choose([".".join(map(str, path)) for path in found]).items()}
        if max(map(len, paths.values())) == 1:
            columns: Iterable[Any] = ([record.get(key) for record in block] for (key,) in paths.values())
        else:
            columns = zip(*(row for record in block for row in _rows(record, paths)), strict=True)
        cells = ([as_cell(cell, role) for cell in column] for role, column in zip(paths, columns, strict=True))
        yield pa.table([pa.array(column, pa.string()) for column in cells], list(paths))
