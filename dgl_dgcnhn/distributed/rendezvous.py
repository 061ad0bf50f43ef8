"""How the ranks of one attempt find each other in torchrun's store, which outlives a restart."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache

import psutil
import torch.distributed as dist

from dgl_dgcnhn.store.runs import Job

_POLL_SECONDS = 0.02


def _connect(timeout: timedelta) -> dist.Store:
    return dist.PrefixStore("dgcnhn", next(dist.rendezvous("env://", timeout=timeout))[0])


def _until(condition: Callable[[], bool], timeout: timedelta) -> None:
    end = time.monotonic() + timeout.total_seconds()
    while not condition():
        if time.monotonic() > end:
            raise dist.DistStoreError("Timed out")
        time.sleep(_POLL_SECONDS)


def fresh_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Under a prefix that no earlier attempt used, so it holds no dead rank's address.

    The restart count can't be that prefix, since each agent keeps its own. Rank 0 calls out a random number, and the
    others answer whichever call they see with one of their own. Only a living rank 0 can reply under that.
    """
    store = _connect(timeout)
    own = secrets.token_hex(16)
    if rank == 0:
        store.set("call", own)
        answers = [f"answer/{own}/{other}" for other in range(1, size)]
        _until(lambda: store.check(answers), timeout)
        for answer in answers:
            store.set(f"reply/{store.get(answer).decode()}", own)
        return dist.PrefixStore(own, store)

    def has_reply() -> bool:
        if store.check(["call"]):
            store.set(f"answer/{store.get('call').decode()}/{rank}", own)
        return store.check([f"reply/{own}"])

    _until(has_reply, timeout)
    return dist.PrefixStore(store.get(f"reply/{own}").decode(), store)


@cache
def own_job() -> Job | None:
    """For rank 0 to ask. torchrun's run id won't do: by default it is the same for every job."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        token = _connect(timedelta(minutes=1)).compare_set("job", "", secrets.token_hex(16)).decode()
    else:  # each attempt has a new store, and only the agent lasts
        agent = psutil.Process(os.getppid())
        token = f"{socket.gethostname()}/{agent.pid}/{agent.create_time():.0f}"
    return Job(token, secrets.token_hex(8))
