"""Whether a log's new events look like its own usual ones. Each check returns what is wrong or None."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.recommender.records.updates import named

_PERIODS = 30  # the most that show what is usual
_FEWEST_PERIODS = 3
_DAY = 86_400
_FEWEST_EVENTS = 30  # of one user or item, or in a usual period, to judge by
_TELLING_SHARE = 0.1  # of known ids. Sessions have fewer, and only where a period begins within one
_CHANCE = 1e-3  # under which so few known ids are no accident
_OUTSIZED = 3  # times the odds of the largest share in a usual period
_HARMLESS_SHARE = 0.15
_VOLUME_FROM_THE_MEDIAN = 8  # times, up or down
_VOLUME_FROM_THE_EXTREME = 3
_LEAST_KEPT = 0.8  # of the served pairs
_MOST_VANISHED = 0.05
_FORM = ("[a-z]", "[A-Z]", r"\d", r"^0\d", "-", "_", r"\.", ":", "/", "@", r"\s")


def forms_of(ids: pa.Array) -> np.ndarray:
    """Returns a number for each id that tells which kinds of character it has."""
    text = ids.cast(pa.large_string())
    has = np.stack([pc.match_substring_regex(text, kind).to_numpy(False) for kind in _FORM], 1)
    return has @ 2 ** np.arange(len(_FORM))


def _first_places(keys: np.ndarray) -> np.ndarray:
    """Returns for each event the place of the first that has its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


@dataclass(frozen=True)
class Timeline:
    """A log's events: those that the served model has seen, oldest first, and then the new ones."""

    ids: dict[str, pa.Array]  # by node type
    numbers: dict[str, np.ndarray]  # of each event's user and item
    seconds: np.ndarray | None
    seen: int
    passed_over: int = 0  # of the new events, the oldest that are neither judged nor usual

    @cached_property
    def _new(self) -> slice:
        return slice(self.seen + self.passed_over, len(self.numbers["user"]))

    @cached_property
    def _usual(self) -> list[slice]:
        """The latest periods with as many events as are new. Each has at least a quarter of the log before it."""
        size = max(1, min(self._new.stop - self._new.start, self.seen // (_FEWEST_PERIODS + 1)))
        return [slice(start, start + size) for start in range(self.seen - size, self.seen // 4 - 1, -size)[:_PERIODS]]

    def _few_known(self, things: np.ndarray, keys: np.ndarray, what: str) -> str | None:
        """A period's distinct `things` count as known if their key has come before the period."""
        from scipy.special import bdtr

        first = _first_places(keys)

        def known(period: slice) -> np.ndarray:
            return first[period][np.unique(things[period], return_index=True)[1]] < period.start

        now = known(self._new)
        least = min((known(period).mean() for period in self._usual), default=0)
        if least >= _TELLING_SHARE and now.mean() < least / 2 and bdtr(int(now.sum()), len(now), 0.9 * least) < _CHANCE:
            return f"{now.mean():.0%} of the new events' {what}, against at least {least:.0%} in usual periods"
        return None

    def unknown(self, ntype: str) -> str | None:
        numbers = self.numbers[ntype]
        forms = forms_of(self.ids[ntype])[numbers]
        of_forms = self._few_known(numbers, forms, f"{ntype}s have ids of a known form")
        return of_forms or self._few_known(numbers, numbers, f"{ntype}s are known")

    def few_repeats(self) -> str | None:
        pairs = self.numbers["user"].astype(np.int64) << 32 | self.numbers["item"]
        return self._few_known(pairs, pairs, "pairs are repeats")

    def outsized(self, ntype: str) -> str | None:
        numbers = self.numbers[ntype]
        counts = np.bincount(numbers[self._new])
        share = counts.max() / counts.sum()
        usual = (np.unique(numbers[period], return_counts=True)[1] for period in self._usual)
        most = max((each.max() / each.sum() for each in usual), default=1)
        has_outsized_odds = share * (1 - most) > _OUTSIZED * most * (1 - share)
        if has_outsized_odds and share > _HARMLESS_SHARE and counts.max() >= _FEWEST_EVENTS:
            name = named(ntype, self.ids[ntype][int(counts.argmax())].as_py())
            return f"{name} has {share:.0%} of the new events, against at most {most:.0%} in usual periods"
        return None

    def odd_volume(self) -> str | None:
        """It compares with the same hours of earlier days, and passes over those in which nothing happened."""
        if self.seconds is None:
            return None
        new = self.seconds[self._new]
        start, end = np.quantile(new, [0.05, 0.95], method="nearest")  # some events arrive days late
        count = int(np.sum((start <= new) & (new <= end)))
        shifts = _DAY * np.ceil((end - start + 1) / _DAY) * np.arange(1, _PERIODS + 1)
        earlier = np.sort(self.seconds[: self.seen])
        usual = earlier.searchsorted(end - shifts, "right") - earlier.searchsorted(start - shifts)
        usual = usual[(usual > 0) & (start - shifts >= earlier[:1].sum())]
        if len(usual) < _FEWEST_PERIODS or max(count, usual.min()) < _FEWEST_EVENTS:
            return None
        median = np.median(usual)
        fewest = min(median / _VOLUME_FROM_THE_MEDIAN, usual.min() / _VOLUME_FROM_THE_EXTREME)
        most = max(median * _VOLUME_FROM_THE_MEDIAN, usual.max() * _VOLUME_FROM_THE_EXTREME)
        if fewest <= count <= most:
            return None
        return (
            f"the new events' hours have {count:,} of them, and on earlier days had {usual.min():,} to {usual.max():,}"
        )


def vanished(served: Pairs, is_kept: np.ndarray) -> str | None:
    """`is_kept` tells for each of the served model's pairs whether the log still has it."""
    if is_kept.mean() < _LEAST_KEPT:
        return f"the log has only {is_kept.mean():.0%} of the pairs that the served model knows"
    # A window that moves leaves the oldest pairs behind.
    is_due = served.edge_values(AGES) <= served.edge_values(AGES)[is_kept].max()
    users = served.users
    has_left = np.bincount(users[is_kept], minlength=len(served.sizes)) == 0
    gone = np.unique(users[is_due & has_left[users]])
    known = np.count_nonzero(served.sizes)
    if len(gone) > max(_MOST_VANISHED * known, 1):
        return f"{len(gone):,} of the {known:,} served users are gone from the log"
    return None
