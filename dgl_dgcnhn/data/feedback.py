"""Tells a log's likes from its dislikes, and nets returns against their orders."""

from dataclasses import asdict
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.event_types import Kind
from dgl_dgcnhn.data.files.reading import Reading, a_few
from dgl_dgcnhn.data.ratings import Scale, usual_scale
from dgl_dgcnhn.data.times import in_order, read_times
from dgl_dgcnhn.errors import UserError

# The column that says how a row changes the number of its pair's events.
CHANGE = "change"
LIKE = 1
RETURNED = 0  # the log has the order too, and nothing is left of it
RETURNED_EARLIER = -1  # the order came before the log began
DISLIKE = -128

_SIGNS = ("rating", "quantity", "kind", "status")  # the columns that are read only for this
_NOTHING_LEFT = 1e-9  # of an order's amount
_LARGEST_AMOUNT = 1e12  # so that no sum loses a small one


def _column(table: pa.Table, name: str, missing: float | np.int8) -> np.ndarray:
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
    """Returns whether each key is one of those that the mask picks."""
    return pc.is_in(pa.array(keys), pa.array(keys[mask])).to_numpy(zero_copy_only=False)


def _left_after_returns(groups: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Returns what is left of each amount above 0, when each one below 0 takes from the latest before it."""
    import pandas as pd

    running = pd.Series(amounts).groupby(groups).cumsum()
    lowest_since = running[::-1].groupby(groups[::-1]).cummin()[::-1]
    return (lowest_since - running + amounts).to_numpy().clip(0, amounts.clip(min=0))


class _Rows:
    """What each row says by itself."""

    def __init__(self, table: pa.Table, config: DataConfig, reading: Reading) -> None:
        self._table = table
        self._config = config
        self._reading = reading
        self.kind = _column(table, "kind", np.int8(Kind.OTHER))
        self.void = _column(table, "status", np.int8(Kind.OTHER)) == Kind.RETURN  # an order that was called off

        ratings = _column(table, "rating", np.nan)
        scale = _scale(ratings, config, reading) if "rating" in table.column_names else None
        self.rated_low = scale.dislikes(ratings) if scale else np.zeros(len(table), bool)
        self.rated_high = ratings >= scale.middle if scale else self.rated_low
        self.dislike = self.rated_low | (self.kind == Kind.DISLIKE)

        self._weight = _column(table, "weight", 1.0) if config.event_weights is None else np.ones(len(table))
        self._quantity = _column(table, "quantity", np.nan)
        self.negative_amount = (self._quantity < 0) | (self._weight < 0)
        self.takes_back = np.isin(self.kind, (Kind.RETURN, Kind.UNCART, Kind.UNSAVE)) | self.negative_amount
        self.takes_back &= ~self.dislike
        self.like = ~(self.dislike | self.takes_back | self.void | (self.kind < 0))

    @cached_property
    def pair(self) -> np.ndarray:
        users, items = (self._table[role].dictionary_encode().combine_chunks().indices for role in ("user", "item"))
        return users.to_numpy().astype(np.int64) << 32 | items.to_numpy()

    @cached_property
    def family(self) -> np.ndarray:
        """The kind of event that a row is, or takes back."""
        return np.where(self.kind == Kind.OTHER, np.int8(Kind.ORDER), np.abs(self.kind))

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        amounts = np.abs(np.where(np.isnan(self._quantity[rows]), self._weight[rows], self._quantity[rows]))
        amounts = amounts.clip(max=_LARGEST_AMOUNT)
        return np.where(self.like[rows], amounts, -amounts)

    @cached_property
    def _moment(self) -> np.ndarray:
        """In the order of time. Where that is unknown, likes count as first and all else as last."""
        moments = np.where(self.like, -np.inf, np.inf)
        if "time" in self._table.column_names:
            known = pc.is_valid(self._table["time"])
            try:
                times = in_order(read_times(self._table["time"].filter(known), self._config, self._reading))
                moments[known.to_numpy()] = np.unique(times, return_inverse=True)[1]
            except UserError as error:
                self._reading.warnings.append(f"dislikes and returns count as the last events of their pairs. {error}")
        return moments

    def in_turn(self, mask: np.ndarray) -> np.ndarray:
        """Returns those rows by pair and then from first to last, whatever their order in the file."""
        rows = np.flatnonzero(mask)
        split = self._table["split"].to_numpy()[rows]
        return rows[np.lexsort((-self.amounts(rows), ~self.like[rows], self._moment[rows], split, self.pair[rows]))]


def _standing_dislikes(rows: _Rows) -> np.ndarray:
    """Returns a mask of the dislikes after which the user neither rated the item well, nor ordered or saved it."""
    approves = rows.like & (rows.rated_high | np.isin(rows.kind, (Kind.ORDER, Kind.SAVE)))
    approves &= _among(rows.pair, rows.dislike)
    if not approves.any():
        return rows.dislike
    turn = rows.in_turn(_among(rows.pair, approves) & (approves | rows.dislike))
    last = turn[np.append(np.diff(rows.pair[turn]) != 0, True)]
    changed_mind = np.zeros(len(approves), bool)
    changed_mind[last] = approves[last]
    return rows.dislike & ~_among(rows.pair, changed_mind)


def _shares_left(rows: _Rows) -> np.ndarray:
    """Returns the share of each like that was not taken back."""
    shares = np.ones(len(rows.like))
    contested = rows.like & _among(rows.pair, rows.takes_back)
    if contested.any():
        turn = rows.in_turn(_among(rows.pair, contested) & (rows.like | rows.takes_back))
        amounts = rows.amounts(turn)
        groups = np.unique(rows.pair[turn], return_inverse=True)[1] * len(Kind) + rows.family[turn]
        left = _left_after_returns(groups, amounts)
        shares[turn] = np.divide(left, amounts, out=np.ones(len(turn)), where=amounts > 0)
    return shares


def judged(table: pa.Table, config: DataConfig, reading: Reading) -> pa.Table:
    """Returns the likes that stand, and the rows that keep an item from its user, each with its CHANGE."""
    plain = table.drop_columns([name for name in _SIGNS if name in table.column_names])
    rows = _Rows(table, config, reading) if plain.num_columns < table.num_columns or config.has_weights else None
    if rows is None or rows.like.all():
        return plain.append_column(CHANGE, pa.repeat(pa.scalar(LIKE, pa.int8()), len(table)))

    dislike = _standing_dislikes(rows)
    disliked = rows.like & _among(rows.pair, dislike)
    shares = _shares_left(rows)
    taken_back = rows.like & ~disliked & (shares < _NOTHING_LEFT)
    like = rows.like & ~disliked & ~taken_back
    returned = (rows.void | (rows.takes_back & (rows.family == Kind.ORDER))) & ~_among(rows.pair, like)
    had_order = rows.void | _among(rows.pair, rows.like)

    under_the_setting = rows.rated_low & (config.min_rating is not None)
    for reason, mask in {
        "rating under data.min_rating": under_the_setting,
        "dislike": rows.dislike & ~under_the_setting,
        "return, removal or skip": ~rows.like & ~rows.dislike,
        "pair disliked": disliked,
        "returned or removed": taken_back,
    }.items():
        reading.dropped[reason] += int(mask.sum())

    if "weight" in plain.column_names:
        plain = plain.set_column(plain.column_names.index("weight"), "weight", pc.multiply(plain["weight"], shares))
    change = np.select([like, dislike, had_order], [LIKE, DISLIKE, RETURNED], RETURNED_EARLIER).astype(np.int8)
    return plain.append_column(CHANGE, pa.array(change)).filter(like | dislike | returned)
