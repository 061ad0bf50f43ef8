"""Reads numbers as people and spreadsheets write them."""

import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_TWO_READINGS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_LOCALES = {".": ("en_US", "en_IN"), ",": ("de_DE",)}  # by their decimal mark
_CURRENCY_SIGNS = (
    r"[A-Z]{0,3}\p{Sc}",
    r"(?:kr|Rs|Fr|\x{440}\x{443}\x{431})\.?",
    "zł",
    "Kč",
    "Ft",
    "lei",
    "円",
    "元",
    "원",
)
_LONGEST = 60
# If this many numbers all have three digits after their mark, and whole ones end in the hundreds, it groups them.
_ENOUGH_GROUPED = 3


class Numbers(NamedTuple):
    values: pa.ChunkedArray  # float64, and missing where the text is no number
    decimal: str | None  # the decimal mark, if the column shows it
    doubtful: str | None  # a number that has two readings, where nothing decides between them


@cache
def _respellings() -> dict[str, str]:
    """Returns what takes currencies, spaces between digits and accountants' signs out of a number."""
    from babel.numbers import list_currencies

    currency = "|".join([*_CURRENCY_SIGNS, *sorted(list_currencies())])
    return {
        r"\x{2212}": "-",
        rf"^([-+(]?)\pZ*(?:{currency})\pZ*|\pZ*(?:{currency})(\)?)$": r"\1\2",
        r"[\pZ'\x{2019}](\d{3})": r"\1",
        r"^\((.*)\)$|^(.*\d)-$": r"-\1\2",
    }


def _readings(text: str) -> dict[str, float]:
    """Returns the number that the text is under each decimal mark that fits it."""
    from babel.numbers import parse_decimal

    found = {}
    for mark, locales in _LOCALES.items():
        for locale in locales:
            with suppress(ValueError, ArithmeticError):
                found[mark] = float(parse_decimal(text, locale, strict=True))
                break
    return found


def _shown_mark(open_ones: list[str], readings: list[dict[str, float]], plain: pa.Array) -> str | None:
    """Returns the decimal mark that the column's numbers show. `open_ones` have two readings, and `plain` one."""
    marks = {next(iter(found)) for found in readings if len(found) == 1}
    if pc.any(pc.match_substring(plain, ".")).as_py():
        marks.add(".")
    if marks or not open_ones:
        return marks.pop() if len(marks) == 1 else "." if "." in marks and "," not in "".join(open_ones) else None
    written = {text[-4] for text in open_ones}
    largest = pc.max(pc.abs(plain.cast(pa.float64()))).as_py() if len(plain) else 1000
    if 100 <= largest < 1000 and len(written) == 1 and len(open_ones) >= _ENOUGH_GROUPED:
        return "," if written == {"."} else "."
    return "." if written == {"."} and largest >= 1000 else None


def read_numbers(text: pa.ChunkedArray, decimal: str | None = None) -> Numbers:
    """A number such as 1,201 is read by the mark that the others show, or else by `decimal`, or else as in English."""

    def is_plain(some: pa.Array) -> pa.Array:
        return pc.and_not(pc.match_substring_regex(some, NUMBER), pc.match_substring_regex(some, _TWO_READINGS))

    if pc.all(is_plain(text)).as_py() is not False:
        return Numbers(text.cast(pa.float64()), "." if pc.any(pc.match_substring(text, ".")).as_py() else None, None)
    spellings = text.filter(pc.less(pc.binary_length(text), _LONGEST)).unique()
    bare = spellings
    for pattern, replacement in _respellings().items():
        bare = pc.replace_substring_regex(bare, pattern, replacement)
    plain = is_plain(bare)
    marked = pc.and_not(pc.match_substring_regex(bare, r"^[+-]?[\d.,]*\d$"), plain)
    others = bare.filter(marked).to_pylist()
    readings = list(map(_readings, others))
    open_ones = [each for each in others if re.match(_TWO_READINGS, each)]
    shown = _shown_mark(open_ones, readings, bare.filter(plain))
    mark = shown or decimal or "."
    chosen = pa.array([found.get(mark, next(iter(found.values()), None)) for found in readings], pa.float64())
    numbers = pc.replace_with_mask(pc.if_else(plain, bare, None).cast(pa.float64()), marked, chosen)
    doubtful = open_ones[0] if open_ones and not (shown or decimal) else None
    return Numbers(numbers.take(pc.index_in(text, spellings)), shown, doubtful)


def plain_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the numbers that are written as programs write them, and a missing value for all other text."""
    return pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64())
