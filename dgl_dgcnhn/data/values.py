"""Turns raw columns into ids, quantities and weights."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.errors import BadEvents, UserError

# What databases and data frames write for a missing value, in any letter case.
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
# Those that are no id either. Case counts here, and NA is not among them, since names and codes are spelled so.
_MISSING_IDS = [
    *("NULL", "null", "(NULL)", "(null)", r"\N", "None", "undefined", "(not set)"),
    *("NaN", "nan", "<NA>", "N/A", "n/a", "#N/A"),
]
_FLOAT_ID = r"^(-?\d+)\.0+$"
_ROUNDED_ID = r"^-?\d([.,]\d+)?[eE]\+\d\d$"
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
    """Returns text trimmed, and missing where it only says so."""
    if not is_text(column.type):
        return column
    placeholders = pa.array(_PLACEHOLDERS, column.type)
    chunks = []
    for chunk in column.chunks:  # one at a time, since each step makes a copy
        chunk = pc.utf8_trim_whitespace(chunk)
        chunks.append(pc.if_else(pc.is_in(pc.ascii_lower(chunk), placeholders), None, chunk))
    return pa.chunked_array(chunks, column.type)


def is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not is_text(column.type):
        return pc.is_null(column)
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)


def _any_holds(text: pa.ChunkedArray, sign: str) -> bool:
    """Whether any value holds that sign, which is far quicker to learn than whether it fits a pattern."""
    return bool(pc.any(pc.match_substring(text, sign)).as_py())


def canonical_ids(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns each id's one spelling: without padding, and a whole number without the .0 of a float."""
    text = pc.utf8_trim_whitespace(pc.ascii_trim(text, "\0 "))  # fixed-width exports fill up with either
    return pc.replace_substring_regex(text, _FLOAT_ID, r"\1") if _any_holds(text, ".0") else text


def _text_ids(text: pa.ChunkedArray, role: str, source: str) -> pa.ChunkedArray:
    text = canonical_ids(text)
    if _any_holds(text, "+") and len(rounded := text.filter(pc.match_substring_regex(text, _ROUNDED_ID))):
        raise BadEvents(
            f"In {source}, {role} ids such as {rounded[0].as_py()!r} were rounded by a spreadsheet, and may have "
            "merged. Export them again from their source, as text."
        )
    missing = pc.is_in(text, pa.array(_MISSING_IDS, text.type))
    return pc.if_else(missing, None, text) if pc.any(missing).as_py() else text


def as_ids(column: pa.ChunkedArray, role: str, source: str) -> pa.ChunkedArray:
    """Integers as int64 where they fit, and all else as text in its one spelling, or missing where it only says so."""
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
        return _text_ids(column if is_text(column.type) else column.cast(pa.large_string()), role, source)
    except pa.ArrowException:
        raise UserError(f"The {role} ids in {source} are of type {column.type}. Export text or integers.") from None


def as_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Missing where the text is no number."""
    text = pc.replace_substring_regex(text, _DECIMAL_COMMA, r"\1.\2")
    return pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64())


def as_quantities(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns them as numbers. Accounts write -2 also as (2) or 2-, and a return of an unreadable size counts as 1."""
    if not is_text(column.type):
        is_number = not (pa.types.is_nested(column.type) or pa.types.is_temporal(column.type))
        return column.cast(pa.float64(), safe=False) if is_number else pa.nulls(len(column), pa.float64())
    sizes = as_numbers(pc.utf8_trim(column, "()-\u2212 "))
    is_return = pc.match_substring_regex(column, r"^[-\x{2212}(] ?\d|\d-$")
    return pc.if_else(is_return, pc.negate(sizes.fill_null(1)), sizes)


def as_weights(column: pa.ChunkedArray, of_types: Mapping[str, float] | None) -> pa.ChunkedArray:
    """Missing for a type that has no weight, and for a weight that is no number."""
    if of_types is not None:
        types = pc.utf8_lower(pa.array(of_types, pa.large_string()))
        return pa.array(of_types.values()).take(pc.index_in(pc.utf8_lower(column.cast(types.type)), types))
    weights = as_numbers(column) if is_text(column.type) else column.cast(pa.float64(), safe=False)
    return pc.if_else(pc.less(pc.abs(weights), _HEAVIEST), weights, None)
