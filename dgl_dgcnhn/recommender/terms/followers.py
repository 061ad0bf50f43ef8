"""What came soon after what: sparse, directed item-to-item weights, read from the end of a history."""

from functools import partial
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, identity, vstack

from dgl_dgcnhn.common.settings import Count, Fraction, Power, Weight
from dgl_dgcnhn.data.order import first_times, in_time_order, latest
from dgl_dgcnhn.data.pairs import Pairs, picked
from dgl_dgcnhn.recommender.climbing import Ladder
from dgl_dgcnhn.recommender.terms.counting import largest_of_rows
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.neighbours import scaled_by_degrees
from dgl_dgcnhn.recommender.terms.term import (
    ExportColumns,
    Items,
    SharedSettings,
    Tables,
    Term,
    TermMemory,
    Tuning,
    from_the_end,
    sizes,
)
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, Scorer, Tempered, Users

_NEXT = "next_counts"  # for the ranker: how often an item came right after another
WINDOW = 10  # the most events by which one can follow another
_PAIRS_AT_A_TIME = 2**21  # of an event and one near it
_GRAINS = 2**20  # of a count. Whole numbers add up exactly, in any order


class FollowerSettings(SharedSettings):
    followers: Weight = 0.0
    """the weight of what came soon after the user's latest items, in the log: see [Order](order.md#followers)"""
    follower_recency: Fraction = 0.6
    """an event of the user counts by this power of the number of events after it"""
    follower_decay: Fraction = 0.7
    """in the log, an item that followed another counts by this power of the number of events between them"""
    follower_reverse: Fraction = 0.5
    """an item that came before counts this much of one that followed"""
    follower_count: Count = 300
    """the most followers that an item has"""
    follower_power: Annotated[float, Field(gt=0, le=1)] = 0.5
    """the score is this power of the sum over the user's events, which tempers the largest counts"""
    follower_source_power: Power = -0.25
    """scales a follower's weight by this power of the degree of the item that the user had"""
    follower_target_power: Power = 0.0
    """scales a follower's weight by this power of the scored item's degree"""


_AXES = {
    "follower_recency": Ladder([0.2, 0.4, 0.6, 0.75, 0.9, 1.0]),
    "follower_reverse": Ladder([0.0, 0.2, 0.5, 1.0]),
    "follower_source_power": Ladder([-1.0, -0.75, -0.5, -0.25, 0.0]),
    "follower_target_power": Ladder([-0.5, -0.25, -0.125, 0.0, 0.125]),
    "follower_decay": Ladder([0.3, 0.5, 0.7, 0.9]),
}
TUNING = Tuning({name: FollowerSettings.model_fields[name].default for name in _AXES}, _AXES)


def count_followers(settings: FollowerSettings, items: int, order: csr_array, sources: np.ndarray) -> csr_array:
    """Returns sources x all items. No bit of a row depends on which other sources are asked for."""
    users, item, _ = in_time_order(order)
    wanted = np.ones(len(item), bool) if settings.repeats else first_times(order)
    row_of = np.full(items, -1, np.int32)
    row_of[sources] = np.arange(len(sources))
    events = np.flatnonzero(row_of[item] >= 0)
    events = events[np.argsort(row_of[item[events]], kind="stable")]
    starts = np.searchsorted(row_of[item[events]], np.arange(len(sources) + 1))

    gaps = np.arange(1, WINDOW + 1)
    faded = settings.follower_decay ** (gaps - 1.0)
    shares = np.concatenate([faded, settings.follower_reverse * faded])
    gaps = np.concatenate([gaps, -gaps])[shares > 0]
    shares = np.rint(shares[shares > 0] * _GRAINS).astype(np.int64)

    def block(first: int, last: int) -> csr_array:
        at = events[starts[first] : starts[last], None]
        other = (at + gaps).clip(0, len(item) - 1)
        counts = (other == at + gaps) & (users[other] == users[at]) & wanted[other] & (item[other] != item[at])
        indptr = np.concatenate([[0], counts.sum(1).cumsum()])[starts[first : last + 1] - starts[first]]
        each = csr_array(
            (np.broadcast_to(shares, counts.shape)[counts], item[other[counts]], indptr), (last - first, items)
        )
        # The product adds up a row's duplicates without sorting them.
        summed = csr_array(identity(last - first, np.int64, "csr") @ each)
        return largest_of_rows(summed, settings.follower_count).sorted_indices()

    cuts = np.unique([0, *np.searchsorted(starts, range(0, len(events), _PAIRS_AT_A_TIME // len(gaps))), len(sources)])
    blocks = [csr_array((0, items), dtype=np.int64), *(block(*ends) for ends in pairwise(cuts))]
    return (vstack(blocks, format="csr") / _GRAINS).astype(np.float32)


def _by_recency(settings: FollowerSettings, history: Pairs) -> csr_array:
    values = from_the_end(history, settings.follower_recency, np.add)
    return history.valued(
        values * history.strengths().astype(np.float32) ** settings.strength if settings.strength else values
    )


class Followers(Term[FollowerSettings]):
    Settings = FollowerSettings
    weights = ("followers",)
    needs = "order"
    stores = ("followers", _NEXT)
    spreads = sizes(-6, 10)
    weight_in_similar = 0.25
    tuning = TUNING

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        """Each rank holds all events while it counts."""
        events = load.training_pairs / (1 - load.summary.get("repeat_share", 0))
        weights = 8 * min(load.summary["items"] * self.settings.follower_count, 20 * events)
        return TermMemory(weights, 3 * weights + 45 * events + 2**26) if self.is_on and on_cpu else TermMemory()

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        if not self.settings.followers or log.pairs.order is None:
            return {}
        key = (
            "followers",
            self.settings.follower_decay,
            self.settings.follower_reverse,
            self.settings.follower_count,
            self.settings.repeats,
        )
        counts = log.solved(log.pairs.order, partial(count_followers, self.settings, len(log.degree)), key)
        powers = self.settings.follower_source_power, self.settings.follower_target_power
        at_once = self.settings.model_copy(update={"follower_decay": 0, "follower_reverse": 0})
        key_of_next = _NEXT, self.settings.follower_count, self.settings.repeats
        next_counts = log.solved(log.pairs.order, partial(count_followers, at_once, len(log.degree)), key_of_next)
        return {"followers": scaled_by_degrees(counts.copy(), log.degree, *powers), _NEXT: next_counts}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        if "followers" not in items.learned:
            return {}
        counts = ItemItem(items.learned["followers"], partial(_by_recency, self.settings))
        return {
            "followers": counts if self.settings.follower_power == 1 else Tempered(counts, self.settings.follower_power)
        }

    def ranker_inputs(self, items: Items, users: Users, candidates: np.ndarray) -> dict[str, np.ndarray]:
        if _NEXT not in items.learned:
            return {}
        counts = items.learned[_NEXT]
        last, exists = latest(users.history.in_order, 2)
        after = [picked(counts, last[:, back, None], candidates) * exists[:, back, None] for back in (0, 1)]
        chances = 0.1 * (items.degree[last] + 3)  # scaled, since the ranker rounds its inputs
        return {
            "after_last": after[0],
            "share_after_last": after[0] / chances[:, :1],
            "share_after_last_but_one": after[1] / chances[:, 1:],
            "before_last": picked(counts, candidates, last[:, :1]),
        }

    def export_users(self, users: Users, items: Items) -> ExportColumns:
        return {"followers_weight": _by_recency(self.settings, users.history)} if self.settings.followers else {}

    def export_weights(self) -> dict[str, float]:
        return (
            {"followers": self.settings.followers, "follower_power": self.settings.follower_power}
            if self.settings.followers
            else {}
        )

    def export_links(self, items: Items) -> dict[str, csr_array]:
        return {"followers": items.learned["followers"]} if self.settings.followers else {}
