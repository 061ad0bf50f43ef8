"""The days between `data.since` and `data.until`: which files may hold them, and which rows do."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dgl_dgcnhn.data.files.folders import path_keys
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.times import DAY
from dgl_dgcnhn.storage.locations import Location

OUTSIDE = "a day outside data.since and data.until"

_DAY_KEYS = ("date", "day", "dt", "ds", "event_date", "event_day", "event_dt")
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_/.]?)([01]\d)\2([0-3]\d)(?!\d)")
_FIRST_DAY = 1
_LAST_DAY = date.max.toordinal()
_DAY_OF_1970 = date(1970, 1, 1).toordinal()


class Days(NamedTuple):
    """As ordinals, with both ends included."""

    first: int = _FIRST_DAY
    last: int = _LAST_DAY

    @staticmethod
    def of(config: DataConfig) -> "Days":
        return Days((config.since or date.min).toordinal(), (config.until or date.max).toordinal())

    def meet(self, other: "Days") -> bool:
        return self.first <= other.last and other.first <= self.last

    def cover(self, other: "Days") -> bool:
        return self.first <= other.first and other.last <= self.last

    def exclude(self, seconds: np.ndarray) -> np.ndarray:
        """Returns whether each Unix time falls on another day, in UTC. A missing one doesn't."""
        days = np.floor(seconds / DAY) + _DAY_OF_1970
        return (days < self.first) | (days > self.last)


def _last_date_in(text: str) -> int | None:
    for year, _, month, day in _DATE.findall(text)[::-1]:
        with suppress(ValueError):
            return date(int(year), int(month), int(day)).toordinal()
    return None


def _of_partition(file: Location) -> Days | None:
    """Returns the days that folders such as date=2024-01-31 or year=2024/month=1 stand for."""
    keys = {key.lower(): value or "" for key, value in path_keys(file).items()}
    if day := next(filter(None, (_last_date_in(keys.get(key, "")) for key in _DAY_KEYS)), None):
        return Days(day, day)
    with suppress(KeyError, ValueError):
        year, _, month = keys["month"].rpartition("-") if "month" in keys else ("", "", "")
        first = date(int(year or keys["year"]), int(month or 1), int(keys.get("day", 1)) if month else 1)
        if month and "day" in keys:
            return Days(first.toordinal(), first.toordinal())
        following = date(first.year + (first.month == 12 or not month), first.month % 12 + 1 if month else 1, 1)
        return Days(first.toordinal(), following.toordinal() - 1)
    return None


def days_of_files(files: Sequence[Location]) -> list[Days]:
    """Returns the days that each may hold, by its path.

    A date in a mere name may be the start of a week, or the day of an export. So unless the files are daily ones, each
    may hold any day between the dates of the files before and after it.
    """
    dates = [_last_date_in(str(file)) for file in files]
    known = sorted(set(filter(None, dates)))
    if any(later - earlier == 1 for earlier, later in pairwise(known)):
        spans = {day: Days(day, day) for day in known}
    else:
        ends = [_FIRST_DAY - 1, *known, _LAST_DAY + 1]
        spans = {day: Days(ends[place] + 1, ends[place + 2] - 1) for place, day in enumerate(known)}
    return [_of_partition(file) or spans.get(day or 0, Days()) for file, day in zip(files, dates, strict=True)]
