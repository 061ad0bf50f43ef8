"""A log's events under dense numbers, each labelled with its split."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.common.hashing import Stream, mix, stream_key
from dgl_dgcnhn.data.baskets import BASKET, VISIT_SECONDS, basket_numbers
from dgl_dgcnhn.data.feedback import CHANGE, LIKE
from dgl_dgcnhn.data.files.folders import name_of
from dgl_dgcnhn.data.ids import doubts, number, refuse_lists, spread_sample
from dgl_dgcnhn.data.pairs import PLACE, SECONDS, TARGET, TIMES, TYPE, WEIGHTS, starts_of_pairs
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.sources import no_events, read_events
from dgl_dgcnhn.data.summary import SPLITS
from dgl_dgcnhn.data.ties import places_in_time
from dgl_dgcnhn.errors import NoTimes, UserError

_TRAIN, _VALID, _TEST = range(3)


def _random(users: np.ndarray, items: np.ndarray, share: float, key: int, kept: int) -> np.ndarray:
    """`share` of each user's rows, of which it always keeps that many. The rows are sorted by user and item."""
    counts = np.bincount(users)
    # Rounding a running total keeps the overall share even when every user has only a few items.
    running = np.ceil(np.cumsum(np.where(counts > kept, counts, 0)) * share - 1e-6).astype(np.int64)
    quota = np.minimum(np.diff(running, prepend=0), np.maximum(counts - kept, 0))
    keys = np.empty(len(users), np.uint64)
    if not (first := starts_of_pairs(users, items)).all():  # each event of a pair gets a draw of its own
        items = items + (np.arange(len(first)) - np.flatnonzero(first)[np.cumsum(first) - 1] << 32)
    for start in range(0, len(users), 2**18):
        user, item = (column[start : start + 2**18].astype(np.uint64) for column in (users, items))
        keys[start : start + 2**18] = user << np.uint64(32) | mix(mix(np.uint64(key), user), item) >> np.uint64(32)
    held = np.empty(len(users), bool)
    runs = np.stack([quota, counts - quota], axis=1).ravel()
    held[np.argsort(keys, kind="stable")] = np.repeat(np.tile([True, False], len(counts)), runs)
    return held


def _latest(times: np.ndarray, share: float) -> np.ndarray:
    """All after one cut. Rows of one instant stay together, on the side that comes nearer to `share`."""
    wanted = max(1, round(share * len(times)))
    cut = np.partition(times, len(times) - wanted)[len(times) - wanted]
    usable = [held for held in (times >= cut, times > cut) if 0 < held.sum() < len(times)]
    return min(usable, key=lambda held: abs(int(held.sum()) - wanted), default=np.zeros(len(times), bool))


def _last_of_each_user(users: np.ndarray, sequence: np.ndarray, kept: int) -> np.ndarray:
    counts = np.bincount(users)
    last = np.full(len(counts), -1)
    np.maximum.at(last, users, sequence)
    return (sequence == last[users]) & (counts > kept)[users]


def hold_out(
    users: np.ndarray, items: np.ndarray, times: np.ndarray | None, share: float, config: DataConfig, turn: int
) -> np.ndarray:
    """`turn` tells the test draw from the validation draw. For leave_last, `times` holds no two equal values."""
    if share == 0 or not len(users):
        return np.zeros(len(users), bool)
    kept = 0 if config.target_event else 1  # most buyers buy once, and their other events still tell of them
    if times is None:
        return _random(users, items, share, stream_key(config.seed, Stream.SPLIT) ^ turn, kept)
    return _latest(times, share) if config.split == "time" else _last_of_each_user(users, times, kept)


@dataclass(frozen=True)
class Events:
    """Sorted by user and item, and within a pair from first to last."""

    users: np.ndarray
    items: np.ndarray
    split: np.ndarray  # its place in SPLITS
    edge_data: dict[str, np.ndarray]

    def __getitem__(self, rows: np.ndarray) -> "Events":
        edge_data = {name: values[rows] for name, values in self.edge_data.items()}
        return Events(self.users[rows], self.items[rows], self.split[rows], edge_data)

    @property
    def first(self) -> np.ndarray:
        return starts_of_pairs(self.users, self.items)

    @property
    def is_target(self) -> np.ndarray:
        return self.edge_data[TYPE] == TARGET if TYPE in self.edge_data else np.ones(len(self.users), bool)

    @property
    def is_first_target(self) -> np.ndarray:
        """Whether each is its pair's first target event."""
        mask = self.is_target
        mask[mask] = starts_of_pairs(self.users[mask], self.items[mask])
        return mask


def _time_data(table: pa.Table) -> dict[str, np.ndarray]:
    edge_data = {TIMES: table["time"].to_numpy(), SECONDS: table[SECONDS].to_numpy()}
    if (missing := np.isnan(edge_data[SECONDS])).any():  # of dislikes, which then hold from the start
        edge_data = {name: np.where(missing, values[~missing].min(), values) for name, values in edge_data.items()}
    return edge_data


def _numbered(table: pa.Table, ntype: str, reading: Reading) -> tuple[np.ndarray, pa.Array]:
    """A graph's nodes keep their ids as their numbers, so those without an edge stay too."""
    if not (reading.graph and pa.types.is_integer(table[ntype].type)):
        return number(table[ntype])
    numbers = table[ntype].to_numpy().astype(np.int32)
    return numbers, pa.array(np.arange(max(reading.graph[ntype][1], numbers.max() + 1)))


def read_sorted(
    data: Any, config: DataConfig, reading: Reading, with_clock: bool = False
) -> tuple[Events, Events, dict[str, pa.Array]]:
    """Returns the likes, the dislikes and returns, and the ids by node type. Each event has the split of its file.

    `with_clock` adds its PLACE, and its SECONDS if times are read, although the settings may need neither.
    """
    table = read_events(data, config, reading)
    split = table["split"].to_numpy()
    liked = table[CHANGE].to_numpy() == LIKE
    if not np.any(liked & (split == _TRAIN)):
        raise no_events(name_of(data) or "The table", reading)
    users, user_ids = _numbered(table, "user", reading)
    items, item_ids = _numbered(table, "item", reading)
    ids = {"user": user_ids, "item": item_ids}
    edge_data = _time_data(table) if "time" in table.column_names else {}
    orders = table[BASKET] if BASKET in table.column_names else None
    if TYPE in table.column_names:
        edge_data[TYPE] = table[TYPE].to_numpy()
    keeps_clock = config.repeats or with_clock or TYPE in edge_data
    seconds = edge_data.get(SECONDS) if keeps_clock else edge_data.pop(SECONDS, None)
    lines = np.flatnonzero(edge_data[TYPE] == TARGET) if TYPE in edge_data else np.arange(len(users))
    if not config.is_later and (baskets := basket_numbers(users, orders, seconds, lines)) is not None:
        edge_data[BASKET] = baskets
    del orders, seconds, lines
    if "weight" in table.column_names:
        edge_data[WEIGHTS] = table["weight"].to_numpy()
    for (ntype, known), numbers in zip(ids.items(), (users, items), strict=True):
        if not (config.literal_ids or config.is_later):
            refuse_lists(known, ntype)
        reading.warnings += doubts(known, numbers, ntype)
        reading.examples[ntype] = spread_sample(known, 3).to_pylist()
    if TIMES in edge_data or config.wants_order:
        edge_data[PLACE] = places_in_time(table, users, items, item_ids, config, reading)
    elif with_clock:
        edge_data[PLACE] = np.arange(len(users), dtype=np.int32)
    if config.split == "leave_last":
        edge_data[TIMES] = edge_data[PLACE].astype(np.int64)
    del table
    pa.default_memory_pool().release_unused()

    order = np.empty(len(users), np.int32)
    order[edge_data.get(PLACE, slice(None))] = np.arange(len(users), dtype=np.int32)
    order = order[np.argsort((users.astype(np.int64) << 32 | items)[order], kind="stable")]
    events = Events(users, items, split, edge_data)
    dislikes = events[order[~liked[order]]]
    return events[order[liked[order]] if len(dislikes.users) else order], dislikes, ids


def without_clock(events: Events, config: DataConfig) -> Events:
    """Returns the events with only the attributes that the settings need."""
    needed = {
        SECONDS: config.repeats or TYPE in events.edge_data,
        PLACE: TIMES in events.edge_data or config.wants_order,
    }
    return replace(
        events, edge_data={name: values for name, values in events.edge_data.items() if needed.get(name, True)}
    )


def in_k_core(events: Events, k: int) -> np.ndarray:
    """A mask. A pair counts once, however many events it has."""
    first = events.first
    users = events.users[first]
    items = events.items[first]
    kept = np.arange(len(users))
    while len(kept):
        user = users[kept]
        item = items[kept]
        if (enough := (np.bincount(user) >= k)[user] & (np.bincount(item) >= k)[item]).all():
            break
        kept = kept[enough]
    if not len(kept):
        raise UserError(f"No interactions are left at data.k_core={k}. Lower it.")
    return (np.bincount(kept, minlength=len(users)) > 0)[np.cumsum(first, dtype=np.int32) - 1]


def _in_use(split: np.ndarray, config: DataConfig) -> np.ndarray:
    """A split with a share of 0 joins the training data."""
    return np.array([_TRAIN, _VALID if config.validation else _TRAIN, _TEST if config.test else _TRAIN], np.int8)[split]


def _held_out(events: Events, given: set[str], config: DataConfig) -> np.ndarray:
    split = events.split.copy()
    times = events.edge_data.get(TIMES)
    for label, share in ((_TEST, config.test), (_VALID, config.validation)):
        if SPLITS[label] not in given:
            free = split == _TRAIN
            when = None if times is None or config.split == "random" else times[free]
            held = hold_out(events.users[free], events.items[free], when, share, config, label)
            split[free] = np.where(held, np.int8(label), np.int8(_TRAIN))
            if share and config.split == "time" and not held.any():
                raise NoTimes(
                    "Too few distinct times are left to cut at. Check data.time_column, or use data.split=random"
                )
    return _in_use(split, config)


def _after_the_cut(events: Events, held_out: Events, config: DataConfig) -> np.ndarray:
    """Returns whether each event is as late as the first that is held out: of all, or for leave_last of its user."""
    cuts = np.full(max(each.users.max(initial=0) for each in (events, held_out)) + 1, np.iinfo(np.int64).max)
    np.minimum.at(cuts, held_out.users, held_out.edge_data[TIMES])
    return events.edge_data[TIMES] >= (cuts.min() if config.split == "time" else cuts[events.users])


def _after_their_pairs(events: Events, given: set[str], config: DataConfig) -> np.ndarray:
    """Pairs are split by their first event. A later one goes with its pair, or with a later period if it is in one."""
    firsts = events[first := events.first]
    of_pairs = _held_out(firsts, given, config)
    split = np.maximum(_in_use(events.split, config), of_pairs[np.cumsum(first, dtype=np.int32) - 1])
    for label in (_VALID, _TEST) if config.split != "random" else ():
        if SPLITS[label] not in given:
            later = _after_the_cut(events, firsts[of_pairs == label], config)
            split[later & ~first] = np.maximum(split[later & ~first], label)
    return split


def _around_the_targets(events: Events, given: set[str], config: DataConfig) -> np.ndarray:
    """Only target events are drawn. Another is held out if it comes after the cut, or would give one of them away."""
    is_target = events.is_target
    targets = _labelled_alike(events[is_target], given, config)
    split = events.split.copy()
    split[is_target] = targets.split
    split[~is_target] = dated(events[~is_target], targets, given, config).split
    if SECONDS in events.edge_data and config.split != "time":
        # No one cut keeps out the view and the cart of the same visit, which no list could have known of.
        seconds = events.edge_data[SECONDS]
        pairs = np.cumsum(events.first) - 1
        for label in (label for label in (_VALID, _TEST) if SPLITS[label] not in given):
            bought = np.full(pairs[-1] + 1, np.inf)
            np.minimum.at(bought, pairs[held := is_target & (split == label)], seconds[held])
            near = ~is_target & (seconds >= bought[pairs] - VISIT_SECONDS)
            split[near] = np.maximum(split[near], label)
    return split


def labelled(events: Events, given: set[str], config: DataConfig) -> Events:
    if TYPE in events.edge_data:
        return replace(events, split=_around_the_targets(events, given, config))
    return _labelled_alike(events, given, config)


def _labelled_alike(events: Events, given: set[str], config: DataConfig) -> Events:
    alone = config.repeats or events.first.all()
    return replace(events, split=(_held_out if alone else _after_their_pairs)(events, given, config))


def dated(dislikes: Events, likes: Events, given: set[str], config: DataConfig) -> Events:
    """Returns the dislikes, each with the split in whose period it falls, so that no score knows of a later one."""
    split = _in_use(dislikes.split, config)
    for label in (_VALID, _TEST) if config.split != "random" and len(split) else ():
        if SPLITS[label] not in given:
            later = _after_the_cut(dislikes, likes[likes.split == label], config)
            split[later] = np.maximum(split[later], label)
    return replace(dislikes, split=split)
