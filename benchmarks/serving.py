"""Latency in process and over HTTP, memory through reloads, and a catalogue of a million items.

    python -m benchmarks.serving datasets/gowalla --out runs/serving

The small models are trained for one epoch, since their quality doesn't change what an exact list costs.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.request import urlopen

import numpy as np
import psutil
import pyarrow as pa
import torch
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import dgl_dgcnhn
from benchmarks.measure import MIB, Peak, hardware, in_a_new_process, seconds, table
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.embeddings import Embeddings

CPU = torch.device("cpu")
_BRIEF = {"train.epochs": 1, "data.validation": 0, "data.test": 0, "train.attention_gradient": False}
MODELS: dict[str, Settings] = {
    "the paper's, 64 columns": {},
    "a blend, 128 columns": {"model.dim": 128, "model.layers": 6, "blend.neighbours": 10, "blend.popularity": -0.1},
}
_CLIENTS, _RELOADS, _K = 8, 10, 20


def trained(data: Any, out: Path, settings: Settings) -> Path:
    if not (out / "metrics.json").exists():
        dgl_dgcnhn.train(data() if callable(data) else data, out, settings=_BRIEF | settings, resume=out.exists())
    return out


def milliseconds(waits: Any) -> str:
    return "{:.2f} / {:.2f}".format(*1000 * np.quantile(waits, [0.5, 0.99]))


def _of_implicit(run: Path) -> Callable[[int], object]:
    """With the same vectors and histories, but none of a blend's other terms."""
    stored = StoredModel(FinishedRun(run), CPU)
    users, model = stored.users(np.arange(len(stored.ids["user"]))), AlternatingLeastSquares()
    model.user_factors, model.item_factors = (
        users.vectors.numpy(),
        cast(Embeddings, stored.items.embeddings).item_vectors.numpy(),
    )
    liked = csr_matrix(users.hidden, dtype=np.float32)
    return lambda user: model.recommend(user, liked[user], N=_K)


def in_process(run: Path, calls: int) -> list[str]:
    torch.set_num_threads(1)
    peak, start = Peak(CPU), time.perf_counter()
    recommender = dgl_dgcnhn.load(run, "cpu", preload=True)
    cells = [f"{time.perf_counter() - start:.1f}", f"{peak.bytes() / MIB:,.0f}"]
    ids, item = recommender.users.to_pylist(), recommender.items[:1]
    with threadpool_limits(1):
        ways: list[tuple[int, Callable[[int], object]]] = [
            (calls, lambda user: recommender.recommend(ids[user], _K)),
            (calls // 10, lambda user: recommender.recommend(ids[user], _K, exact=True)),
            (calls // 10, _of_implicit(run)),
            (calls // 10, lambda user: recommender.recommend(ids[user], _K, fresh={ids[user]: item})),
            (calls // 10, lambda user: recommender.recommend(ids[user], _K, explain=True)),
        ]
        for count, way in ways:
            users = np.random.default_rng(0).integers(len(ids), size=count + 20).tolist()
            cells.append(milliseconds([seconds(partial(way, user)) for user in users][20:]))
    found, exact = (recommender.recommend(ids[-1000:], _K, exact=x).to_pandas() for x in (False, True))
    return [*cells, f"{len(found.merge(exact, on=['user', 'item'])) / len(exact):.1%}"]


async def _load(port: int, users: list[Any]) -> list[float]:
    """Each client asks again as soon as it has its answer. They are bare sockets, to leave the cores to the server."""
    queue, waits = iter(users), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for user in queue:
            start = time.perf_counter()
            writer.write(f"GET /recommend?user={user}&k={_K} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"A request failed: {head!r}")
            await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            waits.append(time.perf_counter() - start)
        writer.close()

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return waits


async def _taken_up(port: int, version: str) -> float:
    def served() -> str:
        with urlopen(f"http://127.0.0.1:{port}/health") as response:
            return json.load(response)["model"]

    start = time.perf_counter()
    while await asyncio.to_thread(lambda: {served() for _ in range(8)}) != {version}:  # each may reach another worker
        await asyncio.sleep(0.05)
    return time.perf_counter() - start


def _memory(server: psutil.Process) -> int:
    """Returns the bytes of all its processes, with each shared page counted once."""
    return sum(each.memory_full_info().pss for each in (server, *server.children()))


async def _under_load(port: int, server: psutil.Process, live: Path, requests: int, reloads: int) -> list[str]:
    ids, draw = dgl_dgcnhn.load(live).users, np.random.default_rng(0).integers

    def some(count: int) -> list[Any]:
        return ids.take(draw(len(ids), size=count)).to_pylist()

    await _load(port, some(100))
    start, waits = time.perf_counter(), await _load(port, some(requests // 5))
    cells = [f"{len(waits) / (time.perf_counter() - start):,.0f}", milliseconds(waits)]
    resident, delays, waits = [_memory(server)], list[float](), []
    for turn in range(1, reloads + 1):
        version = dgl_dgcnhn.forget(live, ids[turn : turn + 1])  # which makes a new model
        delay, more = await asyncio.gather(_taken_up(port, version), _load(port, some(requests // reloads)))
        await asyncio.sleep(1)  # for the old model to be freed
        resident, delays, waits = [*resident, _memory(server)], [*delays, delay], waits + more
    sizes = (resident[at] / MIB for at in (0, 1, len(resident) // 2, -1))
    return [*cells, milliseconds(waits), f"{max(delays):.1f}", ", ".join(f"{size:,.0f}" for size in sizes)]


@contextmanager
def service(run: Path, workers: int = 1) -> Iterator[tuple[int, psutil.Process]]:
    """Yields its port on loopback, and its process."""
    command = [sys.executable, "-m", "dgl_dgcnhn", "serve", str(run), "--port", "0", "--device", "cpu"]
    command += ["--workers", str(workers)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (found := re.search(r":(\d+); see", line := next(server.stderr or iter(()), ""))):
                raise RuntimeError(f"The server didn't start: {line}")
            yield int(found[1]), psutil.Process(server.pid)
        finally:
            server.terminate()


def over_http(run: Path, live: Path, requests: int, reloads: int, workers: int) -> list[str]:
    files.remove(live)
    dgl_dgcnhn.publish(run, live)
    with service(live, workers) as (port, server):
        return asyncio.run(_under_load(port, server, live, requests, reloads))


def _catalogue(items: int) -> pa.Table:
    return pa.table(dict(zip(("user", "item"), planted_pairs(items // 10, items, 4 * items, 200), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=100_000, help="during the reloads")
    parser.add_argument("--items", type=int, default=1_000_000, help="of the generated catalogue; 0 for none")
    options = parser.parse_args()
    cases = [(name, options.data, settings, options.requests, _RELOADS) for name, settings in MODELS.items()]
    if options.items:
        large = {"model.layers": 3, "blend.neighbours": 10, "blend.count": 50, "train.batch_size": 2**20}
        large |= {"train.epochs": 8, "train.lr": 0.05, "blend.popularity": 0.1}  # type: ignore[dict-item]
        name = f"{options.items:,} items, a blend, 64 columns"
        cases.append((name, partial(_catalogue, options.items), large, options.requests // 10, 2))
    alone, served = [], []
    for number, (name, data, settings, requests, reloads) in enumerate(cases):
        folder = options.out / f"model-{number}"
        run = in_a_new_process(trained, data, folder / "run", settings)
        alone.append([name, *in_a_new_process(in_process, run, max(requests // 20, 500))])
        served += [[name, n, *over_http(run, folder / "live", requests, reloads, n)] for n in (1, 2)]
        print(alone[-1], served[-2:], file=sys.stderr)
    header = [
        "in process: ms, median / p99",
        "load, s",
        "peak MiB",
        "a list",
        "exact",
        "implicit",
        "with a fresh item",
        "explained",
        "of the exact lists",
    ]
    print(f"{hardware(CPU)}\n\n{table(header, alone)}")
    header = [
        "over HTTP",
        "workers",
        "requests a second",
        "ms, median / p99",
        "the same during reloads",
        "slowest take-up, s",
    ]
    print(table([*header, "MiB at first, and after the first, middle and last reload"], served))


if __name__ == "__main__":
    main()
