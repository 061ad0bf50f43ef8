"""torchrun for a job on several machines, as launch/multi_node.sh starts it. It takes torchrun's own arguments."""

import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from ipaddress import ip_address
from typing import NoReturn

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError, RendezvousTimeoutError
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from dgl_dgcnhn.trainer.distributed.hosts import route_to

_USUAL_PORT = 29400
_SILENT_SECONDS = 15  # after that long, the other machines take this one for dead too
_PROBE_SECONDS = 2


def _unreachable(endpoint: str) -> str:
    return (
        f"{socket.gethostname()} can't reach the rendezvous at {endpoint}. Check the network, and that the job still "
        "runs on that machine. If it doesn't, start all machines again with --resume."
    )


def _fail(message: str, status: int = 1) -> NoReturn:
    """It doesn't wait for torchrun's threads, which may be stuck."""
    print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(status)


def _living_ranks() -> list[psutil.Process]:
    living = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_ZOMBIE:
                living.append(child)
    return living


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), _PROBE_SECONDS):
        return True
    return False


def _end_when_cut_off(host: str, port: int, signals: int) -> None:
    """Over a dead link, torchrun waits for its store until TCP gives up, and handles no signal meanwhile.

    While ranks run, their own timeout decides, unless a signal has come. The pipe `signals` has the signals' numbers.
    """
    received = b""
    last_answer = None  # or the last sign of a rank. Before the first, torchrun's own timeout holds
    while True:
        if select.select([signals], [], [], _PROBE_SECONDS)[0]:
            received += os.read(signals, 1)
        ranks = _living_ranks()
        if (ranks and not received) or _answers(host, port):
            last_answer = time.monotonic()
        elif last_answer and time.monotonic() - last_answer > _SILENT_SECONDS:
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.kill()
            _fail(_unreachable(f"{host}:{port}"), 128 + received[0] if received else 1)


def _is_an_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def main() -> None:
    options = torchrun.parse_args(sys.argv[1:])
    try:
        host, port = parse_rendezvous_endpoint(options.rdzv_endpoint, _USUAL_PORT)
        torchrun.parse_min_max_nnodes(options.nnodes)
    except (ValueError, RuntimeError):
        _fail(
            f"NODES={options.nnodes} or RENDEZVOUS={options.rdzv_endpoint} is wrong. Write N or MIN:MAX, and HOST:PORT."
        )
    # With one store for all attempts, only a machine that took part in the first would learn its address.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if route := route_to(host):
        if route.source == route.target:  # torchrun would look that up by the host's name, which may mean 127.0.1.1
            options.rdzv_endpoint = f"localhost:{port}"
        if _is_an_address(host) and not route.is_loopback:  # the machines may not know each other's names
            options.local_addr = options.local_addr or route.source

    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    threading.Thread(target=_end_when_cut_off, args=(host, port, signals), daemon=True).start()
    try:
        torchrun.run(options)
    except ChildFailedError as error:
        sys.exit(str(error))
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except RendezvousTimeoutError:
        _fail(f"Too few machines came to {host}:{port} for NODES={options.nnodes}. Start all of them, with --resume.")
    except RendezvousClosedError:
        _fail(f"The job at {host}:{port} has ended. If it failed, start all machines again with --resume.")
    except RendezvousError:
        _fail(_unreachable(f"{host}:{port}"))


if __name__ == "__main__":
    main()
