"""Times a step on a generated graph, and the link between the ranks. A job's layout is chosen by those rates."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import pyarrow as pa
import torch

from dgl_dgcnhn.common.progress import quietly
from dgl_dgcnhn.data.dataset import Dataset, read_dataset
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.trainer.distributed.leader import each_by_itself
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.doctor_report import Rates
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.layout import ALONE, Workload
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training.layouts import launched_layers, step_columns
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

# The generated graph has about the job's pairs, within these limits.
_FEWEST_PAIRS = 2**9
_MOST_PAIRS = {"cpu": 2**19, "cuda": 2**21}
_MOST_LAYERS = 4
_MOST_COLUMNS = 64
_STEPS = {"cpu": (1, 2), "cuda": (5, 10)}  # before the clock starts, and on the clock
_TURNS = 3
_SMALL_COLLECTIVES = 5  # in a turn
_VALUES_SENT = 2**14, 2**17, 2**20, 2**23  # until a message takes long enough to be timed
_LONG_ENOUGH = 0.02  # seconds

_measured: dict[object, Rates] = {}  # a process that runs many jobs measures once


def mean_seconds(work: Callable[[], object], times: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - start) / times


def seconds_of_a_step(trainer: Trainer) -> float:
    device = trainer.model.world.device
    return [mean_seconds(partial(trainer.step, 0), times, device) for times in _STEPS[device.type]][-1]


def generated(pairs: int) -> Dataset:
    """Returns a graph with Gowalla's degrees, and nothing held out."""
    users, items = planted_pairs(pairs // 28 + 4, pairs // 20 + 8, draws=pairs, tastes=pairs // 24_000 + 1)
    return read_dataset(pa.table({"user": users, "item": items}), DataConfig(validation=0, test=0), Reading())


def _timed_step(config: TrainerConfig, pairs: int, world: World) -> tuple[float, Workload]:
    dataset = generated(pairs)
    part = Partitioner(dataset, 1).part(0)
    trainer = Trainer(LocalModel(part, config, world.alone()), LogSize.of(dataset.summary()))
    return seconds_of_a_step(trainer), Workload(config, part.sizes(), dataset.summary(), ALONE)


def _step_rates(config: TrainerConfig, pairs: int, world: World) -> Rates:
    """A collective: returns the slowest rank's. All work at once, as they will in the job."""
    with world.together(), each_by_itself(world), quietly():
        seconds, load = _timed_step(config, pairs, world)
        # On a tiny graph, a step only takes the time to launch its work, which more ranks don't shorten.
        launching, _ = _timed_step(config.changed({"runtime.cuda_graph": False}), _FEWEST_PAIRS, world)
    seconds, launching = map(max, zip(*world.gather((seconds, launching)), strict=True))
    working = max(seconds - launching, seconds / 10) if world.device.type == "cpu" else seconds
    return Rates(step_columns(load, world.device) / working, launch_seconds=launching / launched_layers(config))


def link_rates(world: World) -> Rates:
    """A collective: times the smallest all-reduce, and an exchange as of halo rows."""

    def slowest(work: Callable[[], object], times: int) -> float:
        work()
        return max(world.gather(median(mean_seconds(work, times, world.device) for _ in range(_TURNS))))

    delay = slowest(partial(world.sum, torch.zeros(1, device=world.device)), _SMALL_COLLECTIVES)
    for values in _VALUES_SENT:
        counts = [values // world.size] * world.size
        sent, received = torch.zeros(2, sum(counts), device=world.device)
        seconds = slowest(partial(world.all_to_all, received, sent, counts, counts), 1)
        if seconds > _LONG_ENOUGH + delay:
            break
    return Rates(bytes_per_second=4 * sum(counts[1:]) / max(seconds - delay, seconds / 2), delay_seconds=delay)


def describe_link(rates: Any) -> str:
    return f"a rank sends {rates.bytes_per_second / 1e9:.3g} GB/s, with a delay of {1e3 * rates.delay_seconds:.3g} ms"


def measure_rates(config: TrainerConfig, size: LogSize, world: World) -> None:
    """A collective: gives the world the rates for a job of that size."""
    world.doing = "measuring the link and a step"
    pairs = min(max(1 << size.pairs.bit_length() - 1, _FEWEST_PAIRS), _MOST_PAIRS[world.device.type])
    settings = {
        "model.layers": min(config.model.layers, _MOST_LAYERS) or 1,
        "model.dim": min(config.model.dim, _MOST_COLUMNS),
        "runtime.kernel": config.runtime.kernel,
        "runtime.cuda_graph": config.runtime.cuda_graph,
    }
    key = pairs, world.backends, world.device.type, *settings.values()
    if not all(world.gather(key in _measured)):
        link = link_rates(world)
        step = _step_rates(TrainerConfig.of(settings), pairs, world)
        _measured[key] = replace(step, bytes_per_second=link.bytes_per_second, delay_seconds=link.delay_seconds)
        log.info(f"Measured the link: {describe_link(link)}.")
    world.rates = _measured[key]
