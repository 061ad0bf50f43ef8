"""Reads JSON: an object on each line, or a whole document of one of the shapes that pandas and web services write."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.files.layout import open_text
from dgl_dgcnhn.errors import UserError

Choose = Callable[[Sequence[str]], dict[str, int]]  # from a file's column names, the position of each role

_RECORDS_AT_A_TIME = 100_000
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


def _records(path: Path, config: DataConfig) -> Iterator[Any]:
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


def read_json(
    path: Path, config: DataConfig, choose: Choose | None, as_text: Callable[[Any], str | None]
) -> Iterator[pa.Table]:
    """Without `choose`, each table has all the keys of its records."""
    records = _records(path, config)
    keys = None
    while block := list(islice(records, _RECORDS_AT_A_TIME)):
        if keys is None or choose is None:
            names = list(dict.fromkeys(key for record in block for key in record))
            keys = {role: names[at] for role, at in choose(names).items()} if choose else {x: x for x in names}
        yield pa.table(
            {role: pa.array([as_text(record.get(key)) for record in block], pa.string()) for role, key in keys.items()}
        )
