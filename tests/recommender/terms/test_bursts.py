"""One account's burst beside the recent counts of the same log without it."""

import numpy as np
import pandas as pd
import pytest
from support import QUICK

import dgl_dgcnhn

SETTINGS = QUICK | {"model.layers": 0, "train.epochs": 1, "data.split": "time", "data.validation": 0, "data.test": 0}
SETTINGS |= {"blend.half_life": 0.01}


def counts(log, out):
    return dgl_dgcnhn.train(log, out, settings=SETTINGS).trending(10**4).to_pandas().set_index("item")["score"]


@pytest.mark.parametrize("seconds", [0, 1, 200, 3000])
def test_a_bot_of_any_speed_and_size_counts_for_about_one_user(timed_events, tmp_path, seconds):
    log = pd.read_csv(timed_events)
    times = 10_000 - np.linspace(0, seconds, 5000).astype(int)
    bot = pd.DataFrame({"user": "bot", "item": [f"junk{number}" for number in range(5000)], "time": times})
    plain, with_bot = counts(log, tmp_path / "plain"), counts(pd.concat([log, bot]), tmp_path / "bot")
    assert (with_bot[plain.index] - plain).abs().max() < 1 < plain.max() / 2
    assert with_bot.drop(plain.index).sum() < 20 and set(with_bot.index[:10]) <= set(plain.index[:12])
