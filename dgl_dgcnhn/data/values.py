"""Turns raw columns into ids, ratings and times."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.errors import UserError

_DAYS = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y")
_DAYS += ("%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y")  # type: ignore[assignment]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without dictionary encoding, with one string type, and with NaN as missing."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.string()) if is_text(column.type) else column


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
        return column.cast(pa.string())
    except pa.ArrowException:
        raise UserError(f"The {role} ids in {source} are of type {column.type}. Export text or integers.") from None


def as_ratings(column: pa.ChunkedArray, source: str) -> pa.ChunkedArray:
    if not is_text(column.type):
        return column.cast(pa.float64(), safe=False)
    column = pc.utf8_trim_whitespace(column)
    # 4,5 is a decimal comma; 1,234 could be either, and is refused below.
    column = pc.replace_substring_regex(column, r"^(-?\d+),(\d{1,2})$", r"\1.\2")
    column = pc.if_else(pc.is_in(pc.utf8_lower(column), pa.array(["", "na", "n/a", "null", "nan"])), None, column)
    try:
        return column.cast(pa.float64())
    except pa.ArrowInvalid as error:
        raise UserError(
            f"A rating in {source} is no plain number ({error}). Correct it or data.rating_column."
        ) from None


def _parse_dates(texts: pa.Array, time_format: str | None) -> np.ndarray:
    """Dates that are not all in one ISO 8601 form. Every known format that fits must give the same order."""
    import pandas as pd

    series = texts.to_pandas()
    readings: dict[str, np.ndarray] = {}
    for form in [time_format] if time_format else ["ISO8601", *(day + clock for day in _DAYS for clock in _CLOCKS)]:
        try:
            pd.to_datetime(series[:1], format=form, utc=True)
            dates = pd.to_datetime(series, format=form, utc=True)
        except ValueError:
            continue
        if not dates.isna().any():
            readings[form] = dates.rank(method="dense").to_numpy(np.int64)
    if not readings:
        raise UserError(
            f"The times, such as {texts[0].as_py()!r}, don't all fit {time_format or 'one known format'}. "
            "Correct them, or give their form, as in --set 'data.time_format=%d/%m/%Y %H:%M'"
        )
    (form, order), *others = readings.items()
    for rival, other in others:
        if not np.array_equal(order, other):
            raise UserError(
                f"Times such as {texts[0].as_py()!r} read both as {form} and as {rival}. "
                f"Choose with --set 'data.time_format={form}' or --set 'data.time_format={rival}'"
            )
    return order


def time_order(column: pa.ChunkedArray, time_format: str | None) -> np.ndarray:
    """int64 values in the order of the times. Nothing passes through a float, so no two times merge."""
    if is_text(column.type):
        column = pc.utf8_trim_whitespace(column)
        exact = (pa.int64(), pa.decimal128(38, 18), pa.timestamp("ns"), pa.timestamp("ns", "UTC"))
        for kind in () if time_format else exact:
            try:
                column[:100].cast(kind)
                column = column.cast(kind)
                break
            except pa.ArrowInvalid:
                continue
        else:
            encoded = column.dictionary_encode().combine_chunks()
            return _parse_dates(encoded.dictionary, time_format)[encoded.indices.to_numpy()]
    if pa.types.is_timestamp(column.type) or pa.types.is_signed_integer(column.type):
        return column.cast(pa.int64()).to_numpy()
    return pc.rank(column, tiebreaker="dense").to_numpy().astype(np.int64)
