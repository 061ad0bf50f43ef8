"""Times the way to a given recall, a step on the fused kernels, the stock ones and a peer's, and ranking."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.measure import (
    HELD,
    MIB,
    NARROW,
    STOCK,
    Peak,
    hardware,
    in_a_new_process,
    in_turns,
    peak_of_a_training,
    seconds,
    table,
)
from benchmarks.peer import LIGHTGCN, TRIPLES, Peer
from benchmarks.time_to_recall import time_to_recall, trainer_of
from dgl_dgcnhn.common.buffers import Pool
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.settings import Config, in_blend, make_config
from dgl_dgcnhn.recommender.terms.log import Context, TrainingLog
from dgl_dgcnhn.trainer.distributed.devices import choose_device
from dgl_dgcnhn.trainer.distributed.joining import join
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.network.losses import batch_loss, squared_norms
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.trained import TrainedEmbeddings
from dgl_dgcnhn.trainer.training.trainer import Trainer
from dgl_dgcnhn.trainer.validation import topk
from dgl_dgcnhn.trainer.validation.holdout import Holdout

FUSED: dict[str, Settings] = {"exact": {}, "exact, bfloat16": NARROW, "held": HELD, "held, bfloat16": HELD | NARROW}
OURS: dict[str, Settings] = FUSED | {
    "stock": STOCK,
    "LightGCN, 3 layers, stock": STOCK | LIGHTGCN,
}
PEERS = {"PyG LightGCN, int32 CSR": torch.int32, "PyG LightGCN, int64 CSR": torch.int64}
_RUNS = 5
_WARM_UP_STEPS = {"cpu": 2, "cuda": 5}  # on a GPU, past the recording of the CUDA graph


def _load(data: str, config: Config) -> Part:
    return Partitioner(read_dataset(data, config.data), 1).part(0)


def _contender(name: str, part: Part, settings: Settings) -> Any:
    trainer = trainer_of(part, settings | OURS.get(name, LIGHTGCN | TRIPLES))
    model = Peer(trainer, PEERS[name]) if name in PEERS else trainer
    for step in range(_WARM_UP_STEPS[trainer.model.world.device.type]):
        model.step(step)
    return model


def _peak(name: str, part: Part, settings: Settings) -> int:
    _contender(name, _load("demo", Config()), settings | {"train.batch_size": 64})  # loads the kernels
    peak = Peak(choose_device(make_config(settings).runtime.device))
    _contender(name, part, settings)
    return peak.bytes()


def _copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second, on arrays far larger than any cache."""
    source, target = torch.ones(2, 2**27, device=device)
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source)) for _ in range(5))


def _traffic(part: Part, config: Config) -> tuple[float, float]:
    """Bytes that the layers' kernels stream through whole tables in a step, and bytes that they gather along edges."""
    sizes, row = part.sizes(), 4 * config.model.dim * config.model.layers
    wire, copy = (0.5, 0.5) if config.runtime.precision == "bfloat16" else (1.0, 0.0)
    forward = 3 + copy  # the input, the output, and in every second layer the mean, in and out
    if config.train.attention_gradient:  # the difference out and in, the input, two messages, and five of the gradient
        passes, rows = forward + 5 * wire + 5, 3
    else:
        passes, rows = forward + 3 + copy, 2
    return passes * (sizes["users"] + sizes["items"]) * row, rows * wire * sizes["edges"] * row


def _layers_alone(model: LocalModel, pool: Pool) -> None:
    with pool.active():
        final = list(model.network(model.shard, model.mode.tables()).values())
        torch.autograd.grad(final, list(model.parameters.values()), final)


def _batch_alone(trainer: Trainer) -> Callable[[], None]:
    final = {ntype: rows.detach() for ntype, rows in trainer.model.layer_zero().items()}
    norms = {ntype: squared_norms(rows) for ntype, rows in final.items()}
    step = torch.tensor(0, device=trainer.model.world.device)
    pool = Pool()

    def work() -> None:
        with pool.active():
            batch_loss(final, norms, trainer.sampler.pieces(step), trainer.recipe.l2)

    return work


def compare(data: str, part: Part, settings: Settings, rounds: int, measure_memory: bool) -> str:
    config = make_config(settings)
    device, names = join(config.runtime).device, [*OURS, *PEERS]
    peaks = {name: in_a_new_process(_peak, name, part, settings) // MIB if measure_memory else "" for name in names}
    models, numbers = {name: _contender(name, part, settings) for name in names}, itertools.count(10)
    steps = 30 if device.type == "cuda" else 1

    def train(model: Any) -> None:
        for _ in range(steps):
            model.step(next(numbers))

    work: dict[str, Any] = {name: partial(train, model) for name, model in models.items()}
    work |= {f"{name} layers": partial(_layers_alone, models[name].model, Pool()) for name in FUSED}
    runs = [in_turns(work, rounds) for _ in range(_RUNS)]
    took = {name: median(run[name] for run in runs) for name in work}
    bandwidth, rows = _copy_bandwidth(device), []
    for name in (*OURS, min(PEERS, key=took.__getitem__)):
        traffic = _traffic(part, models[name].model.config) if name in FUSED else ()
        shares = " + ".join(f"{size / took[f'{name} layers'] / bandwidth:.0%}" for size in traffic)
        ratios = [run["stock"] / run[name] for run in runs]
        speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{1e3 * took[name] / steps:.4g}", speed, peaks[name], shares])
    header = "", "step, ms", "times as fast as stock", "peak, MiB", "share of copy bandwidth: tables + gathers"
    title = f"{data}, batch {config.train.batch_size:,}; {hardware(device)}; copies at {bandwidth / 1e9:.1f} GB/s"
    return f"{title}\n\n{table(header, rows)}"


def ranking(part: Part, settings: Settings, steps: int) -> str:
    """Of a trained model, since the cut-off by norms gains nothing on random vectors."""
    trainer = _contender("held, bfloat16", part, settings | {"train.damping": 0.9, "train.lr": 0.02})
    for step in range(steps):
        trainer.step(step)
    local = trainer.model
    embeddings = TrainedEmbeddings(local)
    log = TrainingLog.of_part(part, local.world, Context())
    test = Holdout.of_part(part, "test", [20], local.world, repeats=False)
    rows = []
    for name, weights in (("embeddings", {}), ("with neighbours", {"neighbours": 5})):
        model = Model.fit(log, embeddings, make_config(in_blend(weights)))
        found: dict[int, Any] = {}

        def rank(fewest: int, model: Model = model, found: dict[int, Any] = found) -> None:
            with patch.object(topk, "FEWEST_FUSED_USERS", fewest):
                found[fewest] = test.rank(model)

        fused, matrix = in_turns({"fused": partial(rank, 0), "matrix": partial(rank, 2**31)}, 3).values()
        differing = int((found[0].lists != found[2**31].lists).any(1).sum())
        times = f"{matrix:.3g}", f"{fused:.3g}", f"{fused / matrix:.2f}"
        rows.append([name, f"{test.score(found[0])['recall@20']:.4f}", *times, f"{differing} of {test.size:,}"])
    return table(["ranking", "recall@20", "by matrix, s", "fused, s", "ratio", "lists that differ"], rows)


def batch_share(part: Part, settings: Settings, rounds: int) -> str:
    """With the automatic batch: what drawing it, scoring it and the scores' gradient take of a step."""
    rows = []
    for name in ("exact", "held, bfloat16"):
        trainer = _contender(name, part, settings | {"train.batch_size": None})
        took = in_turns({"step": partial(trainer.step, 9), "batch": _batch_alone(trainer)}, _RUNS * rounds)
        rows.append([name, f"{1e3 * took['step']:.4g}", f"{took['batch'] / took['step']:.0%}"])
    return table(["the automatic batch", "step, ms", "share of drawing and scoring"], rows)


def depth(data: str, part: Part, settings: Settings) -> str:
    one_table, rows = 4 * make_config(settings).model.dim * sum(part.shape), []
    for name in ("exact", "held"):
        brief = settings | FUSED[name] | {"train.epochs": 1}
        low, high = (peak_of_a_training(data, brief | {"model.layers": layers}) for layers in (4, 24))
        rows.append([name, low // MIB, high // MIB, f"{(high - low) / one_table:.1f}"])
    return table(["peak of `train`", "4 layers, MiB", "24 layers, MiB", "difference, tables"], rows)


def profile(name: str, part: Part, settings: Settings, steps: int = 10) -> str:
    trainer = _contender(name, part, settings | {"runtime.cuda_graph": False})
    with torch.profiler.profile() as profiler:
        for step in range(steps):
            trainer.step(step)
    on_gpu = trainer.model.world.device.type == "cuda"
    costs = {e.key: e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in profiler.key_averages()}
    largest = sorted(costs, key=costs.__getitem__, reverse=True)[:8]
    return table(
        ["operator", f"share of a step: {name}"], ([key, f"{costs[key] / sum(costs.values()):.0%}"] for key in largest)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=3, help=f"in each of {_RUNS} runs")
    parser.add_argument("--ranking-after", type=int, default=100, metavar="STEPS", help="of training; 0 skips ranking")
    parser.add_argument("--no-memory", action="store_true", help="skip the peaks, which take a process each")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument(
        "--to-recall",
        type=Path,
        metavar="OUT",
        help="only time the way to a recall on Gowalla; OUT keeps the curves",
    )
    options = parser.parse_args()
    stated = {"data.validation": 0} | parse_assignments(options.set)
    if options.to_recall:
        part = _load(options.data[0], make_config(stated))
        print(time_to_recall(part, stated, options.to_recall, _RUNS * options.rounds))
        return
    on_gpu = choose_device(make_config(stated).runtime.device).type == "cuda"
    settings = {"train.batch_size": 65_536 if on_gpu else 262_144} | stated
    for data in options.data:
        part = _load(data, make_config(settings))
        print(compare(data, part, settings, options.rounds, not options.no_memory), flush=True)
        print(batch_share(part, settings, options.rounds), flush=True)
        if not options.no_memory:
            print(depth(data, part, settings), flush=True)
        if options.ranking_after:
            print(ranking(part, settings, options.ranking_after), flush=True)
        for name in ("exact", "held, bfloat16") if options.profile else ():
            print(profile(name, part, settings), flush=True)


if __name__ == "__main__":
    main()
