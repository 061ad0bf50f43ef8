"""Times a full training step and a full evaluation for the fused kernel, the stock one, and a peer."""

import argparse
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.measure import MIB, Peak, hardware, in_a_new_process, seconds, table
from benchmarks.peer import Peer
from dgl_dgcnhn.config import Config, Settings, make_config
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.distributed.world import choose_device, join
from dgl_dgcnhn.graph.partition import Partitioner
from dgl_dgcnhn.jobs.settings import parse_assignments
from dgl_dgcnhn.ranking.owned import evaluator_of, rows_from_owners
from dgl_dgcnhn.ranking.scorers import DotProduct
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store.parts import Part
from dgl_dgcnhn.training.local_model import LocalModel
from dgl_dgcnhn.training.trainer import Trainer

OURS: dict[str, Settings] = {
    "fused": {},
    "fused, bfloat16": {"runtime.precision": "bfloat16"},
    "stock": {"runtime.kernel": "stock"},
}
PEERS = {"PyG LightGCN, int32 CSR": torch.int32, "PyG LightGCN, int64 CSR": torch.int64}
_WARM_UP_STEPS = {"cpu": 2, "cuda": 5}  # on a GPU, past the recording of the CUDA graph


def _load(data: str, config: Config) -> Part:
    return Partitioner(read_dataset(data, config.data), 1).part(0)


def _contender(name: str, part: Part, settings: Settings) -> Any:
    config = make_config(settings | OURS.get(name, {}))
    world = join(config.runtime)
    pairs = len(part.nodes["user"].indices)
    model = Peer(part, config, world, PEERS[name]) if name in PEERS else Trainer(LocalModel(part, config, world), pairs)
    for step in range(_WARM_UP_STEPS[world.device.type]):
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


def _traffic(part: Part, config: Config, name: str) -> tuple[float, float]:
    """Bytes that a fused step streams through whole tables, and bytes that it gathers along edges."""
    sizes, row = part.sizes(), 4 * config.model.dim
    wire = 0.5 if "bfloat16" in name else 1.0
    # Forward 2 + 2 wire, backward 4 + 5 wire, three sums of 3, and a cast. Loss and Adam take about 20 in all.
    passes = config.model.layers * (15 + 7 * wire + 1.5 * (wire < 1)) + 20
    gathered = config.model.layers * sizes["edges"] * 3 * wire + 8 * config.train.batch_size
    return passes * (sizes["users"] + sizes["items"]) * row, gathered * row


def compare(data: str, settings: Settings, rounds: int) -> str:
    config = make_config(settings)
    world, part = join(config.runtime), _load(data, config)
    peaks = {name: in_a_new_process(_peak, name, part, settings) for name in (*OURS, *PEERS)}
    models, evaluator = (
        {name: _contender(name, part, settings) for name in peaks},
        evaluator_of(part, "test", [20], world),
    )
    steps = 30 if world.device.type == "cuda" else 1

    def train(model: Any, first: int) -> None:
        for step in range(first, first + steps):
            model.step(step)

    def evaluate(model: Any) -> None:
        final = (model.model if isinstance(model, Trainer) else model).embeddings()
        scorer = DotProduct(partial(rows_from_owners, part.nodes["item"], final["item"], world))
        evaluator.score(evaluator.rank(Ranker(scorer, scorer), final["user"][evaluator.users]))

    # Taking turns spreads the machine's changing load evenly over the contenders.
    turns = [
        {name: seconds(partial(train, m, 10 + turn * steps)) / steps for name, m in models.items()}
        for turn in range(rounds)
    ]
    step = {name: median(turn[name] for turn in turns) for name in models}
    bandwidth, rows = _copy_bandwidth(world.device), []
    for name in (*OURS, min(PEERS, key=step.__getitem__)):
        shares = " + ".join(f"{size / step[name] / bandwidth:.0%}" for size in _traffic(part, config, name))
        figures = (
            f"{1e3 * step[name]:.4g}",
            f"{step[name] / step['fused']:.2f}",
            f"{seconds(partial(evaluate, models[name])):.3g}",
        )
        rows.append([name, *figures, peaks[name] // MIB, shares if name.startswith("fused") else ""])
    header = "", "step, ms", "times fused", "evaluation, s", "peak, MiB", "share of copy bandwidth: tables + gathers"
    title = f"{data}, batch {config.train.batch_size:,}; {hardware(world.device)}; copies at {bandwidth / 1e9:.1f} GB/s"
    return f"{title}\n\n{table(header, rows)}"


def profile(data: str, settings: Settings, steps: int = 10) -> str:
    trainer = _contender("fused", _load(data, make_config(settings)), settings | {"runtime.cuda_graph": False})
    with torch.profiler.profile() as profiler:
        for step in range(steps):
            trainer.step(step)
    on_gpu = trainer.model.world.device.type == "cuda"
    costs = {e.key: e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in profiler.key_averages()}
    largest = sorted(costs, key=costs.__getitem__, reverse=True)[:8]
    return table(
        ["operator", "share of a fused step"], ([key, f"{costs[key] / sum(costs.values()):.0%}"] for key in largest)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    stated = parse_assignments(options.set)
    on_gpu = choose_device(make_config(stated).runtime.device).type == "cuda"
    settings = {"data.validation": 0, "train.batch_size": 65_536 if on_gpu else 262_144} | stated
    for data in options.data:
        print(compare(data, settings, options.rounds), flush=True)
        if options.profile:
            print(profile(data, settings), flush=True)


if __name__ == "__main__":
    main()
