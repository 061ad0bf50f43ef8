"""Interactions under dense numbers, split for training."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from dgl_dgcnhn.data.baskets import BASKET, basket_matrix
from dgl_dgcnhn.data.events import Events, dated, in_k_core, labelled, read_sorted, without_clock
from dgl_dgcnhn.data.joins import ONLY_IN_FEATURES, Described, described
from dgl_dgcnhn.data.pairs import (
    AGES,
    AGES_OF,
    COUNTS,
    COUNTS_OF,
    NEVER,
    SECONDS,
    SINCE,
    TARGET,
    TIMES,
    TIMES_OF,
    TYPES,
    WEIGHTS,
    Pairs,
)
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.data.seen import end_and_strays
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.stored_features import Features
from dgl_dgcnhn.data.summary import SPLITS, SplitSizes, Summary
from dgl_dgcnhn.errors import UserError

log = logging.getLogger(__name__)

MANY_REPEATS = 0.2  # of the events
_FEW_USERS = 20  # which may all have one item by chance


@dataclass(frozen=True)
class Dataset:
    """`ids[type][n]` is the raw id of node n."""

    ids: dict[str, pa.Array]
    events: dict[str, Pairs]  # by split: all that happened in it, so that a pair may be in several
    dropped: dict[str, int] = field(default_factory=dict)
    repeats: bool = False  # whether a held-out pair counts although an earlier split has it
    features: Features | None = None
    catalogue: dict[str, int] = field(default_factory=dict)  # how the features' items meet the log's
    dislikes: Pairs | None = None  # and returns: what no list may hold, each with its SINCE
    given_splits: tuple[str, ...] = ()  # those of validation and test that came as files
    conventions: dict[str, Any] = field(default_factory=dict)  # what the log showed of its ratings and dates
    order_counts: bool = False  # whether a model may depend on the order of its events
    baskets: dict[str, csr_array] = field(default_factory=dict)  # by split, baskets x items, if the log has any
    attributes: Features | None = None  # of the users
    with_attributes: dict[str, int] = field(default_factory=dict)  # how their table's users meet the log's
    target: str | None = None  # the type of event that counts, if the others are only evidence
    graph: dict[str, tuple[str, int]] = field(default_factory=dict)  # as `Reading` has it

    @cached_property
    def pairs(self) -> dict[str, Pairs]:
        """By split: those that it trains on, or is scored on."""
        pairs = dict(self.events)
        for place, split in enumerate(SPLITS[1:], 1) if COUNTS in pairs["train"].edge_data else ():
            earlier = [] if self.repeats else [self.events[each] for each in SPLITS[:place]]
            pairs[split] = pairs[split].where(pairs[split].to_find(earlier))
        return pairs

    @property
    def train(self) -> csr_array:
        return self.pairs["train"].matrix

    @property
    def valid(self) -> csr_array:
        return self.pairs["valid"].matrix

    @property
    def test(self) -> csr_array:
        return self.pairs["test"].matrix

    @property
    def has_times(self) -> bool:
        return TIMES in self.events["train"].edge_data

    def aged(self, split: str = "train") -> Pairs:
        """With ages in place of times: the share of the training pairs that were last seen later.

        That needs no unit, no outlier can skew it, and "now" is the end of the training data.
        With a target, a held-out split keeps its other events, since they are evidence for the next.
        """
        pairs = (self.events if self.target else self.pairs)[split]
        ages_of_times = dict(zip((TIMES, *TIMES_OF), (AGES, *AGES_OF), strict=True))
        edge_data = {
            name: values.astype(np.float32)
            for name, values in pairs.edge_data.items()
            if name not in (SECONDS, *ages_of_times)
        }
        if self.has_times:
            trained = np.sort(self.events["train"].edge_data[TIMES])
            for name in (name for name in ages_of_times if name in pairs.edge_data):
                ages = (1 - np.searchsorted(trained, pairs.edge_data[name], "right") / len(trained)).astype(np.float32)
                edge_data[ages_of_times[name]] = np.where(pairs.edge_data[name] == NEVER, np.inf, ages)
        return replace(pairs, edge_data=edge_data)

    def training_on(self, first: str, *more: str) -> "Dataset":
        """With those splits as its training data, and nothing held out."""
        train = sum((self.events[split] for split in more), self.events[first])
        nothing = Pairs.none(self.train.shape)
        edge_data = {name: values[:0].copy() for name, values in train.edge_data.items()}
        nothing = Pairs(nothing.matrix, edge_data, None if train.order is None else nothing.in_order)
        dislikes = self.dislikes
        if dislikes:
            known = np.isin(dislikes.edge_data[SINCE], [SPLITS.index(split) for split in (first, *more)])
            dislikes = Pairs(dislikes.where(known).matrix, {SINCE: np.zeros(known.sum(), np.int8)})
        events = {"train": train, "valid": nothing, "test": nothing}
        baskets = [self.baskets[split] for split in (first, *more) if split in self.baskets]
        return replace(
            self, events=events, dislikes=dislikes, baskets={"train": reduce(add, baskets)} if baskets else {}
        )

    def degrees(self, *splits: str) -> dict[str, np.ndarray]:
        matrices = [self.pairs[split].matrix for split in splits]
        return {
            "user": np.sum([np.diff(m.indptr) for m in matrices], axis=0),
            "item": np.sum([np.bincount(m.indices, minlength=m.shape[1]) for m in matrices], axis=0),
        }

    @cached_property
    def event_digest(self) -> str:
        digest = hashlib.sha256()
        for pairs in (*self.events.values(), *([self.dislikes] if self.dislikes else [])):
            digest.update(pairs.matrix.indptr.astype("<i8").data)
            digest.update(np.ascontiguousarray(pairs.matrix.indices, "<i4").data)
            for name in (name for name in (COUNTS, WEIGHTS, SINCE, *COUNTS_OF) if name in pairs.edge_data):
                digest.update(pairs.edge_data[name].astype("<f4").data)
        if self.has_times:  # by their order alone, which is all that a model takes from them
            times = np.concatenate([pairs.edge_data[TIMES] for pairs in self.events.values()])
            digest.update(np.unique(times, return_inverse=True)[1].astype("<i8").data)
        found = digest.hexdigest()[:16]
        if not self.order_counts:
            return found
        for pairs in self.events.values():
            digest.update(np.ascontiguousarray(pairs.in_order.data, "<i4").data)
        return found + digest.hexdigest()[:16]

    @cached_property
    def fingerprint(self) -> str:
        """Of the ids, the splits, and what a setting added, so the format and the order of rows don't enter it."""
        digest = hashlib.sha256()
        for ids in self.ids.values():
            text = ids.cast(pa.large_string())
            lengths = pc.binary_length(text).to_numpy().astype("<i8")
            digest.update(lengths.data)
            digest.update(text.buffers()[2][: int(lengths.sum())])
        for matrix in (self.train, self.valid, self.test, *([self.features.rows] if self.features else [])):
            digest.update(matrix.indptr.astype("<i8").data)
            digest.update(np.ascontiguousarray(matrix.indices, "<i4").data)
        if self.attributes:
            digest.update(self.attributes.rows.indptr.astype("<i8").data)
            digest.update(self.attributes.rows.indices.astype("<i4").data)
        if self.repeats or WEIGHTS in self.events["train"].edge_data:
            digest.update(self.events["train"].edge_values(WEIGHTS).astype("<f4").data)
        if self.target:
            digest.update(self.events["train"].has(TARGET).data)
        return digest.hexdigest()

    def summary(self) -> Summary:
        return self._summary.copy()

    @cached_property
    def _summary(self) -> Summary:
        sizes = SplitSizes(train=int(self.train.nnz), valid=int(self.valid.nnz), test=int(self.test.nnz))
        events = {
            split: int(x.edge_data[COUNTS].sum()) if COUNTS in x.edge_data else int(x.matrix.nnz)
            for split, x in self.events.items()
        }
        pairs = int(
            reduce(add, (each.matrix for each in self.events.values())).nnz
            if self.repeats or self.target
            else self.train.nnz + self.valid.nnz + self.test.nnz
        )
        quantiles = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99, "max": 1}
        trained = self.degrees("train")
        summary: Summary = {
            "users": len(self.ids["user"]),
            "items": len(self.ids["item"]),
            "interactions": sum(events.values()) if self.repeats else pairs,
            "dropped": self.dropped,
            "repeat_share": round(1 - pairs / sum(events.values()), 4),
            "degree_ratio": degree_ratio(trained),
            "splits": sizes,
            "unseen_in_training": {f"{t}s": int(np.sum(d == 0)) for t, d in trained.items()},
            "degrees": {
                f"{ntype}s": {name: int(np.quantile(degree, q, method="nearest")) for name, q in quantiles.items()}
                for ntype, degree in self.degrees(*SPLITS).items()
            },
        }
        if self.repeats:
            summary["events"] = events
        if self.target:
            summary["target_event"] = self.target
            totals = (sum(x.edge_values(name).sum(dtype=float) for x in self.events.values()) for name in COUNTS_OF)
            summary["events_by_type"] = {name: int(total) for name, total in zip(TYPES, totals, strict=True) if total}
        if SECONDS in self.events["train"].edge_data:
            known = np.concatenate([self.events[split].edge_data[SECONDS] for split in ("train", "valid")])
            summary["last_second"], strays = end_and_strays(known)
            if strays:
                summary["stray_seconds"] = strays
        if self.dislikes:
            summary["dislikes"] = int(self.dislikes.matrix.nnz)
        if self.graph:
            summary["graph"] = self.graph
        if self.given_splits:
            summary["given_splits"] = list(self.given_splits)
        if self.conventions:
            summary["conventions"] = self.conventions
        if self.features:
            summary["item_features"] = self.catalogue
        if self.attributes:
            summary["user_features"] = self.with_attributes
        return summary


def _without_unused_ids(
    likes: Events, dislikes: Events, ids: dict[str, pa.Array], config: DataConfig
) -> tuple[Events, Events, dict[str, pa.Array]]:
    """A user with nothing but dislikes stays, so that its lists can leave them out. Their items keep their numbers."""
    has_user = np.bincount(likes.users, minlength=len(ids["user"])) > 0
    has_item = np.bincount(likes.items, minlength=len(ids["item"])) > 0
    if config.k_core <= 1:
        has_user[dislikes.users] = True
    user_number, item_number = (np.cumsum(mask, dtype=np.int32) - 1 for mask in (has_user, has_item))
    dislikes = dislikes[has_user[dislikes.users]]
    return (
        replace(likes, users=user_number[likes.users], items=item_number[likes.items]),
        replace(dislikes, users=user_number[dislikes.users]),
        {"user": ids["user"].filter(has_user), "item": ids["item"].filter(has_item)},
    )


def _with_dislikes(dataset: Dataset, dislikes: Events, item_ids: pa.Array) -> Dataset:
    """`item_ids` are those that the dislikes' items are numbered by. One that no list could hold needs no entry."""
    known = dataset.ids["item"].cast(pa.large_string())
    items = pc.index_in(item_ids.cast(known.type), known).fill_null(-1).to_numpy()[dislikes.items]
    kept = items >= 0
    if not kept.any():
        return dataset
    edge_data = {SINCE: dislikes.split[kept]}
    return replace(dataset, dislikes=Pairs.of_events(dislikes.users[kept], items[kept], edge_data, dataset.train.shape))


def _with_features(dataset: Dataset, items: Described) -> Dataset:
    width = len(items.ids)
    events = {split: pairs.renumbered(items.renumbered, width) for split, pairs in dataset.events.items()}
    baskets = {split: Pairs(x).renumbered(items.renumbered, width).matrix for split, x in dataset.baskets.items()}
    ids = dataset.ids | {"item": items.ids}
    return replace(dataset, ids=ids, events=events, baskets=baskets, features=items.features, catalogue=items.counts)


def _check_linked(events: Events, config: DataConfig, reading: Reading) -> None:
    """Refuses a graph from which nothing can be learned. Tables of users or items give it other links."""
    items_of_users = np.bincount(events.users[events.first])
    if (
        items_of_users.max() == 1
        and items_of_users.sum() >= _FEW_USERS
        and not (config.item_features or config.user_features)
    ):
        unread = (
            f" Columns that are not read: {a_few(list(map(repr, reading.ignored)), 12)}." if reading.ignored else ""
        )
        raise UserError(
            f"Each user has only one item, so no two items share a user and nothing can be learned.{unread} Name the "
            "users' column with data.user_column, or one that lists earlier items with data.history_column."
        )


def read_dataset(
    data: Any,
    config: DataConfig,
    reading: Reading | None = None,
    label: Callable[[Events, dict[str, pa.Array]], np.ndarray] | None = None,
) -> Dataset:
    """Logs how it read the data, unless the caller takes that over by passing a `reading` to fill.

    `label` returns the events' splits, in place of the settings.
    """
    if isinstance(data, Dataset):
        return data
    if reading is None:
        dataset = read_dataset(data, config, reading := Reading())
        reading.announce()
        return dataset
    events, dislikes, ids = read_sorted(data, config, reading, with_clock=label is not None)
    config = config.model_copy(update={"target_event": reading.target})
    _check_linked(events, config, reading)
    given = {SPLITS[place] for place in np.flatnonzero(np.bincount(events.split))}
    dropped = reading.dropped
    counted = np.ones(len(events.users), bool) if config.repeats or reading.target else events.first
    dropped["repeated pair"] += int(np.sum(~counted))
    all_users = ids["user"]
    all_items = ids["item"]
    liked_items = all_items.filter(np.bincount(events.items, minlength=len(all_items)) > 0)
    if config.k_core > 1:
        kept = in_k_core(events, config.k_core)
        dropped["outside data.k_core"] += int(np.sum(counted & ~kept))
        events = events[kept]
    if not reading.graph and (config.k_core > 1 or len(dislikes.users)):
        events, dislikes, ids = _without_unused_ids(events, dislikes, ids, config)

    if label:
        events = without_clock(replace(events, split=label(events, ids)), config)
    else:
        events = labelled(events, given, config)
    users = described("user", ids["user"], all_users, config, reading) if config.user_features else None
    if users:
        events, dislikes = (replace(some, users=users.renumbered[some.users]) for some in (events, dislikes))
        ids = ids | {"user": users.ids}
        reading.attributes = users.kinds
    repeated = reading.target or not events.first.all()
    by_split = {}
    baskets = {}
    for place, split in enumerate(SPLITS):
        some = events[events.split == place]
        if BASKET in some.edge_data:
            shape = events.edge_data[BASKET].max() + 1, len(ids["item"])
            baskets[split] = basket_matrix(some.edge_data.pop(BASKET), some.items, shape)
        edge_data = some.edge_data | ({COUNTS: np.ones(len(some.users), np.int32)} if repeated else {})
        by_split[split] = Pairs.of_sorted(some.users, some.items, edge_data, (len(ids["user"]), len(ids["item"])))
    given_splits = tuple(split for split in SPLITS[1:] if split in given)
    dataset = Dataset(
        ids,
        by_split,
        dict(+dropped),
        config.repeats,
        given_splits=given_splits,
        conventions=reading.conventions,
        order_counts=config.wants_order,
        baskets=baskets,
        attributes=users.features if users else None,
        with_attributes=users.counts if users else {},
        target=reading.target,
        graph=reading.graph,
    )
    if config.item_features is not None:
        items = described("item", ids["item"], liked_items, config, reading)
        dataset = _with_features(dataset, items)
        reading.features = items.kinds
    return (
        _with_dislikes(dataset, dated(dislikes, events, given, config), all_items) if len(dislikes.users) else dataset
    )


def advise(summary: Summary) -> None:
    """Says what was made of ratings, returns and repeats, and how to change that."""
    if scale := summary.get("conventions", {}).get("rating_scale"):
        unrated = "" if scale["unrated"] is None else f", and {scale['unrated']:g} is no rating"
        log.info(
            f"A rating under {scale['middle']:g} is a dislike{unrated}. To change that, use --set data.min_rating=N"
        )
    if dislikes := summary.get("dislikes"):
        log.info(
            f"{dislikes:,} pairs were disliked or returned: they are not trained on, and never listed to their users. "
            "To take each row for a like, use --set data.negative_feedback=false"
        )
    if target := summary.get("target_event"):
        counts = summary["events_by_type"]
        log.info(
            f"The target is {target[:40]!r}: only those {counts['target']:,} events are held out and judged, and the "
            f"other {sum(counts.values()) - counts['target']:,} are evidence. To count every type alike, use --set "
            "data.target_event=none"
        )
    elif (share := summary.get("repeat_share", 0)) >= MANY_REPEATS and "events" not in summary:
        log.info(
            f"{share:.0%} of the events repeat a pair. To list items that a user has, use --set blend.repeats=true"
        )
    elif share:
        log.info(f"{share:.1%} of the events repeat a pair.")


def degree_ratio(degrees: dict[str, np.ndarray]) -> float:
    """Returns the mean degree of a pair's item, divided by that of a pair's user."""
    squares = {ntype: np.square(x, dtype=np.float64).sum() for ntype, x in degrees.items()}
    return float(f"{max(squares['item'], 1) / max(squares['user'], 1):.3g}")


def describe(summary: Summary) -> None:
    splits = summary["splits"]
    unseen = summary["unseen_in_training"]
    log.info(
        f"{summary['users']:,} users, {summary['items']:,} items; "
        f"{splits['train']:,} train, {splits['valid']:,} validation and {splits['test']:,} test interactions."
    )
    tables = {"Item features": summary.get("item_features"), "User attributes": summary.get("user_features")}
    for title, counts in {"Dropped rows": summary["dropped"], **tables}.items():
        if counts:
            log.info("%s: %s.", title, ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    advise(summary)
    users = unseen["users"] - summary.get("user_features", {}).get(ONLY_IN_FEATURES, 0)
    items = unseen["items"] - summary.get("item_features", {}).get(ONLY_IN_FEATURES, 0)
    if users or items:
        by_attributes = ", by their attributes" if "user_features" in summary else ""
        or_dislikes = " or in dislikes" if "dislikes" in summary else ""
        or_nowhere = ", or have no edge" if "graph" in summary else ""
        log.info(
            f"{users:,} users and {items:,} items occur only in held-out data{or_dislikes}{or_nowhere}. "
            f"They stay in the metrics, and those users get popular items{by_attributes}."
        )
