"""Unpacks what a catalogue's cells hold: lists, nested objects and vectors, stored as such or printed as text."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data import values
from dgl_dgcnhn.errors import UserError

TEXT = pa.large_string()
NamedColumns = dict[str, pa.ChunkedArray]

_BRACKETED = r"(?s)^(\[.*\]|\{.*\}|\(.*\))$"
_MOST_KEYS = 100  # that become columns
_SAMPLE = 100
_DEEPEST = 8
_SHORTEST_VECTOR = 2


def gathered(rows: Any, keys: Any, cells: Any, count: int, rest: str) -> NamedColumns:
    """Returns a column of `count` rows for each key, with | between the cells of one row.

    Keys in any letter case are one. The rarest of too many share the column `rest`, as key=value.
    """
    table = pa.table([rows, keys, cells], pa.schema({"row": pa.int64(), "key": TEXT, "cell": TEXT})).drop_null()
    table = table.append_column("folded", pc.utf8_lower(table["key"]))
    sizes = table.group_by("folded", use_threads=False).aggregate([("key", "first"), ("row", "count")])
    usual = sizes.take(np.sort(pc.sort_indices(sizes, [("row_count", "descending")])[:_MOST_KEYS]))
    place = pc.index_in(table["folded"], usual["folded"])
    labelled = pc.binary_join_element_wise(table["key"], table["cell"], pa.scalar("=", TEXT))
    table = pa.table(
        {
            "row": table["row"],
            "key": usual["key_first"].take(place).fill_null(rest),
            "cell": pc.if_else(pc.is_valid(place), table["cell"], labelled),
        }
    )
    lists = table.group_by(["key", "row"], use_threads=False).aggregate([("cell", "list")])
    columns = {}
    for key in lists["key"].unique().to_pylist():
        some = lists.filter(pc.equal(lists["key"], key))
        joined = pc.binary_join(some["cell_list"], pa.scalar("|", TEXT))
        columns[key] = joined.take(pc.index_in(pa.array(np.arange(count)), some["row"]))
    return columns


def _parsed(text: str, may_be_bare: bool) -> Any:
    """Returns the list or object that JSON, Python or NumPy prints so, or else the text. No code runs."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy puts no commas between strings, which Python would then join.
        value = ast.literal_eval(re.sub(r"""(?<![,\[] )(?<!\[)(['"])\s+(['"])""", r"\1, \2", text))
        return value if isinstance(value, list | tuple | set | dict) else text
    if not may_be_bare:
        return text
    inside = text[1:-1].strip()  # as Spark and PostgreSQL print lists, and NumPy its numbers
    return [part.strip(" '\"") for part in re.split(r"\s+" if re.fullmatch(r"[-+.\de\s]+", inside) else ",", inside)]


def _leaves(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yields each plain value with the keys on the way to it, as in labels.organic."""
    if depth > _DEEPEST:
        raise UserError(f"The items' column {key[:80]!r} is nested over {_DEEPEST} deep. Export it flatter.")
    if isinstance(value, tuple) and len(value) == 2 and depth == 1 and isinstance(value[0], str):  # of Arrow's map
        value = dict([value])
    if isinstance(value, dict):
        if len(value) == 2 and "value" in value and (name := value.get("name") or value.get("key")):
            value = {name: value["value"]}
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner, depth + 1)
    elif isinstance(value, list | tuple | set):
        for inner in sorted(value, key=str) if isinstance(value, set) else value:
            yield from _leaves(key, inner, depth + 1)
    elif value is not None and value == value:
        yield key, str(value)


def _are_vectors(sample: list[Any]) -> bool:
    """Returns whether they are lists of numbers, mostly of one length, and not all whole, which would be codes."""
    if not (sample and all(isinstance(cell, list | tuple) for cell in sample)):
        return False
    lengths, counts = np.unique([len(cell) for cell in sample], return_counts=True)
    with suppress(TypeError, ValueError):
        numbers = np.concatenate([np.array(cell, float) for cell in sample])
        is_regular = counts.max() >= 0.9 * len(sample) and lengths[counts.argmax()] >= _SHORTEST_VECTOR
        return bool(is_regular and numbers.ndim == 1 and np.any(numbers % 1))
    return False


def _as_vectors(name: str, cells: Iterator[Any], count: int, length: int) -> pa.ChunkedArray:
    """A missing vector is all zeros."""
    vectors = np.zeros((count, length), np.float32)
    for row, cell in enumerate(cells):
        try:
            vectors[row] = np.array(cell, np.float32).reshape(length) if cell else 0
        except (TypeError, ValueError):
            raise UserError(
                f"The items' column {name!r} holds vectors of {length} numbers, but row {row + 1} has "
                f"{str(cell)[:60]}. Make all with one model, or leave that cell empty."
            ) from None
    return pa.chunked_array([pa.FixedSizeListArray.from_arrays(np.nan_to_num(vectors, False, 0, 0, 0).ravel(), length)])


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if isinstance(column.type, pa.BaseExtensionType):
        return values.as_ids(column, "item", "the table of items").cast(TEXT)
    if pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):  # or a long id would get an exponent
            column = column.cast(pa.int64())
    return values.unquoted(pa.chunked_array([values.canonical_ids(chunk.cast(TEXT)) for chunk in column.chunks], TEXT))


def unpacked(name: str, column: pa.ChunkedArray) -> tuple[NamedColumns, bool]:
    """Returns columns of text or of vectors, and whether the cells were lists, whose values now have | between them."""
    column = values.plain(column)
    is_text = not pa.types.is_nested(column.type)
    if is_text:
        column = _as_text(column)
        bracketed = pc.sum(pc.match_substring_regex(column, _BRACKETED)).as_py()
        if not bracketed:
            return {name: column}, False
        column = values.without_placeholders(column)
        mostly = bracketed > (len(column) - column.null_count) / 2

    def cells() -> Iterator[Any]:
        for start in range(0, len(column), _SAMPLE):
            for cell in column[start : start + _SAMPLE].to_pylist():
                yield _parsed(cell, mostly) if is_text and cell and re.match(_BRACKETED, cell) else cell

    if is_text and not mostly and all(cell is None or isinstance(cell, str) for cell in cells()):
        return {name: column}, False
    if _are_vectors(sample := list(islice(filter(None, cells()), _SAMPLE))):
        return {name: _as_vectors(name, cells(), len(column), int(np.median(list(map(len, sample)))))}, True
    leaves = [(row, *leaf) for row, cell in enumerate(cells()) for leaf in _leaves(name, cell)]
    rows, keys, texts = ([leaf[at] for leaf in leaves] for at in range(3))
    canonical = values.canonical_ids(pa.array(texts, TEXT))
    return gathered(rows, keys, canonical, len(column), name), not is_text or mostly
