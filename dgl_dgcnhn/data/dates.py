"""Reads dates that are written as text, in any usual form."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse

# A log has few days and many times of day, so each day is read once, and the clock is taken out of it first.
_CLOCK = (
    r"(?:^|[T ,:_] ?)(?P<hour>[012]?\d):(?P<minute>[0-5]?\d)(?::(?P<second>[0-6]?\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)?"
    r"\pZ?(?P<half>[AaPp]\.?[Mm]\.?)? ?(?:UTC|GMT|Z)?"
    r"(?:(?P<hours_ahead>[+-]\d\d?):?(?P<minutes_ahead>\d\d)?(?: [A-Z]{3,5}| ?\(.*\)|\[.*\])?)?"
)
_DAY_IN_FIGURES = r"(\d\d?)(\W+)(\d\d?)\W+\d+\W*"
# What databases and spreadsheets write for "never" and "no date": infinity, 0, the day 0, and the years 0 and 1.
NO_DATE = r"(?i)^[+-]?(inf(inity)?|[01])$|^000[01]\D|^00?\D0?[01]\D|^1900-01-00|^0?1/00?/|[/. -]000[01]( |$)"


@lru_cache(2**16)
def _day(text: str, day_first: bool) -> float:
    """Returns the Unix time at which it starts, or NaN unless it names a whole date in that order."""
    text = re.sub("[年月]", "-", text).replace("日", " ").strip()
    text = re.sub(r"^\d{4}-\d\d$", r"\g<0>-01", text)
    figures = re.fullmatch(_DAY_IN_FIGURES, text)
    day_first = figures is not None and (day_first or "." in figures[2])
    with suppress(ValueError, OverflowError):
        # The parser fills in what is missing, and takes another order where this one doesn't fit.
        date, again = (parse(text, dayfirst=day_first, default=datetime(2000 + n, 1 + 2 * n, 1 + n)) for n in (0, 1))
        if date == again and (not figures or int(figures[1]) == (date.day if day_first else date.month)):
            return date.timestamp() if date.tzinfo else (date - datetime(1970, 1, 1)).total_seconds()
    return np.nan


def day_starts(texts: pa.Array, day_first: bool) -> np.ndarray:
    """Returns the Unix time at which each date's day starts, and NaN for what is no date."""
    days = pc.replace_substring_regex(texts.fill_null(""), _CLOCK, " ", max_replacements=1).dictionary_encode()
    return np.array([_day(text, day_first) for text in days.dictionary.to_pylist()])[days.indices]


def nanoseconds_into_the_day(texts: pa.Array) -> np.ndarray:
    clock = pc.extract_regex(texts, _CLOCK)

    def part(name: str, digits: int = 1) -> np.ndarray:
        text = pc.utf8_rpad(pc.utf8_ltrim(pc.struct_field(clock, name).fill_null(""), "+-"), digits, "0")
        return text.cast(pa.int64()).to_numpy()

    def starts(name: str, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(pc.struct_field(clock, name).fill_null(""), pattern).to_numpy(False)

    hours = np.where(starts("half", "."), part("hour") % 12 + 12 * starts("half", "^[Pp]"), part("hour"))
    ahead = (60 * part("hours_ahead") + part("minutes_ahead")) * np.where(starts("hours_ahead", "^-"), -1, 1)
    return ((60 * hours + part("minute") - ahead) * 60 + part("second")) * 10**9 + part("fraction", 9)
