"""Times a training step in each layout against one rank's, with one thread or one GPU for each rank.

torchrun --nproc-per-node 2 -m benchmarks.ranks DATA
"""

import argparse
import itertools
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import MIB, hardware, in_turns, table
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.layout import ALONE, Layout
from dgl_dgcnhn.trainer.parallel import all_layouts, traffic
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.layouts import step_seconds
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.memory import estimate
from dgl_dgcnhn.trainer.training.source import Source, open_source
from dgl_dgcnhn.trainer.training.trainer import Trainer

_STEPS_IN_A_TURN = 5  # the first turn is not timed, and goes past the recording of a CUDA graph


def sources_by_layout(data: str, settings: Settings, world: World) -> dict[Layout, Source]:
    sources = {}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        scratch = Path(world.gather(folder)[0]) / "parts"
        for layout in (ALONE, *all_layouts(world.size)):
            asked = {"runtime.column_ranks": layout.columns, "runtime.parallel": layout.mode or "auto"}
            sources[layout] = open_source(
                data, make_config(settings | asked), _ranks_of(layout, world), scratch, estimate
            )
    return sources


def _ranks_of(layout: Layout, world: World) -> World:
    return World(world.device) if layout == ALONE else world


def compare(sources: dict[Layout, Source], settings: Settings, world: World, rounds: int) -> str:
    config, numbers = make_config(settings), itertools.count()
    trainers = {
        layout: Trainer(LocalModel(x.part, config, _ranks_of(layout, world), layout), LogSize.of(x.summary))
        for layout, x in sources.items()
    }

    def train(layout: Layout, threads: int = 1) -> None:
        torch.set_num_threads(threads)
        for number in itertools.islice(numbers, _STEPS_IN_A_TURN):
            if world.leads or layout != ALONE:  # the others leave the machine to a single rank
                trainers[layout].step(number)
        world.sum(torch.zeros(1))

    work, threaded = {str(layout): partial(train, layout) for layout in trainers}, f"one rank, {world.size} threads"
    if world.device.type == "cpu":  # the most that these cores give without sending anything
        work[threaded] = partial(train, ALONE, world.size)
    in_turns(work, 1)
    took, notes = in_turns(work, rounds), {}
    alone = step_seconds(sources[ALONE].workload(config), world.device)
    for layout, source in sources.items():
        share = source.workload(config)
        expected, sent = map(max, zip(*world.gather((step_seconds(share, world.device), traffic(share))), strict=True))
        notes[str(layout)] = f"{alone / expected:.2f}", f"{sent / MIB:.1f}"
    rows = [
        [
            name,
            f"{1e3 * seconds / _STEPS_IN_A_TURN:.4g}",
            f"{took[str(ALONE)] / seconds:.2f}",
            *notes.get(name, ("", "")),
        ]
        for name, seconds in took.items()
    ]
    gradient = "exact gradient" if config.train.attention_gradient else "attention held"
    return table([gradient, "step, ms", "times as fast", "by the cost model", "sent, MiB, by the model"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    settings = {"data.validation": 0, "train.batch_size": 262_144} | parse_assignments(options.set)
    with joined(make_config(settings).runtime) as world:
        sources = sources_by_layout(options.data, settings, world)
        tables = [
            compare(sources, settings | {"train.attention_gradient": exact}, world, options.rounds)
            for exact in (True, False)
        ]
    if world.leads:
        print(f"{options.data} on {world.size} ranks; {hardware(world.device)}\n", *tables, sep="\n")


if __name__ == "__main__":
    main()
