"""The checks of an update's data, on a shop with 300 events a day and no model."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import AGES, Pairs
from dgl_dgcnhn.recommender.nightly.soundness import Timeline, vanished

DAY = 86_400
IDS = pa.array([*map(str, range(5000)), *(f"C-{number}" for number in range(5000))])


def day(number, events=300):
    rng = np.random.default_rng(number)
    users = rng.integers(400, size=events)
    return np.stack(
        [users, users % 5 + 5 * rng.integers(20, size=events), number * DAY + rng.integers(30_000, size=events)]
    )


def failed(new, days=20):
    earlier = np.hstack([day(number) for number in range(days)])
    users, items, seconds = np.hstack([earlier[:, earlier[2].argsort()], new])
    timeline = Timeline({"user": IDS, "item": IDS}, {"user": users, "item": items}, seconds * 1.0, earlier.shape[1])
    found = {"volume": timeline.odd_volume(), "repeats": timeline.few_repeats()}
    for ntype in ("user", "item"):
        found |= {f"known {ntype}": timeline.unknown(ntype), f"largest {ntype}": timeline.outsized(ntype)}
    return {name for name, fault in found.items() if fault}


def changed(row, values):
    events = day(20)
    events[row] = values(events[row])
    return events


@pytest.mark.parametrize(
    "new",
    [day(20), day(20, 900), day(45), day(20)[:, :1], np.hstack([day(number) for number in range(20, 60)])],
    ids=["a day", "a good day", "after a holiday", "one event", "more than all before"],
)
def test_sound_events_pass(new):
    assert not failed(new)


def test_a_young_log_passes():
    assert not failed(day(1), days=1)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (changed(0, lambda users: users + 5000), {"known user", "repeats"}),
        (changed(0, lambda users: users + 1000), {"known user", "repeats"}),
        (changed(1, lambda items: items + 1000), {"known item", "repeats"}),
        (changed(1, lambda items: 0 * items + 1000), {"largest item", "repeats"}),
        (changed(0, lambda users: np.where(users < 160, 7, users)), {"largest user"}),
        (changed(1, lambda items: (items + 1) % 100), {"repeats"}),
        (day(20, 6000), {"volume"}),
        (day(20, 10), {"volume"}),
    ],
    ids=["reformatted", "renumbered", "other items", "one item", "a bot", "a wrong join", "a flood", "a trickle"],
)
def test_each_kind_of_broken_day_fails_its_own_check(new, expected):
    assert failed(new) == expected


def test_a_window_may_leave_the_oldest_users_behind_but_a_cut_export_no_others():
    """Each of 100 users has one pair, and the first are the oldest."""
    served = Pairs(csr_array(np.eye(100, dtype=bool)), {AGES: np.linspace(0.99, 0, 100)})
    assert vanished(served, np.arange(100) >= 15) is None
    assert "15 of the 100 served users" in vanished(served, np.arange(100) < 85)
    assert "only 70%" in vanished(served, np.arange(100) >= 30)
