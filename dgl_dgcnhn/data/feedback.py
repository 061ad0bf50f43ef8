"""Tells a log's likes from its dislikes, and nets returns against their orders."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.event_types import Kind
from dgl_dgcnhn.data.flags import flagged
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.times import Times
from dgl_dgcnhn.data.values import as_numbers, is_text, read_numbers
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


# The column that says how a row changes the number of its pair's events.
CHANGE = "change"
LIKE = 1
RETURNED = 0  # the log has the order too, and nothing is left of it
RETURNED_EARLIER = -1  # the order came before the log began
DISLIKE = -128

_SIGNS = ("rating", "quantity", "amount", "kind", "status", "flag")  # the columns that may show a row to be no like
_STEPS = {"VIEW", "CART", "SAVE", "CHECKOUT"}  # toward an order
_NOTHING_LEFT = 1e-9  # of an order's amount
_LARGEST_AMOUNT = 1e12  # so that no sum loses a small one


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


def _column(table: pa.Table, name: str, missing: float | np.generic) -> np.ndarray:
    if name not in table.column_names:
        return np.broadcast_to(missing, len(table))
    return table[name].fill_null(missing).to_numpy()


def _scale(ratings: np.ndarray, config: DataConfig, reading: Reading) -> Scale | None:
    if config.min_rating is not None:
        return Scale(config.min_rating)
    if "rating_scale" in config.conventions:
        return Scale(**config.conventions["rating_scale"])
    scale = usual_scale(ratings)
    if scale:
        reading.conventions["rating_scale"] = asdict(scale)
    elif np.nanmax(ratings, initial=-np.inf) != np.nanmin(ratings, initial=np.inf) and not np.isnan(ratings).all():
        reading.warnings.append(
            f"the values of {a_few(list(map(repr, reading.columns['rating'])))} are on no usual scale of ratings, so "
            "each row is a like. If low ones are dislikes, set data.min_rating."
        )
    return scale


def _among(keys: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns whether each key is one of those that the mask picks. No key is as large as their number."""
    is_picked = np.zeros(len(keys), bool)
    is_picked[keys[mask]] = True
    return is_picked[keys]


def _shares_after_returns(groups: np.ndarray, sizes: np.ndarray, is_like: np.ndarray) -> np.ndarray:
    """Returns the share that is left of each like, when each other row takes from the latest likes before it.

    A like of no stated size is 1, and a return of none is as large as the like before it.
    """
    import pandas as pd

    sizes = np.where(np.isnan(sizes) & is_like, 1, sizes)
    latest = pd.Series(sizes).where(is_like).groupby(groups).ffill().fillna(1).to_numpy()
    amounts = np.where(is_like, sizes, -np.where(np.isnan(sizes), latest, sizes))
    running = pd.Series(amounts).groupby(groups).cumsum()
    lowest_since = running[::-1].groupby(groups[::-1]).cummin()[::-1]
    left = (lowest_since - running + amounts).to_numpy().clip(0, amounts.clip(min=0))
    return np.divide(left, amounts, out=np.ones(len(left)), where=amounts > 0)


class _Rows:
    """What each row says by itself."""

    def __init__(
        self, table: pa.Table, times: Callable[[], Times] | None, config: DataConfig, reading: Reading
    ) -> None:
        self._table = table
        self._times = times
        self.kind, self.void = flagged(table, _column(table, "kind", np.int8(Kind.OTHER)), config, reading)
        self.void |= _column(table, "status", np.False_)  # an order that was called off

        ratings = _column(table, "rating", np.nan)
        scale = _scale(ratings, config, reading) if "rating" in table.column_names else None
        self.rated_low = scale.dislikes(ratings) if scale else np.zeros(len(table), bool)
        self.rated_high = ratings >= scale.middle if scale else self.rated_low
        self.dislike = self.rated_low | (self.kind == Kind.DISLIKE)

        self._amount = _column(table, "amount", np.nan)
        self._quantity = _column(table, "quantity", np.nan)
        is_negative = ((self._quantity < 0) | (self._amount < 0)) & (self.kind >= 0)
        self.takes_back = (np.isin(self.kind, (Kind.RETURN, Kind.UNCART, Kind.UNSAVE)) | is_negative) & ~self.dislike
        self.like = ~(self.dislike | self.takes_back | self.void | (self.kind < 0))

    @cached_property
    def pair(self) -> np.ndarray:
        users, items = (self._table[role].dictionary_encode().combine_chunks().indices for role in ("user", "item"))
        keys = pa.array(users.to_numpy().astype(np.int64) << 32 | items.to_numpy())
        return pc.rank(keys, tiebreaker="dense").to_numpy().astype(np.int32) - 1

    @cached_property
    def family(self) -> np.ndarray:
        """The kind of event that a row is, or takes back. An unknown type is the order, unless its pair has one."""
        is_order = (self.kind == Kind.OTHER) & (self.takes_back | ~_among(self.pair, self.kind == Kind.ORDER))
        return np.where(is_order, np.int8(Kind.ORDER), np.abs(self.kind))

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """Returns the quantities or amounts, without their signs."""
        sizes = np.where(np.isnan(self._quantity[rows]), self._amount[rows], self._quantity[rows])
        return np.abs(sizes).clip(max=_LARGEST_AMOUNT)

    def in_time_order(self, mask: np.ndarray) -> np.ndarray:
        """Returns those rows by pair and then from first to last, whatever their order in the file.

        Where a time is unknown, likes count as first and all else as last.
        """
        rows = np.flatnonzero(mask)
        moments = np.where(self.like[rows], -np.inf, np.inf)
        if self._times and len(rows):
            order, seconds, _ = self._times().where(rows)
            moments = np.where(np.isnan(seconds), moments, np.unique(order, return_inverse=True)[1])
        split = self._table["split"].to_numpy()[rows]
        return rows[np.lexsort((-self.sizes(rows), ~self.like[rows], moments, split, self.pair[rows]))]

    def standing(self, rejects: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Returns those of `rejects` after which the user neither rated the item well, nor ordered or saved it."""
        approves = like & (self.rated_high | np.isin(self.kind, (Kind.ORDER, Kind.SAVE))) & _among(self.pair, rejects)
        if not approves.any():
            return rejects
        turn = self.in_time_order(_among(self.pair, approves) & (approves | rejects))
        last = turn[np.append(np.diff(self.pair[turn]) != 0, True)]
        changed_mind = np.zeros(len(approves), bool)
        changed_mind[last] = approves[last]
        return rejects & ~_among(self.pair, changed_mind)

    def shares_left(self) -> np.ndarray:
        """Returns the share of each like that was not taken back."""
        shares = np.ones(len(self.like))
        contested = self.like & _among(self.pair, self.takes_back)
        if contested.any():
            turn = self.in_time_order(_among(self.pair, contested) & (self.like | self.takes_back))
            groups = self.pair[turn].astype(np.int64) * len(Kind) + self.family[turn]
            shares[turn] = _shares_after_returns(groups, self.sizes(turn), self.like[turn])
        return shares


def judged(
    table: pa.Table, kept: pa.Table, times: Callable[[], Times] | None, config: DataConfig, reading: Reading
) -> pa.Table:
    """Returns of the `kept` columns the likes that stand and the rows that bar an item, each with its CHANGE."""
    has_signs = config.negative_feedback and any(name.startswith(_SIGNS) for name in table.column_names)
    rows = _Rows(table, times, config, reading) if has_signs else None
    if rows and rows.kind.any():
        reading.conventions["kinds"] = [Kind(kind).name for kind in pc.unique(rows.kind).sort().to_pylist() if kind]
    if rows is None or rows.like.all():
        return kept.append_column(CHANGE, pa.repeat(pa.scalar(LIKE, pa.int8()), len(table)))

    dislike = rows.standing(rows.dislike, rows.like)
    disliked = rows.like & _among(rows.pair, dislike)
    shares = rows.shares_left()
    like = rows.like & ~disliked & (shares >= _NOTHING_LEFT)
    is_order = rows.family == Kind.ORDER
    # A return that leaves no order also takes back the views and carts that led to it.
    returned = rows.standing((rows.void | (rows.takes_back & is_order)) & ~_among(rows.pair, like & is_order), like)
    like &= ~_among(rows.pair, returned)
    had_order = rows.void | _among(rows.pair, rows.like & is_order)
    # A run's history doesn't tell its orders from the steps before them, so a later return can't be netted against it.
    bars = dislike | (returned & bool(_STEPS & set(config.conventions.get("kinds", ()))))

    under_the_setting = rows.rated_low & (config.min_rating is not None)
    impression = (rows.kind == Kind.IMPRESSION) & ~rows.dislike
    for reason, mask in {
        "rating under data.min_rating": under_the_setting,
        "dislike": rows.dislike & ~under_the_setting,
        "impression": impression,
        "return, removal or skip": ~rows.like & ~rows.dislike & ~impression,
        "pair disliked": disliked,
        "returned or removed": rows.like & ~disliked & ~like,
    }.items():
        reading.dropped[reason] += int(mask.sum())

    if "weight" in kept.column_names:
        kept = kept.set_column(kept.column_names.index("weight"), "weight", pc.multiply(kept["weight"], shares))
    change = np.select(
        [like, bars, had_order], list(map(np.int8, (LIKE, DISLIKE, RETURNED))), np.int8(RETURNED_EARLIER)
    )
    return kept.append_column(CHANGE, pa.array(change)).filter(like | dislike | returned)
