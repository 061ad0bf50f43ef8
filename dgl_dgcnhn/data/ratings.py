"""Reads ratings, and finds the middle of their scale."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.numbers import read_numbers
from dgl_dgcnhn.data.values import as_numbers, is_text
from dgl_dgcnhn.errors import UserError

_TOPS = (1, 5, 7, 10, 20, 100)  # of the usual scales
_NEAR_THE_TOP = 0.6  # of which the highest rating is more
# Of counts, which are often named `rating` too, most are the lowest value. That shows once there are this many.
_ENOUGH_RATINGS = 20
_MOST_DISLIKED = 2 / 3
_FAR_MORE = 3  # times as many as the lowest rating has: such a 0 or -1 stands for no rating

_WITH_ITS_SCALE = r"^([\d.,]+) ?(/ ?\d+|out of \d+.*|stars?)$"
_THUMBS = {
    r"^(true|yes|up|thumbs?[ _-]?up|liked?|positive)$": "1",
    r"^(false|no|down|thumbs?[ _-]?down|disliked?|negative)$": "0",
}


def as_ratings(column: pa.ChunkedArray, source: str, is_certain: bool) -> pa.ChunkedArray:
    """Returns them as numbers. Unless it `is_certain` to hold ratings, a column of other text, such as PG, has none."""
    if not is_text(column.type):
        return as_numbers(column)
    spellings = column.unique()
    text = pc.replace_substring_regex(pc.utf8_lower(spellings), _WITH_ITS_SCALE, r"\1")
    for pattern, number in _THUMBS.items():
        text = pc.replace_substring_regex(text, pattern, number)
    numbers = read_numbers(text)
    is_doubtful = pc.equal(text, numbers.doubtful if "," in (numbers.doubtful or "") else "")
    ratings = pc.if_else(is_doubtful, None, numbers.values).take(pc.index_in(column, spellings))
    unreadable = column.filter(pc.and_(pc.is_valid(column), pc.is_null(ratings)))
    if not len(unreadable):
        return ratings
    if not is_certain and len(unreadable) > len(ratings) - ratings.null_count:
        return pa.nulls(len(column), pa.float64())
    raise UserError(
        f"The rating {unreadable[0].as_py()[:80]!r} in {source} is no plain number. Correct it or data.rating_column."
    )


@dataclass(frozen=True)
class Scale:
    middle: float
    unrated: float | None = None  # the value that stands for no rating

    def dislikes(self, ratings: np.ndarray) -> np.ndarray:
        return (ratings < self.middle) & (ratings != self.unrated)


def usual_scale(ratings: np.ndarray) -> Scale | None:
    """Returns the scale that the ratings are on, or None if they are all alike or look like counts."""
    values, counts = np.unique(ratings[np.isfinite(ratings)], return_counts=True)
    if len(values) < 2:
        return None
    if values.tolist() == [0, 1]:
        return Scale(0.5)
    unrated = None
    if values[0] in (0, -1) and values[1] > 0 and values[-1] > 1 and counts[0] > _FAR_MORE * counts[1]:
        unrated = float(values[0])
        values = values[1:]
        counts = counts[1:]
    if values[0] < 0:
        return Scale(0.0)
    top = next((top for top in _TOPS if _NEAR_THE_TOP * top < values[-1] <= top), None)
    if top is None:
        return None
    bottom = min(values[0], 1) if top > 1 else 0
    middle = float(bottom + top) / 2
    if counts.sum() >= _ENOUGH_RATINGS and counts[values < middle].sum() > _MOST_DISLIKED * counts.sum():
        return None
    return Scale(middle, unrated)
