"""Generated interactions with planted tastes and skewed popularity."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def planted_pairs(users: int, items: int, draws: int, tastes: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """`draws` (user, item) pairs, repeats included, that cover every user and item.

    Each item belongs to one taste. A user draws 70% of its items from its own taste, 20% from a second one and 10% from
    any. Activity, and popularity within a taste, follow power laws.
    """
    rng = np.random.default_rng(seed)
    activity = np.minimum(rng.pareto(2.0, users) + 1, 100)
    counts = 1 + rng.multinomial(draws - users - items, activity / activity.sum())
    user = np.repeat(np.arange(users, dtype=np.int32), counts)
    first, second = rng.integers(tastes, size=(2, users), dtype=np.int32)
    mood = rng.random(len(user), np.float32)
    anything = rng.integers(tastes, size=len(user), dtype=np.int32)
    taste = np.where(mood < 0.7, first[user], np.where(mood < 0.9, second[user], anything))
    place = (rng.random(len(user)) ** 2.5 * (items // tastes)).astype(np.int32)
    # Each item also gets one user of its own taste.
    by_taste = np.argsort(first, kind="stable")
    every_item = np.arange(items)
    bounds = np.searchsorted(first[by_taste], np.arange(tastes + 1))
    fan = bounds[every_item % tastes] + (rng.random(items) * np.diff(bounds)[every_item % tastes]).astype(np.int64)
    user = np.concatenate([user, by_taste[fan.clip(max=users - 1)].astype(np.int32)])
    # Shuffled, so that an item's number gives away neither its taste nor its popularity.
    return user, rng.permutation(items).astype(np.int32)[np.concatenate([place * tastes + taste, every_item])]


def demo_events() -> pa.Table:
    """Returns a log in which users keep their tastes, while each item is in fashion for a season."""
    user, item = planted_pairs(users=1200, items=900, draws=30_000, tastes=12)
    rng = np.random.default_rng(1)
    moments = rng.normal(rng.random(item.max() + 1)[item], 0.15) % 1
    seconds = 1_700_000_000 + 60 * moments.argsort().argsort()
    return pa.table({"user": pc.cast(user, pa.string()), "item": pc.cast(item, pa.string()), "timestamp": seconds})
