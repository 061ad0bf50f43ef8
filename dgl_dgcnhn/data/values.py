"""Turns raw columns into ids, ratings and weights."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.errors import UserError

# What databases and data frames write for a missing value. In an id column they are ids, and get a warning.
_PLACEHOLDERS = [
    "",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "null",
    "none",
    "nan",
    "nat",
    r"\n",
    "-",
    "0000-00-00",
    "0000-00-00 00:00:00",
]
FLOAT_ID = r"^(-?\d+)\.0+$"
NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_DECIMAL_COMMA = r"^(-?\d+),(\d{1,2})$"  # 4,5 has one; 1,234 could be either, and is no number
_HEAVIEST = 1e28  # so that the sum of a pair's weights stays within float32


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without dictionary encoding or string views, and with NaN as missing."""
    if pa.types.is_dictionary(column.type):
        kind = pa.large_string() if is_text(column.type.value_type) else column.type.value_type
        column = column.cast(pa.dictionary(column.type.index_type, kind)).cast(kind)
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def without_placeholders(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Of times or ratings: trimmed, and missing where the text only says so."""
    if not is_text(column.type):
        return column
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(pc.ascii_lower(column), pa.array(_PLACEHOLDERS, column.type)), None, column)


def is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not is_text(column.type):
        return pc.is_null(column)
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)


def as_ids(column: pa.ChunkedArray, role: str, source: str) -> pa.ChunkedArray:
    """Integers as int64 where they fit, and all else as text."""
    if pa.types.is_floating(column.type):
        # pandas makes floats of an integer column with a gap; past the mantissa, the ids are already lost.
        largest = pc.max(pc.abs(column)).as_py() or 0
        exact = largest < (2**53 if column.type == pa.float64() else 2**24)
        if not exact or pc.any(pc.not_equal(pc.floor(column), column)).as_py():
            raise UserError(f"The {role} ids in {source} are inexact floating-point numbers. Export them as text.")
        return column.cast(pa.int64())
    if pa.types.is_integer(column.type) and (pc.max(column).as_py() or 0) < 2**63:
        return column.cast(pa.int64())
    try:
        if isinstance(column.type, pa.BaseExtensionType):  # UUIDs
            return pa.chunked_array([[None if v is None else str(v) for v in column.to_pylist()]], pa.string())
        return column if is_text(column.type) else column.cast(pa.large_string())
    except pa.ArrowException:
        raise UserError(f"The {role} ids in {source} are of type {column.type}. Export text or integers.") from None


def as_ratings(column: pa.ChunkedArray, source: str) -> pa.ChunkedArray:
    if not is_text(column.type):
        return column.cast(pa.float64(), safe=False)
    column = pc.replace_substring_regex(column, _DECIMAL_COMMA, r"\1.\2")
    try:
        return column.cast(pa.float64())
    except pa.ArrowInvalid as error:
        raise UserError(
            f"A rating in {source} is no plain number ({error}). Correct it or data.rating_column."
        ) from None


def as_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Missing where the text is no number."""
    text = pc.replace_substring_regex(text, _DECIMAL_COMMA, r"\1.\2")
    return pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64())


def as_weights(column: pa.ChunkedArray, of_types: Mapping[str, float] | None) -> pa.ChunkedArray:
    """Missing for a type that has no weight, and for a weight that is negative or no number."""
    if of_types is not None:
        types = pc.utf8_lower(pa.array(of_types, pa.large_string()))
        return pa.array(of_types.values()).take(pc.index_in(pc.utf8_lower(column.cast(types.type)), types))
    weights = as_numbers(column) if is_text(column.type) else column.cast(pa.float64(), safe=False)
    return pc.if_else(pc.and_(pc.greater_equal(weights, 0), pc.less(weights, _HEAVIEST)), weights, None)
