"""What a training shows of itself: its history, TensorBoard, a callback, and a trace of some steps."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.run_folder import Epoch, TrainingFolder

Callback = Callable[[Epoch], object]

_OF_THE_TRAINING = ("loss", "lr", "seconds")
_OF_THE_RANKS = (
    "compute_seconds", "waiting_seconds", "bytes_sent", "peak_memory_bytes", "slowest_rank", "slowest_compute_seconds"
)  # fmt: skip


@dataclass(frozen=True)
class Watchers:
    callback: Callback | None = None  # gets each epoch's record, on rank 0
    trace: Location | None = None
    debug: bool = False
    steps: int = 5  # that are traced, or that debug mode takes


UNWATCHED = Watchers()


def _scalars(record: Any) -> dict[str, float]:
    scalars = {f"train/{key}": record[key] for key in _OF_THE_TRAINING}
    scalars |= {f"ranks/{key}": record[key] for key in _OF_THE_RANKS if key in record}
    return scalars | {f"validation/{key}": value for key, value in record.get("validation", {}).items()}


class Journal(ExitStack):
    """Passes each epoch on once. Making one is a collective, and so is `add`."""

    def __init__(
        self, run: TrainingFolder | None, world: World, history: Sequence[Epoch], tensorboard: bool,
        callback: Callback | None,
    ) -> None:  # fmt: skip
        """`history` has the epochs from before a resume."""
        super().__init__()
        self._run = run if world.leads else None
        self._world = world
        self._callback = callback if world.leads else None
        self._passed_on = len(history)
        self._board: Any = None
        with world.together():
            if self._run:
                self._run.write_history(history)
            if self._run and tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                folder, self._upload_board = self.enter_context(files.mirrored(self._run.tensorboard))
                self._board = self.enter_context(SummaryWriter(folder, purge_step=len(history) + 1))

    def add(self, history: Sequence[Epoch]) -> None:
        """`history` has all epochs so far."""
        if new := history[self._passed_on :]:
            Leader(self._world).lead(lambda: self._pass_on(history, new))
            self._passed_on = len(history)

    def _pass_on(self, history: Sequence[Epoch], new: Sequence[Epoch]) -> None:
        if self._run:
            self._run.write_history(history, stored=self._passed_on)
        if self._board:
            for record in new:
                for tag, value in _scalars(record).items():
                    self._board.add_scalar(tag, value, record["epoch"])
            self._board.flush()
            self._upload_board()
        for record in new if self._callback else ():
            self._callback(deepcopy(record))  # type: ignore[misc]


def _events_of(profiler: Any, rank: int, host: str) -> list[dict[str, Any]]:
    """Returns a rank's events, with ids that no other rank has, and times that all machines count alike."""
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        trace = json.loads(Path(folder, "trace.json").read_bytes())
    origin = trace.get("baseTimeNanoseconds", 0) / 1000
    processes: dict[Any, int] = {}
    for event in trace["traceEvents"]:
        event["pid"] = processes.setdefault(event.get("pid"), 1000 * rank + len(processes))
        event["ts"] = event.get("ts", 0) + origin
        if "id" in event:
            event["id"] = f"{rank}.{event['id']}"
        if event.get("name") == "process_name":
            event["args"]["name"] = f"rank {rank}{host}"
        elif event.get("name") == "process_sort_index":
            event["args"]["sort_index"] = event["pid"]
    return trace["traceEvents"]


@contextmanager
def tracing(file: Location, world: World) -> Iterator[None]:
    """A collective. Rank 0 writes one trace of all ranks, in Chrome's format."""
    with torch.profiler.profile() as profiler:
        yield
    of_ranks = world.gather(_events_of(profiler, world.rank, f" on {world.hosts[world.rank]}" if world.hosts else ""))
    events = [event for of_a_rank in of_ranks for event in of_a_rank]
    world.from_leader(lambda: files.write_text(file, json.dumps({"traceEvents": events})))
