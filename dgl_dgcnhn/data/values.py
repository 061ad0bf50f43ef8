"""Turns raw columns into ids, quantities and weights."""

import re
import unicodedata
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.errors import UserError

NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_TWO_READINGS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# By the decimal mark. In India, digits are grouped by two before the last three.
_WRITTEN = {
    ".": rf"{NUMBER}|^[+-]?([1-9]\d{{0,2}}(,\d{{3}})*|[1-9]\d?(,\d\d)+),\d{{3}}(\.\d+)?$",
    ",": r"^[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?|,\d+)$",
}
_OTHER_MARK = {".": ",", ",": "."}
_CURRENCY = (
    r"[A-Z]{0,3}\p{Sc}|(?:kr|Rs|Fr|\x{440}\x{443}\x{431})\.?|zł|Kč|Ft|lei|円|元|원|"
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|KWD|KZT|MAD|"
    "MXN|MYR|NGN|NOK|NZD|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
# What takes currencies, spaces between digits and accountants' signs out of a number.
_RESPELLINGS = {
    r"\x{2212}": "-",
    rf"^([-+(]?)\pZ*(?:{_CURRENCY})\pZ*": r"\1",
    rf"\pZ*(?:{_CURRENCY})(\)?)$": r"\1",
    r"[\pZ'\x{2019}](\d{3})": r"\1",
    r"^\((.*)\)$|^(.*\d)-$": r"-\1\2",
}
# If this many numbers all have three digits after their mark, and whole ones end in the hundreds, it groups them.
_ENOUGH_GROUPED = 3


# What databases and data frames write for a missing value, in any letter case.
_PLACEHOLDERS = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "nan", "nat", r"\n", "-"]
_PLACEHOLDERS += ["0000-00-00", "0000-00-00 00:00:00"]
# Those that are no id either. Case counts here, and NA is not among them, since names and codes are spelled so.
_MISSING_IDS = [
    *("NULL", "null", "(NULL)", "(null)", r"\N", "None", "undefined", "(not set)"),
    *("NaN", "nan", "<NA>", "N/A", "n/a", "#N/A"),
]
_FLOAT_ID = r"^(-?\d+)\.0+$"
_ROUNDED_ID = r"^-?\d([.,]\d+)?[eE]\+\d\d$"
# What a writer may put around every value: quote marks, a spreadsheet's ="007", and the ways that Python prints.
_WRAPPED = r"""(?s)^(?:=?"(.*)"|b?'(.*)'|\x{201c}(.*)\x{201d}|(?:tensor|np\.\w+)\('?(.*?)'?\))$"""
_HEAVIEST = 1e28  # so that the sum of a pair's weights stays within float32


class Numbers(NamedTuple):
    values: pa.ChunkedArray  # float64, and missing where the text is no number
    decimal: str | None  # the decimal mark, if the column shows it
    doubtful: str | None  # a number that has two readings, where nothing decides between them


def matching(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return text.filter(pc.match_substring_regex(text, pattern))


def _shown_mark(readings: dict[str, pa.ChunkedArray], text: pa.ChunkedArray, ambiguous: pa.ChunkedArray) -> str | None:
    """Returns the decimal mark that the column's numbers show. The `ambiguous` ones have two readings."""
    only_with = {mark: pc.and_(pc.is_valid(readings[mark]), pc.is_null(readings[_OTHER_MARK[mark]])) for mark in ".,"}
    shown = [mark for mark, mask in only_with.items() if len(matching(text.filter(mask), "[.,]"))]
    written = [mark for mark in ".," if len(matching(ambiguous, f"[{mark}]"))]
    if shown or not written:
        return shown[0] if len(shown) == 1 or (shown and "," not in written) else None
    largest = pc.max(pc.abs(readings["."].filter(pc.equal(*readings.values())))).as_py()
    if largest is None or largest >= 1000:
        return "." if written == ["."] else None
    is_grouped = largest >= 100 and len(written) == 1 and len(ambiguous.unique()) >= _ENOUGH_GROUPED
    return _OTHER_MARK[written[0]] if is_grouped else None


def read_numbers(text: pa.ChunkedArray, decimal: str | None = None) -> Numbers:
    """A number such as 1,201 is read by the mark that the others show, or else by `decimal`, or else as in English."""
    if len(matching(text, r"[^\d.,eE+-]|-$")):
        for pattern, replacement in _RESPELLINGS.items():
            text = pc.replace_substring_regex(text, pattern, replacement)
    readings = {}
    for mark, pattern in _WRITTEN.items():
        fitting = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
        ungrouped = pc.replace_substring(fitting, _OTHER_MARK[mark], "")
        readings[mark] = pc.replace_substring(ungrouped, ",", ".").cast(pa.float64())
    ambiguous = matching(text, _TWO_READINGS)
    shown = _shown_mark(readings, text, ambiguous)
    mark = shown or decimal or "."
    doubtful = ambiguous[0].as_py() if len(ambiguous) and not (shown or decimal) else None
    return Numbers(pc.coalesce(readings[mark], readings[_OTHER_MARK[mark]]), shown, doubtful)


def plain_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the numbers that are written as programs write them, and a missing value for all other text."""
    return pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64())


def normalize(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are one name."""
    name = unicodedata.normalize("NFKC", re.sub(r":(token|float)(_seq)?$", "", name.strip()))
    return re.sub(r"[\W_]", "", name).casefold()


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


def as_python(value: Any) -> Any:
    """Returns what a tensor, an array or a scalar of NumPy, pandas or Arrow holds."""
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def as_cell(value: Any, role: str) -> str | None:
    """Returns a cell of a log as text. Only an id can't be a list."""
    if value is None or isinstance(value, str):
        return value
    return as_text(value) if role.startswith(("user", "item")) else str(as_python(value))


def as_text(value: Any) -> str | None:
    """Returns one id or cell as text."""
    value = as_python(value)
    if isinstance(value, list) and len(value) == 1:  # a row of a matrix with one column
        return as_text(value[0])
    if isinstance(value, list | tuple | set | dict):
        raise UserError(
            f"An id is one plain value, and {str(value)[:60]} holds several. Give each by itself, or in a table "
            "a row for each, as pandas' explode makes."
        )
    return None if value is None else value.decode() if isinstance(value, bytes) else str(value)


def in_one_form(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _composed(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow's own normalization doesn't compose in all of the versions that we allow."""
    spellings = text.filter(pc.invert(pc.string_is_ascii(text))).unique().to_pylist()
    changed = {old: new for old in spellings if (new := in_one_form(old)) != old}
    if not changed:
        return text
    places = pc.index_in(text, pa.array(changed, text.type))
    return pc.coalesce(pa.array(changed.values(), text.type).take(places), text)


def unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns text without the marks that stand around all of its values. What has none then is missing."""
    if (
        not is_text(column.type)
        or pc.all(pc.match_substring_regex(without_placeholders(column[:50]), _WRAPPED)).as_py() is False
    ):
        return column
    text = without_placeholders(column)
    if not pc.all(pc.match_substring_regex(text, _WRAPPED)).as_py():
        return column
    return pc.replace_substring_regex(text, _WRAPPED, r"\1\2\3\4")


def canonical_ids(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns each id's one spelling: in one Unicode form, without padding, and without the .0 of a float."""
    text = _composed(text)
    text = pc.utf8_trim_whitespace(pc.ascii_trim(text, "\0 "))  # fixed-width exports fill up with either
    return pc.replace_substring_regex(text, _FLOAT_ID, r"\1") if _any_holds(text, ".0") else text


def _text_ids(text: pa.ChunkedArray, role: str, source: str) -> pa.ChunkedArray:
    text = canonical_ids(text)
    if _any_holds(text, "+") and len(rounded := matching(text, _ROUNDED_ID)):
        raise UserError(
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
        raise UserError(
            f"The {role} ids in {source} are of type {column.type}. Export one text or integer in each row."
        ) from None


def as_numbers(column: pa.ChunkedArray, decimal: str | None = None) -> pa.ChunkedArray:
    """Returns float64, which is missing where a cell is no number."""
    if is_text(column.type):
        return read_numbers(column, decimal).values
    if pa.types.is_nested(column.type) or pa.types.is_temporal(column.type):
        return pa.chunked_array([pa.nulls(len(column), pa.float64())])
    return column.cast(pa.float64(), safe=False)


def as_quantities(column: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray:
    """Returns them as numbers. A return of an unreadable size counts as 1."""
    numbers = as_numbers(column, decimal)
    if not is_text(column.type):
        return numbers
    return pc.coalesce(numbers, pc.if_else(pc.match_substring_regex(column, r"^[-\x{2212}(] ?\d|\d-$"), -1.0, None))


def as_weights(column: pa.ChunkedArray, decimal: str | None, source: str) -> Numbers:
    """Only an empty cell gives a missing weight."""
    weights = read_numbers(column, decimal) if is_text(column.type) else Numbers(as_numbers(column), None, None)
    if weights.doubtful:
        raise UserError(
            f"The weight {weights.doubtful!r} in {source} has either decimals or thousands. "
            "Name the decimal mark with --set data.decimal=. or --set data.decimal=,"
        )
    unreadable = column.filter(pc.invert(pc.less(pc.abs(weights.values), _HEAVIEST).fill_null(False))).drop_null()
    if len(unreadable):
        raise UserError(
            f"The weight {str(unreadable[0].as_py())[:80]!r} in {source} is no number below {_HEAVIEST:g}. Correct it "
            "or data.weight_column; if the column holds types of events, set data.event_weights."
        )
    return weights
