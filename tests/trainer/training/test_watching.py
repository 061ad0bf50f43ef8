import json
import signal
from types import SimpleNamespace

import pytest
import torch
from support import QUICK

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.training import signals


def test_the_callback_gets_each_epoch_once_as_the_history_has_it(events, tmp_path):
    got = []
    settings = QUICK | {"train.epochs": 3, "train.schedule": "constant"}
    dgl_dgcnhn.train(events, tmp_path, settings=settings, callback=got.append)
    assert got == FinishedRun(tmp_path).history() and ["validation" in x for x in got] == [False, True, True]
    assert all(x["compute_seconds"] == x["seconds"] > 0 == x["bytes_sent"] == x["waiting_seconds"] for x in got)
    dgl_dgcnhn.train(events, tmp_path, settings={"train.epochs": 5}, resume=True, callback=got.append)
    assert [record["epoch"] for record in got] == [1, 2, 3, 4, 5]


def test_a_trace_of_one_rank_leaves_the_training_as_it_is(cli, events, run, tmp_path):
    cli(
        "train",
        events,
        "--out",
        tmp_path / "run",
        "--config",
        run / "config.yaml",
        "--trace",
        tmp_path / "t",
        "--steps",
        2,
    )
    assert [event["name"] for event in json.loads((tmp_path / "t").read_text())["traceEvents"]].count("step") == 2
    assert FinishedRun(tmp_path / "run").metrics()["test"] == FinishedRun(run).metrics()["test"]


class TestBallot:
    @pytest.fixture
    def ranks(self, monkeypatch):
        """Two ranks, of which the other never votes for anything. It notes after which step each vote is awaited."""
        ranks = SimpleNamespace(size=2, now=0.0, step=0, awaited=[], signals=[])

        def start_sum(votes):
            ranks.step = cast = ranks.step + 1
            return lambda: ranks.awaited.append((cast, ranks.step)) or torch.as_tensor(votes)

        ranks.start_sum = start_sum
        monkeypatch.setattr(signals.time, "perf_counter", lambda: ranks.now)
        ranks.ballot = signals.Ballot(ranks, ranks.signals, checkpoint_minutes=1 / 60)
        return ranks

    def test_a_vote_is_read_a_step_later(self, ranks):
        assert [ranks.ballot.vote().stop for _ in range(3)] == [None] * 3 and ranks.awaited == [(1, 2), (2, 3)]
        ranks.signals.append(signal.SIGTERM)
        assert [ranks.ballot.vote().stop for _ in range(2)] == [None, signal.SIGTERM]
        assert [cast for cast, _ in ranks.awaited] == [1, 2, 3, 4, 5]

    def test_an_overdue_checkpoint_is_saved_once(self, ranks):
        ranks.now = 1.5
        assert [ranks.ballot.vote().save for _ in range(2)] == [False, True]
        ranks.ballot.saved()
        assert not any(ranks.ballot.vote().save for _ in range(3))

    def test_slow_steps_stop_at_once(self, ranks):
        for _ in range(2):
            ranks.now += 60
            ranks.ballot.vote()
        ranks.signals.append(signal.SIGINT)
        assert ranks.ballot.vote().stop == signal.SIGINT
