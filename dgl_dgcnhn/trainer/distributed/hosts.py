"""A job's machines: the routes between them, and how a message names them."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NamedTuple

import psutil

from dgl_dgcnhn.errors import UserError

_MOST_NAMED = 4  # hosts, values or differences in one message


class Route(NamedTuple):
    """The addresses at the two ends of a connection."""

    source: str
    target: str

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.source).is_loopback


def route_to(host: str) -> Route | None:
    """Returns the route that a connection would take, if there is one. Connecting by UDP sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return Route(probe.getsockname()[0], probe.getpeername()[0])
    return None


def interface_of(address: str) -> str | None:
    """Returns the interface under whose name Gloo would listen on that address. It takes an interface's first one."""
    firsts = {
        next((each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)), None): name
        for name, addresses in psutil.net_if_addrs().items()
    }
    return firsts.get(address)


def _first_few(words: Sequence[str], separator: str) -> str:
    more = [f"and {len(words) - _MOST_NAMED} more"] if len(words) > _MOST_NAMED else []
    return separator.join([*words[:_MOST_NAMED], *more])


def named(ranks: Iterable[int], hosts: Sequence[str]) -> str:
    """Returns those ranks' hosts, each with its rank where it has others too. `hosts` has the host of each rank."""
    ranks = set(ranks)
    with_others = {host for rank, host in enumerate(hosts) if rank not in ranks}
    names = (f"{hosts[rank]} (rank {rank})" if hosts[rank] in with_others else hosts[rank] for rank in sorted(ranks))
    return _first_few(list(dict.fromkeys(names)), ", ")


def located(errors: Sequence[UserError | None], hosts: Sequence[str]) -> UserError | None:
    """Returns the first of the ranks' errors, with the hosts that had it. Rank 0's on a single machine needs none."""
    first = next((error for error in errors if error), None)
    if first is None or first.is_located:
        return first
    if len(set(hosts)) > 1 or errors[0] is None:
        ranks = [rank for rank, error in enumerate(errors) if error and error.args == first.args]
        first.args = (f"On {named(ranks, hosts)}: {first}",)
    first.is_located = True
    return first


def check_agreement(facts: Sequence[Mapping[str, Any]], hosts: Sequence[str], way_out: str) -> None:
    """Refuses a job whose ranks have different values of some fact. `facts` has those of each rank."""
    differences = []
    for name in dict.fromkeys(name for of_a_rank in facts for name in of_a_rank):
        ranks_with: dict[str, list[int]] = {}
        for rank, of_a_rank in enumerate(facts):
            ranks_with.setdefault(str(of_a_rank.get(name, "not set")), []).append(rank)
        if len(ranks_with) > 1:
            values = [f"{value} on {named(ranks, hosts)}" for value, ranks in ranks_with.items()]
            differences.append(f"{name} is {_first_few(values, ' but ')}")
    if differences:
        error = UserError(f"The ranks disagree: {_first_few(differences, '; ')}. {way_out}.")
        error.is_located = True
        raise error
