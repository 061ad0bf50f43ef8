"""Reading, partitioning, step time, memory and traffic on a generated graph of a million nodes."""

import argparse
import json
import math
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

from benchmarks.measure import MIB, Peak, hardware, in_a_new_process, peak_of_a_training, table
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments
from dgl_dgcnhn.recommender.search.ranker import Examples, as_text, learn_trees
from dgl_dgcnhn.recommender.settings import make_config, sealed
from dgl_dgcnhn.trainer.partition import partition
from dgl_dgcnhn.trainer.parts import Manifest, read_manifest

CPU = torch.device("cpu")
# Both are ranked against all items, so a small share keeps evaluation short while it still runs every path.
SPLITS = DataConfig(validation=1e-4, test=1e-4)
SHARDED = "runtime.parallel=sharded"
HELD = "train.attention_gradient=false"
Job = tuple[int, int, list[str]]  # ranks, parts, settings
JOBS: list[Job] = [
    (1, 1, []),
    (2, 1, []),
    (2, 2, []),
    (2, 2, [SHARDED]),
    (4, 1, []),
    (4, 2, [SHARDED]),
    (4, 4, [SHARDED]),
    (1, 1, [HELD]),
    (2, 1, [HELD]),
    (2, 2, [SHARDED, HELD]),
    (8, 1, [HELD]),
]
VARIANTS = [
    [HELD],
    ["runtime.recompute=true"],
    ["runtime.precision=bfloat16"],
    ["runtime.kernel=stock"],
    ["model.mixing=learned"],
]
# Times, repeats, weights and features, with the usual shares held out.
SIGNALS = ["data.split=time", "data.weight_column=amount", "blend.repeats=true"]
BLEND = ["blend.neighbours=2", "blend.trend=0.1", "blend.history_half_life=0.3", "blend.profile=0.5"]
WITH_SIGNALS: list[Job] = [(1, 1, BLEND), (1, 1, [HELD, *BLEND]), (2, 2, [SHARDED, HELD, *BLEND])]
# Each with the usual shares held out, and the attention held, so that the steps don't hide what it takes.
BASKETS = "data.basket_column=order"
ATTRIBUTES = "data.user_features=users.parquet"
RANKER = "ranker.candidates=100"
AROUND_THE_GRAPH: list[Job] = [
    (1, 1, [HELD, BASKETS]),
    (1, 1, [HELD, ATTRIBUTES]),
    (1, 1, [HELD, RANKER]),
    (2, 2, [SHARDED, HELD, BASKETS, ATTRIBUTES, RANKER]),
]
_WARM_UP_NODES = 2000


def _generate(folder: Path, nodes: int) -> None:
    users, items = planted_pairs(nodes * 7 // 10, nodes * 3 // 10, draws=22 * nodes, tastes=max(4, nodes // 2000))
    events = pa.table({"user_id": users, "item_id": items})
    folder.mkdir(parents=True)
    pq.write_table(events, folder / "events.parquet")
    pyarrow.csv.write_csv(events, folder / "events.csv")
    rng = np.random.default_rng(0)
    edge_data = {"time": rng.permutation(len(users)), "amount": rng.integers(1, 9, len(users))}
    pq.write_table(pa.table({"user_id": users, "item_id": items, **edge_data}), folder / "signals.parquet")
    words = (20_000 * rng.random((nodes * 3 // 10, 20)) ** 3).astype(int)
    catalogue = {"item": np.arange(len(words)), "title": [" ".join(f"w{word}" for word in title) for title in words]}
    catalogue |= {"category": [f"c{n}" for n in rng.integers(200, size=len(words))]}
    pq.write_table(pa.table(catalogue), folder / "items.parquet")
    orders = 8 * users.astype(np.int64) + rng.integers(8, size=len(users))
    pq.write_table(pa.table({"user_id": users, "item_id": items, "order": orders}), folder / "orders.parquet")
    people: dict[str, np.ndarray] = {"user": np.arange(nodes * 7 // 10)}
    for name, values in (("country", 100), ("segment", 40), ("device", 5)):
        people[name] = np.char.add(name, rng.integers(values, size=nodes * 7 // 10).astype(str))
    pq.write_table(pa.table(people), folder / "users.parquet")


def _trees() -> str:
    """Returns a ranker that has learned noise, which takes as much memory as any other."""
    forms = "", "_standard", "_behind"
    names = ["place", "history", *(name + form for name in ("sum", "embeddings", "popularity") for form in forms)]
    rng = np.random.default_rng(0)
    rows = rng.random((2000, len(names)), np.float32)
    hit = (np.arange(len(rows)) % 20 == 0).astype(np.float32)
    return sealed(as_text(learn_trees(Examples(rows, hit, np.zeros(len(rows)), np.full(100, 20)), names)))


def _partition(file: Path, parts: int, method: str, out: Path) -> tuple[float, int]:
    peak, start = Peak(CPU), time.perf_counter()
    partition(file, parts, out, SPLITS, method)
    return time.perf_counter() - start, peak.idle + peak.bytes()


class Bench:
    """Each measurement is kept in `folder`, so a second call runs only what is missing."""

    def __init__(self, folder: Path, nodes: int) -> None:
        self.folder = folder / str(nodes)
        if not self.folder.exists():
            in_a_new_process(_generate, self.folder, nodes)

    def partition(self, parts: int, method: str, source: str = "parquet") -> tuple[Path, Manifest, list[float]]:
        out = self.folder / f"{method}-{parts}-{source}"
        if not out.exists():
            cost = in_a_new_process(_partition, self.folder / f"events.{source}", parts, method, out)
            out.with_suffix(".json").write_text(json.dumps(cost))
        return out, read_manifest(out), json.loads(out.with_suffix(".json").read_text())

    def with_signals(self, parts: int) -> Path:
        out = self.folder / f"signals-{parts}"
        if not out.exists():
            settings = parse_assignments(SIGNALS) | {"data.item_features": self.folder / "items.parquet"}
            in_a_new_process(partition, self.folder / "signals.parquet", parts, out, make_config(settings).data)
        return out

    def around_the_graph(self, parts: int, settings: list[str]) -> Path:
        out = self.folder / f"around {parts} {' '.join(settings)}"
        if not out.exists():
            data = DataConfig(user_features=str(self.folder / "users.parquet") if ATTRIBUTES in settings else None)
            if BASKETS in settings:
                data = data.model_copy(update={"basket_column": "order"})
            log = self.folder / ("orders.parquet" if BASKETS in settings else "events.parquet")
            in_a_new_process(partition, log, parts, out, data)
        return out

    def parts_for(self, parts: int, settings: list[str]) -> Path:
        if BLEND[0] in settings:
            return self.with_signals(parts)
        if {BASKETS, ATTRIBUTES, RANKER} & set(settings):
            return self.around_the_graph(parts, settings)
        return self.partition(parts, "metis" if parts > 1 else "balanced")[0]

    def job(self, ranks: int, parts: int, settings: list[str], steps: int = 3) -> dict[str, Any]:
        result = self.folder / f"job {ranks} {parts} {' '.join(settings)}.json"
        if not result.exists():
            warm_up = Bench(self.folder.parent, _WARM_UP_NODES).parts_for(parts, settings)
            folder = self.parts_for(parts, settings)
            command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            command += [
                "--nproc-per-node",
                str(ranks),
                "-m",
                "benchmarks.scale_rank",
                str(folder),
                str(warm_up),
                str(steps),
            ]
            command += ["train.batch_size=262144", *(each for each in settings if not each.startswith("data."))]
            if RANKER in settings:
                command.append(f"ranker.trees={_trees()}")
            result.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return json.loads(result.read_text())


def _partition_table(bench: Bench) -> str:
    rows = []
    for parts, method, source in (
        (1, "balanced", "parquet"),
        (1, "balanced", "csv"),
        (4, "balanced", "parquet"),
        (2, "metis", "parquet"),
        (4, "metis", "parquet"),
    ):
        _, manifest, (seconds, peak) = bench.partition(parts, method, source)
        total = sum(map(Counter, manifest.parts), Counter[str]())
        halo = (total["halo_users"] + total["halo_items"]) / (total["users"] + total["items"])
        rows.append(
            [
                source,
                parts,
                method,
                f"{seconds:.0f}",
                f"{peak / 2**30:.2f}",
                f"{2 * total['cut'] / total['edges']:.0%}",
                f"{halo:.2f}",
            ]
        )
    return table(["file", "parts", "method", "seconds", "peak, GiB", "cut", "halo rows per owned row"], rows)


def _job_table(bench: Bench, jobs: list[Job]) -> str:
    rows = []
    for ranks, parts, settings in jobs:
        job, others = bench.job(ranks, parts, settings), " ".join(each for each in settings if each != SHARDED)
        memory = f"{job['peak'] // MIB:,}", f"{job['estimate'] / job['peak'] - 1:+.0%}"
        sent = (
            (f"{job['sent'] / MIB:,.0f}", f"{job['sent_estimate'] / job['sent'] - 1:+.0%}") if ranks > 1 else ("", "")
        )
        rows.append([job["layout"], others, f"{job['step']:.2f}", *memory, *sent])
    error = "estimate's error"
    return table(["layout", "settings", "step, s", "peak, MiB", error, "sent, MiB", error], rows)


def _small_tables(bench: Bench) -> str:
    variants = _job_table(bench, [(1, 1, settings) for settings in [[], *VARIANTS]])
    others = _job_table(bench, [*WITH_SIGNALS, *AROUND_THE_GRAPH])
    return f"A tenth of the nodes and edges:\n\n{variants}\nWith more than the graph:\n\n{others}"


def _stages(bench: Bench) -> str:
    _, manifest, partitioning = bench.partition(1, "balanced")
    steps, summary = 8, manifest.summary
    batch = math.ceil(summary["splits"]["train"] / steps)
    job = bench.job(2, 1, [HELD, f"train.batch_size={batch}", "train.epochs=1"], steps)
    stages = {"reading, splitting and writing one part": partitioning} | job["stages"]
    rows = ([name, f"{seconds:.0f}", f"{peak / 2**30:.1f}"] for name, (seconds, peak) in stages.items())
    return (
        f"{summary['interactions']:,} interactions, {steps} steps of {batch:,}; {hardware(CPU)}\n\n"
        f"{table(['stage', 'seconds', 'peak of a whole process, GiB'], rows)}\n"
        f"A step takes {job['step']:.1f} s, and a rank sends {job['sent'] / MIB:,.0f} MiB in it. The estimates are off "
        f"by {job['estimate'] / job['peak'] - 1:+.0%} on memory and {job['sent_estimate'] / job['sent'] - 1:+.0%} on "
        f"traffic. Test Recall@20: {job['test']['recall@20']:.4f}; most popular: {job['popular']['recall@20']:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, required=True, help="a scratch folder with 5 GB free for each million nodes"
    )
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--stages", action="store_true", help="only a whole epoch on 2 column ranks, stage by stage")
    parser.add_argument("--small", action="store_true", help="only the jobs on a tenth of the nodes")
    options = parser.parse_args()
    if options.small:
        print(_small_tables(Bench(options.out, options.nodes // 10)))
        return
    if options.stages:
        print(_stages(Bench(options.out, options.nodes)))
        return
    large, small = Bench(options.out, options.nodes), Bench(options.out, options.nodes // 10)
    summary = large.partition(1, "balanced")[1].summary
    print(f"{options.nodes:,} nodes, {summary['interactions']:,} interactions; {hardware(CPU)}\n", flush=True)
    print(_partition_table(large), flush=True)
    print(_job_table(large, JOBS), flush=True)
    brief = {f"data.{key}": value for key, value in SPLITS.model_dump(exclude_unset=True).items()}
    brief |= {"train.attention_gradient": False, "train.epochs": 2, "train.eval_every": 1, "train.batch_size": 2**21}
    whole = peak_of_a_training(large.folder / "events.parquet", brief)
    print(f"A whole `train` process on the file, with {HELD}: {whole / 2**30:.2f} GiB\n", flush=True)
    print(_small_tables(small))
    growth = {name: large.job(1, 1, [])[name] / small.job(1, 1, [])[name] for name in ("step", "peak")}
    print(f"Ten times the graph takes {growth['step']:.1f} times the time and {growth['peak']:.1f} times the memory.")


if __name__ == "__main__":
    main()
