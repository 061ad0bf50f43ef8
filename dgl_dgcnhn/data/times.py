"""Reads times of any usual form, and puts them in order."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.data.numbers import NUMBER
from dgl_dgcnhn.data.values import is_text
from dgl_dgcnhn.errors import UserError

# A log has few days and many times of day, so each day is read once, and the clock is taken out of it first.
_CLOCK = (
    r"(?:^|[T ,:_] ?)(?P<hour>[012]?\d):(?P<minute>[0-5]?\d)(?::(?P<second>[0-6]?\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)?"
    r"\pZ?(?P<half>[AaPp]\.?[Mm]\.?)? ?(?:UTC|GMT|Z)?"
    r"(?:(?P<hours_ahead>[+-]\d\d?):?(?P<minutes_ahead>\d\d)?(?: [A-Z]{3,5}| ?\(.*\)|\[.*\])?)?"
)
_DAY_IN_FIGURES = r"(\d\d?)(\W+)(\d\d?)\W+\d+\W*"
_UNSEPARATED = r"^(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?$"  # as in 20240131, with or without a time of day
_YEARS = range(1678, 2262)  # that nanoseconds can count
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_PLAUSIBLE_SECONDS = 6.3e8, 4.1e9  # the years 1990 to 2099


def _misfit(text: str, form: str) -> UserError:
    return UserError(
        f"The time {text[:80]!r} doesn't fit {form}. Correct it, or give the form of the times, as in "
        "--set 'data.time_format=%d/%m/%Y %H:%M'"
    )


def _day(text: str, day_first: bool) -> float:
    """Returns the Unix time at which it starts, or NaN unless it names a whole date in that order."""
    from dateutil.parser import parse

    text = re.sub("[年月]", "-", text).replace("日", " ").strip()
    text += "-01" * bool(re.fullmatch(r"\d{4}-\d\d", text))
    figures = re.fullmatch(_DAY_IN_FIGURES, text)
    day_first = figures is not None and (day_first or "." in figures[2])
    with suppress(ValueError, OverflowError):
        # The parser fills in what is missing, and takes another order where this one doesn't fit.
        date, again = (parse(text, dayfirst=day_first, default=datetime(2000 + n, 1 + 2 * n, 1 + n)) for n in (0, 1))
        in_that_order = not figures or int(figures[1]) == (date.day if day_first else date.month)
        if date == again and in_that_order and date.year in _YEARS:
            return date.timestamp() if date.tzinfo else (date - datetime(1970, 1, 1)).total_seconds()
    return np.nan


def _nanoseconds_into_the_day(texts: pa.Array) -> np.ndarray:
    clock = pc.extract_regex(texts, _CLOCK)

    def part(name: str, digits: int = 1) -> np.ndarray:
        text = pc.utf8_rpad(pc.utf8_ltrim(pc.struct_field(clock, name).fill_null(""), "+-"), digits, "0")
        return text.cast(pa.int64()).to_numpy()

    def starts(name: str, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(pc.struct_field(clock, name).fill_null(""), pattern).to_numpy(False)

    hours = np.where(starts("half", "."), part("hour") % 12 + 12 * starts("half", "^[Pp]"), part("hour"))
    ahead = (60 * part("hours_ahead") + part("minutes_ahead")) * np.where(starts("hours_ahead", "^-"), -1, 1)
    return ((60 * hours + part("minute") - ahead) * 60 + part("second")) * 10**9 + part("fraction", 9)


def _in_the_stated_format(texts: pa.Array, form: str) -> pa.Array:
    """A date may lack the time of day that the format has."""
    import pandas as pd

    try:
        forms = form, re.sub(r"[ T,]*%[HI].*", "", form) or form
        dates, days = (pd.to_datetime(texts.to_pandas(), format=each, utc=True, errors="coerce") for each in forms)
    except (ValueError, re.error) as error:
        raise UserError(f"data.time_format can't be {form!r}: {error}. Write it as for strptime.") from None
    if (unread := (dates.isna() & days.isna()).to_numpy()).any():
        raise _misfit(texts[int(unread.argmax())].as_py(), form)
    return pa.array(dates.fillna(days) if dates.notna().any() else days)


def _either_order(texts: pa.Array) -> UserError:
    example = max(texts[:1000].to_pylist(), key=len)
    form = re.sub(r"^(\d\d?)(\W+)(\d\d?)(\W+)\d{4}", r"%d\2%m\4%Y", example)
    form = re.sub(r"^(\d\d?)(\W+)(\d\d?)(\W+)\d\d", r"%d\2%m\4%y", form)
    for pattern, code in {
        r"\d+:\d+(?=\S* ?[AaPp][Mm])": "%I:%M",
        r"\d+:\d+": "%H:%M",
        r"(?<=M):\d+": ":%S",
        "[AaPp][Mm]": "%p",
    }.items():
        form = re.sub(pattern, code, form, count=1)
    rival = re.sub(r"%d(\W+)%m", r"%m\1%d", form)
    return UserError(
        f"Times such as {example!r} read both as {form} and as {rival}. "
        f"Choose with --set 'data.time_format={form}' or --set 'data.time_format={rival}'"
    )


def _parse_dates(texts: pa.Array, config: DataConfig, reading: Reading) -> pa.Array:
    """Returns dates of any forms. If they fit with the day first and with the month first, both must give one order."""
    if config.time_format:
        return _in_the_stated_format(texts, config.time_format)
    if 0.5 <= (numeric := pc.match_substring_regex(texts, NUMBER).to_numpy(False)).mean() < 1:
        raise _misfit(texts[int(numeric.argmin())].as_py(), "the others, which are numbers")
    days = pc.replace_substring_regex(texts, _CLOCK, " ", max_replacements=1).dictionary_encode()
    distinct = days.dictionary.to_pylist()
    if all(np.isnan(_day(text, first)) for text in distinct[:100] for first in (True, False)):
        raise _misfit(texts[0].as_py(), "any known form")
    starts = {first: np.array([_day(text, first) for text in distinct])[days.indices] for first in (True, False)}
    nearest = min(starts.values(), key=lambda seconds: np.isnan(seconds).sum())
    if np.isnan(nearest).any():
        raise _misfit(texts[int(np.isnan(nearest).argmax())].as_py(), "the form of the others")
    clock = _nanoseconds_into_the_day(texts)
    readings = {first: x.astype(np.int64) * 10**9 + clock for first, x in starts.items() if not np.isnan(x).any()}
    day_first = config.conventions.get("day_first")
    if day_first not in readings:
        (day_first, times), *others = readings.items()
        if any(not np.array_equal(np.argsort(times), np.argsort(other)) for _, other in others):
            raise _either_order(texts)
        if not np.array_equal(*starts.values()):
            reading.conventions["day_first"] = day_first
    return pa.array(readings[day_first], pa.timestamp("ns", "UTC"))


def _in_one_unit(column: pa.ChunkedArray, reading: Reading) -> pa.ChunkedArray:
    """Unix times differ so much between units that each shows its own, unless some are no Unix times at all."""
    (low, high) = _PLAUSIBLE_SECONDS
    ends = pc.min_max(column).as_py()
    if float(ends["max"]) < 100 * float(ends["min"]) or float(ends["max"]) < 1000 * low:
        return column
    sizes = column.cast(pa.float64(), safe=False).to_numpy()
    bounds = np.searchsorted([end * 1000.0**unit for unit in range(len(_UNITS)) for end in (low, high)], sizes)
    units = bounds // 2
    plausible = bounds % 2 == 1
    found = np.flatnonzero(np.bincount(units[plausible]))
    if len(found) < 2 or not np.all(plausible | (sizes <= 0)):
        return column
    examples = (f"{_UNITS[unit]}, such as {sizes[plausible & (units == unit)][0]:.0f}" for unit in found)
    reading.warnings.append(f"the times have mixed units, and each is read in its own: {'; '.join(examples)}.")
    exact = column.cast(pa.int64()).to_numpy() if pa.types.is_integer(column.type) else sizes
    return pa.chunked_array([exact * 1000 ** np.where(plausible, found[-1] - units, 0)])


def read_times(column: pa.ChunkedArray, config: DataConfig, reading: Reading) -> pa.ChunkedArray:
    """Returns them as dates, or as numbers of one unit. None passes through a float, so no two merge."""
    is_figures = (is_text(column.type) or pa.types.is_integer(column.type)) and not config.time_format
    if is_figures and pc.all(pc.match_substring_regex(column[:100].cast(pa.string()), _UNSEPARATED)).as_py():
        padded = pc.utf8_rpad(column.cast(pa.large_string()), 14, "0")
        with suppress(pa.ArrowInvalid):
            return pc.strptime(padded, "%Y%m%d%H%M%S", "s")
    if is_text(column.type):
        exact = (pa.int64(), pa.decimal128(38, 18), pa.timestamp("ns"), pa.timestamp("ns", "UTC"))
        for kind in () if config.time_format else exact:
            try:
                column[:100].cast(kind)
                column = column.cast(kind)
                break
            except pa.ArrowInvalid:
                continue
        else:
            encoded = column.cast(pa.large_string()).dictionary_encode().combine_chunks()
            return pa.chunked_array([_parse_dates(encoded.dictionary, config, reading).take(encoded.indices)])
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return _in_one_unit(column, reading)
    return column


def in_order(times: pa.ChunkedArray) -> np.ndarray:
    """Returns int64 values in the order of the times."""
    if pa.types.is_timestamp(times.type) or pa.types.is_signed_integer(times.type):
        return times.cast(pa.int64()).to_numpy()
    try:
        return pc.rank(times, tiebreaker="dense").to_numpy().astype(np.int64)
    except pa.ArrowException:
        raise UserError(f"The times are of type {times.type}. Export dates or numbers.") from None


def in_seconds(times: pa.ChunkedArray) -> np.ndarray:
    """Returns Unix seconds, by which two logs compare whatever their forms. Other numbers stay as they are."""
    if pa.types.is_timestamp(times.type) or pa.types.is_date(times.type):
        zone = getattr(times.type, "tz", None)
        return times.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).to_numpy() / 1e6
    if pa.types.is_temporal(times.type):  # a time of day, or a duration
        times = times.cast(pa.int32() if times.type.bit_width == 32 else pa.int64())
    numbers = times.cast(pa.float64(), safe=False).to_numpy()
    low, high = _PLAUSIBLE_SECONDS
    per_second = (1000.0**unit for unit in range(len(_UNITS)))
    typical = np.median(numbers) if len(numbers) else 0  # so that no stray time sets the unit
    return numbers / next((many for many in per_second if low <= typical / many <= high), 1)
