"""Reading, partitioning, time by stage, memory and traffic: on a real log, or on generated graphs.

python -m benchmarks.scale --out SCRATCH (--log FILE.parquet | --variants | --nodes N)
"""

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

from benchmarks.measure import MIB, Peak, hardware, in_a_new_process, table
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
JOBS: list[Job] = [(1, 1, []), (2, 1, []), (2, 2, [SHARDED]), (4, 1, []), (4, 4, [SHARDED])]
SMALL_BATCH = "train.batch_size=262144"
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


def _copy(folder: Path, log: Path, one_user_in: int) -> None:
    events = pq.read_table(log)
    users = events["user"].dictionary_encode().combine_chunks().indices.to_numpy()
    folder.mkdir(parents=True)
    pq.write_table(events.filter(users % one_user_in == 0), folder / "events.parquet")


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

    def __init__(self, folder: Path, nodes: int = 0, log: Path | None = None, one_user_in: int = 1) -> None:
        """Of a generated graph of that many nodes, or of a share of the users of a log with a column `user`."""
        self.folder = folder / (f"{log.stem}-{one_user_in}" if log else str(nodes))
        if not self.folder.exists():
            in_a_new_process(*((_copy, self.folder, log, one_user_in) if log else (_generate, self.folder, nodes)))

    def partition(self, parts: int, method: str) -> tuple[Path, Manifest, list[float]]:
        out = self.folder / f"{method}-{parts}"
        if not out.exists():
            cost = in_a_new_process(_partition, self.folder / "events.parquet", parts, method, out)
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

    def job(self, ranks: int, parts: int, settings: list[str], steps: int = 2) -> dict[str, Any]:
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
            command += [each for each in settings if not each.startswith("data.")]
            if RANKER in settings:
                command.append(f"ranker.trees={_trees()}")
            result.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return json.loads(result.read_text())


def _partition_table(bench: Bench) -> str:
    rows = []
    for parts, method in ((1, "balanced"), (2, "metis"), (4, "metis"), (4, "balanced")):
        _, manifest, (seconds, peak) = bench.partition(parts, method)
        total = sum(map(Counter, manifest.parts), Counter[str]())
        halo = (total["halo_users"] + total["halo_items"]) / (total["users"] + total["items"])
        rows.append(
            [
                parts,
                method,
                f"{seconds:.0f}",
                f"{peak / 2**30:.2f}",
                f"{2 * total['cut'] / total['edges']:.0%}",
                f"{halo:.2f}",
            ]
        )
    return table(["parts", "method", "seconds", "peak, GiB", "cut", "halo rows per owned row"], rows)


def _job_table(bench: Bench, jobs: list[Job]) -> str:
    rows = []
    for ranks, parts, settings in jobs:
        job = bench.job(ranks, parts, [SMALL_BATCH, *settings])
        others = " ".join(each for each in settings if each != SHARDED)
        memory = f"{job['peak'] // MIB:,}", f"{job['estimate'] / job['peak'] - 1:+.0%}"
        sent = (
            (f"{job['sent'] / MIB:,.0f}", f"{job['sent_estimate'] / job['sent'] - 1:+.0%}") if ranks > 1 else ("", "")
        )
        rows.append([job["layout"], others, f"{job['step']:.2f}", *memory, *sent])
    error = "estimate's error"
    return table(["layout", "settings", "step, s", "peak, MiB", error, "sent, MiB", error], rows)


def _stage_table(jobs: dict[str, dict[str, Any]]) -> str:
    """Each stage has its seconds, and the peak of the largest whole process in GiB."""
    stages = list(dict.fromkeys(stage for job in jobs.values() for stage in job["stages"]))
    rows = []
    for name, job in jobs.items():
        costs = job["stages"] | {"steps": (job["step"], job["stages"]["steps"][1])}
        cells = (f"{costs[x][0]:.1f}; {costs[x][1] / 2**30:.1f}" if x in costs else "" for x in stages)
        rows.append([name, *cells, f"{job['estimate'] / job['peak'] - 1:+.0%}", f"{job['sent'] / MIB:,.0f}"])
    return table(["", *stages, "the memory estimate's error", "sent in a step, MiB"], rows)


def _of_a_log(folder: Path, log: Path) -> None:
    whole, tenth = (Bench(folder, log=log, one_user_in=share) for share in (1, 10))
    print(f"{log.name}; {hardware(CPU)}\n\n{_partition_table(whole)}", flush=True)
    jobs = {(job := whole.job(*each))["layout"]: job for each in JOBS}
    alone = jobs["one rank"]
    small = tenth.job(1, 1, [f"model.layers={alone['layers']}"])
    print(f"{alone['layers']} layers\n\n{_stage_table(jobs | {'a tenth of the users': small})}")
    reading = (bench.partition(1, "balanced")[2][0] for bench in (whole, tenth))
    growth = {name: alone[name] / small[name] for name in ("step", "peak")} | {"reading": next(reading) / next(reading)}
    print("From a tenth to all:", ", ".join(f"{name} {factor:.1f} times" for name, factor in growth.items()))


def _small_tables(bench: Bench) -> str:
    variants = _job_table(bench, [(1, 1, settings) for settings in [[], *VARIANTS]])
    others = _job_table(bench, [*WITH_SIGNALS, *AROUND_THE_GRAPH])
    return f"{variants}\nWith more than the graph:\n\n{others}"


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a scratch folder with 5 GB for each million nodes")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--log", type=Path, help="its partitions, and short jobs on 1, 2 and 4 ranks")
    what.add_argument("--variants", action="store_true", help="the memory of other settings, on 100,000 nodes")
    what.add_argument("--nodes", type=int, help="a whole epoch on 2 column ranks, stage by stage")
    options = parser.parse_args()
    if options.log:
        _of_a_log(options.out, options.log)
    else:
        print(_stages(Bench(options.out, options.nodes)) if options.nodes else _small_tables(Bench(options.out, 10**5)))


if __name__ == "__main__":
    main()
