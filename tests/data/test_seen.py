import numpy as np
import pytest

from dgl_dgcnhn.data.seen import end_and_strays, is_covered

MINUTES = 60.0 * np.arange(1000)


@pytest.mark.parametrize("strays", [[], [4e9], [70_000, 70_000, 9e9], [4e9] * 30])
def test_times_far_past_the_log_count_as_seen_and_hide_nothing_before_them(strays):
    end, found = end_and_strays(np.append(strays, MINUTES))
    assert (end, found) == (59_940, sorted(set(strays)))
    summary = {"last_second": end, "stray_seconds": found}
    assert is_covered(np.append(strays, MINUTES), summary).all()
    assert not is_covered(np.array([60_000, 1e9, 5e9, np.inf]), summary).any()


def test_a_usual_pause_sets_nothing_apart():
    nights = np.concatenate([day * 86_400 + MINUTES[:500] for day in range(3)] + [[3 * 86_400]])
    assert end_and_strays(nights) == (3 * 86_400, [])
    after_a_holiday = np.append(nights, 6 * 86_400 + MINUTES[:20])
    assert end_and_strays(after_a_holiday) == (after_a_holiday[-1], [])
