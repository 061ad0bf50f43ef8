"""Reads numbers as people and spreadsheets write them."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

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
