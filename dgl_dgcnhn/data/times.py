"""Reads times of any usual form, and puts them in order."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.data.values import NUMBER, is_text
from dgl_dgcnhn.errors import UserError

_DAYS = ["%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y"]
_DAYS += ["%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%m %d, %Y"]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z"]
_FORMS = ["ISO8601", *(day + clock for day in _DAYS for clock in _CLOCKS)]
_FORMS += ["%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y", "%d/%b/%Y:%H:%M:%S%z"]
_FORMS += ["%a, %d %b %Y %H:%M:%S", "%a, %d %b %Y %H:%M:%S%z"]
# A zone's name beside its offset, UTC as a word, and a decimal comma.
_RESPELLED = {
    r" ?([+-]\d\d:?\d\d)( [A-Z]{3,4}|\[[\w/+-]+\])$": r"\1",
    r" (UTC|GMT|Z)\b": "",
    r"(:\d\d) ([+-][\d:]{4,5})$": r"\1\2",
    r"(:\d\d),(\d)": r"\1.\2",
}
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_PLAUSIBLE_SECONDS = 6.3e8, 4.1e9  # the years 1990 to 2099


def _misfit(text: str, form: str) -> UserError:
    return UserError(
        f"The time {text[:80]!r} doesn't fit {form}. Correct it, or give the form of the times, as in "
        "--set 'data.time_format=%d/%m/%Y %H:%M'"
    )


def _parse_dates(texts: pa.Array, config: DataConfig, reading: Reading) -> pa.Array:
    """Dates that are not all in one ISO 8601 form. Every known format that fits must give the same order."""
    import pandas as pd

    time_format = config.time_format
    spelled = texts
    if not time_format:
        if 0.5 <= (numeric := pc.match_substring_regex(texts, NUMBER).to_numpy(False)).mean() < 1:
            raise _misfit(texts[int(numeric.argmin())].as_py(), "the others, which are numbers")
        for pattern, replacement in _RESPELLED.items():
            spelled = pc.replace_substring_regex(spelled, pattern, replacement)
    series = spelled.to_pandas()
    readings = {}
    nearest = (0, 0, time_format or "any known form")
    for form in [time_format] if time_format else _FORMS:
        try:
            if pd.to_datetime(series[:5], format=form, utc=True, errors="coerce").isna().all():
                continue
        except ValueError as error:
            raise UserError(f"data.time_format can't be {form!r}: {error}. Write it as for strptime.") from None
        dates = pd.to_datetime(series, format=form, utc=True, errors="coerce")
        if (fits := dates.notna().to_numpy()).all():
            readings[form] = dates
        nearest = max(nearest, (int(fits.sum()), int(fits.argmin()), f"{form}, as others do"))
    if not readings:
        raise _misfit(texts[nearest[1]].as_py(), nearest[2])
    usual = config.conventions.get("time_format")
    if usual in readings:
        return pa.array(readings[usual])
    (form, dates), *others = readings.items()
    for rival, other in others:
        if not dates.rank(method="dense").equals(other.rank(method="dense")):
            raise UserError(
                f"Times such as {texts[0].as_py()!r} read both as {form} and as {rival}. "
                f"Choose with --set 'data.time_format={form}' or --set 'data.time_format={rival}'"
            )
    reading.conventions["time_format"] = form
    return pa.array(dates)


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
    return numbers / next((many for many in per_second if low <= numbers.max(initial=0) / many <= high), 1)
