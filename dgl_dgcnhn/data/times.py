"""The one reading of a log's times: dates or numbers of any usual form, without the strays among them."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse

from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.values import is_text, matching, read_numbers
from dgl_dgcnhn.errors import BadTimes

# A log has few days and many times of day, so each day is read once, and the clock is taken out of it first.
_CLOCK = (
    r"(?:^|[T ,:_] ?)(?P<hour>[012]?\d):(?P<minute>[0-5]?\d)(?::(?P<second>[0-6]?\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)?"
    r"\pZ?(?P<half>[AaPp]\.?[Mm]\.?)? ?(?:UTC|GMT|Z)?"
    r"(?:(?P<hours_ahead>[+-]\d\d?):?(?P<minutes_ahead>\d\d)?(?: [A-Z]{3,5}| ?\(.*\)|\[.*\])?)?"
)
_DAY_IN_FIGURES = r"(\d\d?)(\W+)(\d\d?)\W+\d+\W*"
# What databases and spreadsheets write for "never" and "no date": infinity, 0, the day 0, and the years 0 and 1.
NO_DATE = r"(?i)^[+-]?(inf(inity)?|[01])$|^000[01]\D|^00?\D0?[01]\D|^1900-01-00|^0?1/00?/|[/. -]000[01]( |$)"


DAY = 86_400
_YEAR = 365.25 * DAY
UNIX_SECONDS = 6.3e8, 4.1e9  # the years 1990 to 2099. Unix times differ so much between units that each shows its own
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_DAY_NUMBERS = 32_874, 54_789  # a spreadsheet's, for the years 1990 to 2049
_DAY_NUMBER_OF_1970 = 25_569
_UNSEPARATED = r"^(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?$"  # as in 20240131, with or without a time of day
_LATEST = 9.2e9  # seconds from 1970 that nanoseconds can count
_SAMPLE = 100_000

# Pauses of this length part a log into periods. Beside the main one, a period is stray if it is that small, or
# outside the years 1971 to 2089.
_LONG_PAUSE = 5 * _YEAR
_SMALL_PERIOD = 0.05
_OUR_ERA = _YEAR, 120 * _YEAR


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


class Times(NamedTuple):
    order: np.ndarray  # int64, in the order of the times. None has passed through a float, so no two have merged
    seconds: np.ndarray  # Unix seconds, by which two logs compare, or a counter's own numbers. NaN where it is missing
    are_dates: bool

    def where(self, kept: np.ndarray) -> "Times":
        return Times(self.order[kept], self.seconds[kept], self.are_dates)


def _misfit(text: str, form: str) -> BadTimes:
    return BadTimes(
        f"The time {text[:80]!r} doesn't fit {form}. Correct it, give the form of the times, as in "
        "--set 'data.time_format=%d/%m/%Y %H:%M', or do without them by --set data.time_column=none"
    )


def _in_the_stated_format(texts: pa.Array, form: str) -> pa.Array:
    """A date may lack the time of day that the format has."""
    import pandas as pd

    try:
        forms = form, re.sub(r"[ T,]*%[HI].*", "", form) or form
        dates, days = (pd.to_datetime(texts.to_pandas(), format=each, utc=True, errors="coerce") for each in forms)
    except (ValueError, re.error) as error:
        raise BadTimes(f"data.time_format can't be {form!r}: {error}. Write it as for strptime.") from None
    is_placeholder = pc.match_substring_regex(texts, rf"{NO_DATE}|\b9999\b").to_numpy(False)
    if (unread := (dates.isna() & days.isna()).to_numpy() & ~is_placeholder).any():
        raise _misfit(texts[int(unread.argmax())].as_py(), form)
    return pa.array(dates.fillna(days) if dates.notna().any() else days)


def _either_order(texts: pa.Array) -> BadTimes:
    form = example = max(texts[:1000].to_pylist(), key=len)
    codes = {r"^\d\d?(\W+)\d\d?(\W+)": r"%d\1%m\2", r"\d{4}": "%Y", r"(?<=%m\W)\d\d": "%y"}
    codes |= {r"\d+:\d+(?=\S* ?[AaPp][Mm])": "%I:%M", r"\d+:\d+": "%H:%M", r"(?<=M):\d+": ":%S", "[AaPp][Mm]": "%p"}
    for pattern, code in codes.items():
        form = re.sub(pattern, code, form, count=1)
    rival = re.sub(r"%d(\W+)%m", r"%m\1%d", form)
    return BadTimes(
        f"Times such as {example!r} read both as {form} and as {rival}. "
        f"Choose with --set 'data.time_format={form}' or --set 'data.time_format={rival}'"
    )


def _of_any_form(texts: pa.Array, config: DataConfig, reading: Reading) -> pa.Array:
    """If dates fit with the day first and with the month first, both must give one order."""
    is_date = ~pc.match_substring_regex(texts, NO_DATE).to_numpy(False)
    some = texts.filter(is_date)[:100]
    if 2 * read_numbers(some).values.null_count <= len(some):
        numbers = read_numbers(texts, config.decimal).values
        if len(unread := texts.filter(numbers.is_null().to_numpy(False) & is_date)):
            raise _misfit(unread[0].as_py(), "the others, which are numbers")
        return numbers
    if all(np.isnan(day_starts(some, first)).all() for first in (True, False)):
        raise _misfit(some[0].as_py(), "any known form")
    starts = {first: np.where(is_date, day_starts(texts, first), np.inf) for first in (True, False)}
    unread = np.isnan(min(starts.values(), key=lambda seconds: np.isnan(seconds).sum()))
    if unread.any():
        raise _misfit(texts[int(unread.argmax())].as_py(), "the form of the others")
    clock = nanoseconds_into_the_day(texts)
    readings = {
        first: pa.array(days.clip(-_LATEST, _LATEST).astype(np.int64) * 10**9 + clock, mask=abs(days) > _LATEST)
        for first, days in starts.items()
        if not np.isnan(days).any()
    }
    day_first = config.conventions.get("day_first")
    if day_first not in readings:
        (day_first, times), *others = readings.items()
        told_apart_by = (lambda x: x) if config.has_period else pc.sort_indices
        if any(told_apart_by(times) != told_apart_by(other) for _, other in others):
            raise _either_order(texts)
        if not np.array_equal(starts[True], starts[False]):
            reading.conventions["day_first"] = day_first
    return readings[day_first].cast(pa.timestamp("ns", "UTC"))


def _typed(column: pa.ChunkedArray, config: DataConfig, reading: Reading) -> pa.ChunkedArray:
    """Returns dates or numbers. A placeholder that neither can hold is missing."""
    sample = column[:: 1 + len(column) // 1000].drop_null()
    is_figures = (is_text(column.type) or pa.types.is_integer(column.type)) and not config.time_format
    if is_figures and 2 * len(matching(sample.cast(pa.string()), _UNSEPARATED)) > len(sample):
        padded = pc.utf8_rpad(column.cast(pa.large_string()), 14, "0")
        return pc.strptime(padded, "%Y%m%d%H%M%S", "s", error_is_null=True)
    if not is_text(column.type):
        return column.cast(pa.timestamp("ms")) if pa.types.is_date(column.type) else column
    exact = pa.int64(), pa.decimal128(38, 18), pa.timestamp("ns"), pa.timestamp("ns", "UTC")
    for kind in () if config.time_format else exact:
        with suppress(pa.ArrowInvalid):
            sample.cast(kind)  # which fails sooner
            return column.cast(kind)
    encoded = column.cast(pa.large_string()).dictionary_encode().combine_chunks()
    texts = encoded.dictionary
    form = config.time_format
    times = _in_the_stated_format(texts, form) if form else _of_any_form(texts, config, reading)
    return pa.chunked_array([times.take(encoded.indices)])


def _unix_units(numbers: np.ndarray) -> np.ndarray:
    """Returns the place in _UNITS of the one in which each is a Unix time of our days, or -1."""
    bounds = np.searchsorted(np.outer(1000.0 ** np.arange(len(_UNITS)), UNIX_SECONDS).ravel(), numbers).astype(np.int8)
    return np.where(bounds % 2, bounds // 2, -1)


def _as_seconds(numbers: np.ndarray, config: DataConfig) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns Unix seconds and the unit of each number, or None if the bulk of them is a counter's."""
    sample = numbers[:: 1 + len(numbers) // _SAMPLE]
    distinct, rows = np.unique(sample[~np.isnan(sample)], return_counts=True)

    def is_bulk(mask: np.ndarray) -> bool:
        return bool(2 * mask.sum() > len(mask) or 2 * rows[mask].sum() > rows.sum())

    def is_nearly_all(mask: np.ndarray) -> bool:
        return is_bulk(mask) and bool(np.sum(~mask) <= max(3, len(mask) / 100))

    are_days = (distinct >= _DAY_NUMBERS[0]) & (distinct < _DAY_NUMBERS[1])
    if is_nearly_all(are_days) and not config.conventions.get("has_counter"):
        return np.round((numbers - _DAY_NUMBER_OF_1970) * DAY), np.zeros(len(numbers), np.int8)
    found = _unix_units(distinct)
    if not is_bulk(found >= 0):
        return None
    units = np.full(len(numbers), np.bincount(found[found >= 0]).argmax(), np.int8)
    if is_nearly_all(found >= 0):  # or else a counter of fine steps only passes through the range of another unit
        units = np.where((own := _unix_units(numbers)) >= 0, own, units)
    return numbers / 1000.0**units, units


def _strays(seconds: np.ndarray) -> np.ndarray:
    """Returns a mask of the times that lie far from the bulk of the log, as placeholders and wrong clocks do."""
    days = np.floor(seconds.clip(-_LATEST, _LATEST) / DAY)
    distinct, rows = map(np.asarray, pc.value_counts(pa.array(days, from_pandas=True).drop_null()).flatten())
    if not len(rows):
        return np.zeros(len(seconds), bool)
    starts = np.sort(distinct)
    starts = starts[np.diff(starts, prepend=-np.inf) > _LONG_PAUSE / DAY]
    periods = np.searchsorted(starts, distinct, "right") - 1
    sizes = np.bincount(periods, rows)
    in_our_era = np.bincount(periods, (distinct > _OUR_ERA[0] / DAY) & (distinct < _OUR_ERA[1] / DAY)) > 0
    main = np.argmax(sizes * np.where(in_our_era, 10, 1))
    is_small = (sizes <= max(1, _SMALL_PERIOD * sizes[main])) & (2 * sizes < sizes[main])
    return np.isin(days, distinct[(is_small | (~in_our_era & in_our_era[main]))[periods]])


def read_times(column: pa.ChunkedArray, config: DataConfig, reading: Reading) -> Times:
    times = _typed(column, config, reading)
    kind = times.type
    if pa.types.is_temporal(kind):
        times = times.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        raise BadTimes(f"The times are of type {kind}. Export dates or numbers, or use --set data.time_column=none")
    numbers = times.cast(pa.float64(), safe=False).to_numpy()
    is_exact = pa.types.is_signed_integer(times.type)
    order = (times.fill_null(0) if is_exact else pc.rank(times, tiebreaker="dense")).to_numpy().astype(np.int64)
    found = None
    if pa.types.is_timestamp(kind):
        seconds = numbers / 1000.0 ** list(_UNITS).index(kind.unit)
        seconds[_strays(seconds)] = np.nan
    elif found := _as_seconds(numbers, config):
        seconds, units = found
        seconds[_strays(seconds)] = np.nan
        if len(mixed := np.flatnonzero(np.bincount(units[~np.isnan(seconds)]))) > 1:
            names = " and ".join([*_UNITS.values()][unit] for unit in mixed)
            reading.warnings.append(f"the times have mixed units, and each is read in its own: {names}.")
            finer = 1000 ** (mixed[-1] - units).clip(min=0).astype(np.int64)
            order = order * finer if is_exact else np.unique(seconds, return_inverse=True)[1]
    else:
        seconds = numbers
    if len(strays := column.filter(np.isnan(seconds)).drop_null()):
        example = strays[:1].cast(pa.string())[0].as_py()[:80]
        reading.warnings.append(f"times far from all others count as missing: {len(strays):,}, such as {example!r}.")
    return Times(order, seconds, pa.types.is_timestamp(kind) or found is not None)
