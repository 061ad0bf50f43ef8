"""The service under heavy requests, the time of `evaluate`'s baselines, and the memory of a catalogue of long text.

    python -m benchmarks.bounds --out runs/bounds

All data is generated.
"""

import argparse
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import dgl_dgcnhn
from benchmarks.measure import MIB, Peak, hardware, in_a_new_process, seconds, table
from benchmarks.serving import CPU, milliseconds, service, trained
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.recommender.jobs.evaluate import DEFAULT_MINUTES

_AT_ONCE = 24
_WORDS_OF_AN_ITEM = 150


def _log(users: int, items: int, seed: int = 0) -> pa.Table:
    return pa.table(dict(zip(("user", "item"), planted_pairs(users, items, 20 * users, 20, seed), strict=True)))


def _status(port: int, path: str, body: Any = None) -> int:
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        content = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        response.read()
    return response.status


def _beside(port: int, server: psutil.Process, heavy: list[tuple[str, Any]]) -> list[str]:
    """Returns the statuses of the heavy requests, the waits of light ones meanwhile, and the server's peak."""
    health: list[float] = []
    lists: list[float] = []
    resident = []
    with ThreadPoolExecutor(_AT_ONCE) as clients:
        answers = [clients.submit(_status, port, *request) for request in heavy]
        while len(lists) < 100 or not all(answer.done() for answer in answers):
            health.append(seconds(lambda: _status(port, "/health")))
            lists.append(seconds(lambda: _status(port, "/recommend?user=1")))
            resident.append(server.memory_info().rss)
            time.sleep(0.01)
    statuses = ", ".join(f"{count} x {status}" for status, count in Counter(x.result() for x in answers).items())
    return [
        statuses,
        milliseconds(health),
        milliseconds(lists),
        f"{1000 * max(lists):.0f}",
        f"{max(resident) / MIB:,.0f}",
    ]


def under_load(out: Path, size: int) -> str:
    """User -1 has half of the items."""
    everything = pa.table({"user": np.full(size // 2, -1, np.int32), "item": np.arange(size // 2, dtype=np.int32)})
    run = trained(pa.concat_tables([_log(size, size), everything]), out, {"blend.neighbours": 10})
    users = list(range(min(size, 1000)))
    loads: dict[str, list[tuple[str, Any]]] = {
        "nothing": [],
        f"{_AT_ONCE} POSTs of 1,000 lists of 100, with fresh items": [
            ("/recommend", {"users": users, "k": 100, "histories": dict.fromkeys(users, users[:10])})
        ]
        * _AT_ONCE,
        f"1,000 items explained, for a user of {size // 2:,}": [("/recommend?user=-1&k=1000&explain=true", None)] * 4,
    }
    with service(run) as (port, server):
        rows = [[name, *_beside(port, server, heavy)] for name, heavy in loads.items()]
        with socket.create_connection(("127.0.0.1", port)) as stalled:
            stalled.sendall(b"GET /health HTTP/1.1\r\n")
            patience = seconds(lambda: stalled.recv(1))
    header = ["beside", "its answers", "/health, ms", "a list, ms", "the slowest list, ms", "the server's peak MiB"]
    return f"{table(header, rows)}\nA stalled connection was closed after {patience:.1f} s.\n"


def evaluation(out: Path, size: int) -> str:
    rows = []
    for side in (size // 8, size // 4):
        run = trained(_log(side, side), out / str(side), {})
        start = time.perf_counter()
        results = dgl_dgcnhn.evaluate(run, _log(side, side, seed=1))
        took = time.perf_counter() - start
        names = ", ".join(each["name"] for each in results["baselines"])
        rows.append([f"{side:,}", names, f"{took:.0f}", f"{took / 60 / DEFAULT_MINUTES:.2f}"])
    return table(["`evaluate`: users, and items", "baselines", "seconds", "of the baselines' limit"], rows)


def _peak_of_reading(path: Path, items: int) -> int:
    from sklearn.feature_extraction import text  # noqa: F401  its import is no cost of the catalogue

    log = _log(1000, min(items, 1000))
    peak = Peak(CPU)
    dgl_dgcnhn.inspect(log, settings={"data.item_features": path, "data.split": "random"})
    return peak.bytes()


def catalogue(out: Path, items: int) -> str:
    """Its words follow Zipf's law, as a language's do."""
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(100_000)], object)
    texts = [" ".join(words[(rng.zipf(1.1, _WORDS_OF_AN_ITEM) - 1) % len(words)]) for _ in range(items)]
    rows = pa.table({"item": np.arange(items), "text": texts, "shelf": np.arange(items) % 50})
    out.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(rows, out / "items.csv")
    pq.write_table(rows, out / "items.parquet")
    rows.to_pandas().to_json(out / "items.jsonl", orient="records", lines=True)
    peaks = {path.suffix: in_a_new_process(_peak_of_reading, path, items) for path in sorted(out.glob("items.*"))}
    cells = [[name, f"{peak / MIB:,.0f}", f"{peak / rows.nbytes:.1f}x"] for name, peak in peaks.items()]
    return table([f"a catalogue of {rows.nbytes / MIB:,.0f} MiB of text", "peak MiB", "of its size"], cells)


def main() -> None:
    parts = {"service": under_load, "evaluate": evaluation, "catalogue": lambda out, size: catalogue(out, 3 * size)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--size", type=int, default=40_000, help="the users, and the items, of the served model")
    options = parser.parse_args()
    print(f"{hardware(CPU)}\n")
    for name in options.only:
        print(parts[name](options.out / name, options.size), flush=True)


if __name__ == "__main__":
    main()
