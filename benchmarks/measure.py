"""Clocks, memory gauges and tables that the benchmarks share. Resident memory is read from Linux's /proc."""

import gc
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

import dgl_dgcnhn
from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.trainer.distributed.devices import usable_cores

MIB = 2**20
HELD: Settings = {"train.attention_gradient": False}
NARROW: Settings = {"runtime.precision": "bfloat16"}
STOCK: Settings = {"runtime.kernel": "stock"}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else 'CPU'}, {usable_cores()} cores, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def in_turns(work: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds. Taking turns spreads the machine's changing load evenly over the contenders."""
    turns = [{name: seconds(each) for name, each in work.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in work}


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


class Peak:
    """The most memory in use since this was made, above what was in use then."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()
        self.on_gpu = device.type == "cuda"
        release_free_pages()  # or memory that was freed earlier would hide as much new use
        self.forget()
        self.idle = torch.cuda.memory_allocated() if self.on_gpu else _status("VmRSS")

    def forget(self) -> None:
        """The peak so far."""
        torch.cuda.reset_peak_memory_stats() if self.on_gpu else Path("/proc/self/clear_refs").write_text("5")

    def bytes(self) -> int:
        return (torch.cuda.max_memory_allocated() if self.on_gpu else _status("VmHWM")) - self.idle


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _train(data: str | Path, settings: Settings) -> int:
    with tempfile.TemporaryDirectory(dir=".") as out:
        dgl_dgcnhn.train(data, out, settings=settings)
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else _status("VmHWM")


def peak_of_a_training(data: str | Path, settings: Settings) -> int:
    """Of a whole process, libraries included, from reading the data to storing the model."""
    return in_a_new_process(_train, data, settings)


def figure(value: float) -> str:
    return f"{value:.4f}".removeprefix("0")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    """Returns what an earlier call measured, so that the same command continues."""
    if not path.exists():
        result = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())
