"""How fast a step and the link between ranks are. A time never fails a check, but wrong numbers do."""

from functools import cache
from itertools import count
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.trainer.doctor.check import Bench, Finding, Mismatch, NotApplicable, relative_error, within
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.kernels.choice import launch_as
from dgl_dgcnhn.trainer.layout import ALONE, Workload
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.layouts import step_columns
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.probe import describe_link, generated, link_rates, mean_seconds
from dgl_dgcnhn.trainer.training.trainer import Trainer

PAIRS = 850_000  # that are drawn, for about Gowalla's 810,000 distinct ones
SETTINGS = {"data.validation": 0, "data.test": 0}

_STEPS_IN_A_TURN = {"cpu": 1, "cuda": 10}
_TURNS = 3
_CLEARLY = 0.97  # of a time
_TOLERANCE = 1e-2  # over tens of Adam's steps, which magnify rounding
_VALUES_SENT = 2**23


def _weights(model: LocalModel) -> torch.Tensor:
    return torch.cat(list(model.layer_zero().values()))


@cache
def _generated(pairs: int) -> tuple[Dataset, Part]:
    dataset = generated(pairs)
    return dataset, Partitioner(dataset, 1).part(0)


class _Contender:
    """A training with one more setting, which takes its steps in timed turns."""

    def __init__(self, bench: Bench, dataset: Dataset, part: Part, setting: Settings) -> None:
        self._model = LocalModel(part, bench.config(SETTINGS | setting), bench.world)
        self._start = _weights(self._model)
        self._trainer = Trainer(self._model, LogSize.of(dataset.summary()))
        self._steps = count()
        self.turn()  # compiles the kernels, and on a GPU captures the step

    def turn(self) -> float:
        """Returns the seconds of a step."""
        device = self._model.world.device
        launch_as(self._model.config.runtime, device)
        return mean_seconds(lambda: self._trainer.step(next(self._steps)), _STEPS_IN_A_TURN[device.type], device)

    def change(self) -> torch.Tensor:
        return _weights(self._model) - self._start


def _in_turns(contenders: list[_Contender]) -> list[float]:
    turns = [[each.turn() for each in contenders] for _ in range(_TURNS)]
    return list(map(median, zip(*turns, strict=True)))


def quickest_value(bench: Bench, key: str, values: tuple[Any, ...]) -> Finding:
    """Times a step under each value of a setting of a GPU's launches. The first is the default."""
    bench.require_fused_kernels()
    if bench.device.type != "cuda":
        raise NotApplicable("only a GPU has this choice")
    dataset, part = _generated(PAIRS)
    contenders = [_Contender(bench, dataset, part, {key: value}) for value in values]
    seconds = dict(zip(map(str, values), _in_turns(contenders), strict=True))
    usual, *others = (each.change() for each in contenders)
    errors = {f"{key}={value}": relative_error(x, usual) for value, x in zip(values[1:], others, strict=True)}
    within(_TOLERANCE, errors, "the default")
    best = min(seconds, key=seconds.__getitem__)
    is_clear = seconds[best] < _CLEARLY * seconds[str(values[0])]
    times = ", ".join(f"{1e3 * each:,.2f} ms with {value}" for value, each in seconds.items())
    return Finding(f"{times}; {f'use --set {key}={best}' if is_clear else 'keep the default'}", {"seconds": seconds})


def step_against_stock(bench: Bench) -> Finding:
    bench.require_fused_kernels()
    config = bench.config(SETTINGS)
    dataset, part = _generated(PAIRS)
    ours, theirs = (_Contender(bench, dataset, part, {"runtime.kernel": kernel}) for kernel in ("fused", "stock"))
    fused, stock = _in_turns([ours, theirs])
    agreement = within(_TOLERANCE, {"the weights' change": relative_error(ours.change(), theirs.change())}, "stock")

    of_a_rank = fused
    if bench.device.type == "cpu":  # where a plan counts a core for each rank
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        of_a_rank = median(ours.turn() for _ in range(_TURNS))
        torch.set_num_threads(threads)
    columns = step_columns(Workload(config, part.sizes(), dataset.summary(), ALONE), bench.device)
    return Finding(
        f"{1e3 * fused:,.1f} ms, {stock / fused:.1f} times as fast, on {dataset.train.nnz:,} pairs; {agreement.text}",
        {"fused_seconds": fused, "stock_seconds": stock, "rates": {"columns_per_second": columns / of_a_rank}},
    )


def link(bench: Bench) -> Finding:
    """A collective: times a large exchange, as of halo rows, and the smallest all-reduce."""
    world = bench.world
    device = bench.device
    counts = [_VALUES_SENT // world.size] * world.size
    sent = torch.full((sum(counts),), float(world.rank), device=device)
    received = torch.empty_like(sent)
    world.all_to_all(received, sent, counts, counts)
    senders = torch.arange(world.size, device=device)[:, None]
    intact = bool((received.view(world.size, -1) == senders).all())
    adds_up = world.sum(torch.ones(1, device=device)).item() == world.size
    if not all(world.gather(intact and adds_up)):
        raise Mismatch("the ranks received other values than were sent")

    rates = link_rates(world)
    backend = "NCCL" if dist.Backend.NCCL in world.backends else "Gloo"
    text = f"{describe_link(rates)}, over {backend}"
    if device.type == "cuda" and world.size > torch.cuda.device_count():
        return Finding(f"{text}; the ranks share a GPU, so `plan` doesn't take that")
    return Finding(text, {"rates": {name: rate for name, rate in vars(rates).items() if rate}})
