"""Times a step on two hosts whose link is slowed until sending takes as long as computing, with and without overlap.

    python -m benchmarks.overlap DATA

The hosts are network namespaces of this machine, with one thread each. It needs root and iproute2.
"""

import argparse
import itertools
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from benchmarks.measure import MIB, hardware, in_turns, table
from benchmarks.ranks import sources_by_layout
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.layout import ALONE
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.source import Source
from dgl_dgcnhn.trainer.training.trainer import Trainer

_STEPS_IN_A_TURN = 2
_PAYLOAD = 1448 / 1514  # of a packet


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Yields their namespaces. Each has an eth0, with the address 10.77.0.1 or 10.77.0.2."""
    names = [f"dgcnhn-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as made:
        for name in names:
            _run(f"ip netns add {name}")
            made.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            _run(f"ip -n {name} address add 10.77.0.{number}/24 dev eth0")
            for interface in ("lo", "eth0"):
                _run(f"ip -n {name} link set {interface} up")
        yield names


@contextmanager
def link_of(bytes_per_second: float) -> Iterator[None]:
    _run(f"tc qdisc add dev eth0 root tbf rate {int(bytes_per_second / _PAYLOAD)}bps burst 128kb limit 16mb")
    try:
        yield
    finally:
        _run("tc qdisc delete dev eth0 root")


def _waited_for(world: World, work: Any, result: torch.Tensor, bytes_sent: float) -> Any:
    work.wait()
    return lambda: result


class _Contender:
    def __init__(self, source: Source, config: Config, world: World, overlaps: bool) -> None:
        self.model = LocalModel(source.part, config, world, source.layout)
        self._trainer = Trainer(self.model, LogSize.of(source.summary))
        self._steps = itertools.count()
        self._overlaps = overlaps

    def turn(self) -> None:
        with nullcontext() if self._overlaps else mock.patch.object(World, "_pending", _waited_for):
            for number in itertools.islice(self._steps, _STEPS_IN_A_TURN):
                self._trainer.step(number)
        self.model.world.sum(torch.zeros(1))


def compare(source: Source, config: Config, world: World, rounds: int) -> list[str]:
    waiting, overlapping = contenders = [_Contender(source, config, world, overlaps) for overlaps in (False, True)]
    laps = []
    for _ in range(3):
        waiting.turn()
        world.meter.start(world.device)
        overlapping.turn()
        laps.append(world.meter.stop())
    computing = max(world.gather(min(lap.seconds - lap.waiting_seconds for lap in laps)))
    sent = max(world.gather(laps[-1].bytes_sent))
    with link_of(sent / computing):
        took = in_turns({"waiting": waiting.turn, "overlapping": overlapping.turn}, rounds)
    weights = [torch.cat(list(each.model.layer_zero().values())) for each in contenders]
    steps = (f"{1e3 * seconds / _STEPS_IN_A_TURN:.0f}" for seconds in (computing, *took.values()))
    share = took["overlapping"] / took["waiting"]
    is_same = all(world.gather(torch.equal(*weights)))
    return [str(source.layout), f"{sent / _STEPS_IN_A_TURN / MIB:.1f}", *steps, f"{share:.0%}", str(is_same)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1"}
        with two_hosts() as hosts:
            commands = [["ip", "netns", "exec", host, *sys.orig_argv] for host in hosts]
            ranks = [subprocess.Popen(command, env=job | {"RANK": str(rank)}) for rank, command in enumerate(commands)]
            sys.exit(max([rank.wait() for rank in ranks]))
    settings = {"runtime.device": "cpu", "runtime.threads": 1, "data.validation": 0} | parse_assignments(options.set)
    config = make_config(settings)
    with joined(config.runtime) as world:
        sources = sources_by_layout(options.data, settings, world)
        rows = [compare(source, config, world, options.rounds) for layout, source in sources.items() if layout != ALONE]
    if world.leads:
        header = "", "sent, MiB", "computing, ms", "without overlap, ms", "with it, ms", "share", "the same weights"
        print(f"{options.data}; {hardware(world.device)}\n", table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
