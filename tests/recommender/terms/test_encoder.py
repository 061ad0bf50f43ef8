import os
import signal

import numpy as np
import pytest
import reference
import torch
from support import ORDERED, QUICK, assert_same_run, flags, sequences

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.order import order_of
from dgl_dgcnhn.errors import Stopped
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.recommender.terms.encoder import Encoder, Reader
from dgl_dgcnhn.recommender.terms.encoder_training import EncoderTraining
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.sequence_settings import SequenceSettings

CPU = torch.device("cpu")


def query_in_float64(encoder, rows):
    """Event by event, from the equations of docs/order.md."""
    weights = {name: weight.detach().double().numpy() for name, weight in encoder.named_parameters()}

    def norm(x, gain):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * gain

    states = [norm(row.astype(float), weights["gains"][0]) for row in rows]
    for layer in range(len(encoder.blocks)):
        own = {name.split(".")[-1]: x for name, x in weights.items() if name.startswith(f"blocks.{layer}.")}
        parts = [(own["query_key_value"] @ norm(x, own["gains"][0])).reshape(3, 2, -1) for x in states]
        for at, x in enumerate(states):
            heard = []
            for head in range(2):
                keys, values = (np.array([each[kind, head] for each in parts[: at + 1]]) for kind in (1, 2))
                scores = np.exp(keys @ parts[at][0, head] / keys.shape[1] ** 0.5 + own["by_distance"][head, at::-1])
                heard.append(scores / scores.sum() @ values)
            x = x + own["out"] @ np.concatenate(heard)
            wide = own["up"] @ norm(x, own["gains"][1])
            states[at] = x + own["down"] @ (wide / (1 + np.exp(-wide)))
    return norm(states[-1], weights["gains"][1])


@pytest.mark.parametrize("layers", [1, 2])
def test_queries_are_those_of_float64_and_their_parts_add_up(layers):
    rng = np.random.default_rng(0)
    encoder = Encoder(8, layers, 6)
    encoder.adopt(rng.normal(size=len(encoder.weights())).astype(np.float32) / 2)
    vectors = rng.normal(size=(9, 8)).astype(np.float32)
    reader = Reader(encoder, torch.from_numpy(vectors), np.arange(9) > 0)
    histories = [[3], [], [1, 2, 3, 4, 5, 6, 7, 8, 2], [4, 0, 4, 5], [0]]
    users = np.repeat(np.arange(5), list(map(len, histories)))
    order = order_of(users, np.concatenate(histories).astype(int), np.arange(len(users)), 5)
    queries = reader.queries(order).numpy()
    for row, history in enumerate(histories):
        read = [item for item in history if item][-6:]
        assert queries[row] == pytest.approx(query_in_float64(encoder, vectors[read]) if read else 0, abs=1e-4)
        items, parts = reader.parts(order[[row]])
        assert items.tolist() == sorted(set(read)) and parts.sum(0) == pytest.approx(queries[row], abs=1e-4)


def training_of(path, **settings):
    log = TrainingLog.of(read_dataset(path, make_config({"blend.sequence": 1}).data), CPU)
    return log, EncoderTraining(log, SequenceSettings(**{"sequence_dim": 8} | settings))


def test_an_epoch_has_each_event_but_a_users_first_to_be_told_once(shop):
    log, training = training_of(shop.log, sequence_length=4)
    firsts = set(np.cumsum([0, *map(len, sequences(log.pairs))]))
    epochs = []
    for epoch in range(2):
        runs = [range(start, start + n) for batch in training._epoch(epoch) for start, n in zip(*batch, strict=True)]
        assert sorted(at for run in runs for at in run[1:]) == sorted(set(range(log.pairs.order.nnz)) - firsts)
        assert max(map(len, runs)) == 5
        epochs.append(set(runs))
    assert epochs[0] != epochs[1]


def test_with_many_negatives_the_loss_is_nearly_that_of_a_whole_softmax(shop):
    log, training = training_of(shop.log, sequence_negatives=2**14, sequence_dropout=0, repeats=True)
    training.model.vectors.data *= 10
    vectors = training.model.vectors.detach().numpy()
    items = np.array(sequences(log.pairs)[0][:5])
    losses = []
    for at in range(1, 5):
        scores = np.exp(vectors @ query_in_float64(training.model.encoder, vectors[items[:at]]))
        losses.append(np.log1p(scores[log.degree > 0].sum() / scores[items[at]]))
    assert float(training._step(0, np.array([0]), np.array([5]), 0)) == pytest.approx(np.mean(losses), rel=0.005)


def test_it_learns_what_the_event_before_the_last_decides(tmp_path):
    """The next item is 7 times that one, modulo 101, which neither a bag nor the last item alone can tell."""
    starts = np.random.default_rng(0).integers(1, 101, (1500, 2))
    items = np.hstack([starts * 7**turn % 101 for turn in range(3)])
    log = {"user": np.repeat(np.arange(1500), 6), "item": items.ravel(), "time": np.arange(9000)}
    settings = QUICK | {"train.epochs": 1, "data.split": "leave_last", "blend.embeddings": 0, "blend.sequence": 1}
    settings |= {"blend.sequence_dropout": 0, "blend.sequence_lr": 0.02, "blend.sequence_dim": 32, "eval.k": 1}
    assert (
        dgl_dgcnhn.train(
            log, tmp_path, settings=settings | {"blend.sequence_epochs": 40, "blend.sequence_length": 3}
        ).metrics["test"]["recall@1"]
        > 0.9
    )


def test_a_stopped_encoder_resumes_to_the_same_model(cli, shop, ordered_run, tmp_path, monkeypatch):
    step = EncoderTraining._step

    def stop_after_the_third(training, number, *batch):
        if number == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(training, number, *batch)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(EncoderTraining, "_step", stop_after_the_third)
        dgl_dgcnhn.train(shop.log, tmp_path, settings=QUICK | shop.settings | ORDERED)
    assert "Resuming the encoder after step 3." in cli("train", shop.log, "--out", tmp_path, "--resume").err
    assert_same_run(tmp_path, ordered_run, 0)
    assert dgl_dgcnhn.load(tmp_path).recommend() == dgl_dgcnhn.load(ordered_run).recommend()

    (checkpoint,) = tmp_path.glob("checkpoints/encoder-*")
    checkpoint.write_bytes(checkpoint.read_bytes()[:999])
    assert "starts again" in cli("train", shop.log, "--out", tmp_path, "--resume", "--set", "train.epochs=5").err
    scores = [dgl_dgcnhn.load(run).score("u1", "i1", explain=True)["shares"][0] for run in (tmp_path, ordered_run)]
    assert reference.relative_error(*(each["sequence"].as_py() for each in scores)) == 0


def test_parts_without_an_order_are_refused(cli, events, tmp_path):
    cli("partition", events, "--parts", 1, "--out", tmp_path / "parts")
    cli("train", tmp_path / "parts", "--out", tmp_path / "run", *flags(ORDERED), fails="Partition again")
