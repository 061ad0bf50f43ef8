"""How the ranks of one attempt find each other in a store, and talk there until they have a process group."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.distributed.hosts import located

_POLL_SECONDS = 0.005
_USUAL_PORT = "29500"  # torchrun's


def _number(variable: str, default: int, lowest: int, highest: int) -> int:
    text = os.environ.get(variable, str(default)).strip()
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise UserError(f"{variable} is {text!r}. Set it to a whole number from {lowest} to {highest}.")
    return int(text)


def launched_as() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks."""
    size = _number("WORLD_SIZE", 1, 1, 2**15)
    if size == 1:
        return 0, 1
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    for variable in ("RANK", "MASTER_ADDR"):
        if not os.environ.get(variable):
            raise UserError(f"WORLD_SIZE is {size}, but {variable} is not set. Set it, or start the job with torchrun.")
    return _number("RANK", 0, 0, size - 1), size


def _connect(timeout: timedelta) -> dist.Store:
    if dist.is_initialized():
        return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    os.environ.setdefault("MASTER_PORT", _USUAL_PORT)
    port = _number("MASTER_PORT", 0, 1, 65535)
    try:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    except dist.DistNetworkError as error:
        if "address already in use" in str(error).lower():
            raise UserError(f"Another program has port {port}. Give every rank a free one in MASTER_PORT.") from None
        raise UserError(
            f"Rank 0 doesn't answer at {os.environ['MASTER_ADDR']}, port {port}. "
            "Check that it runs, and that MASTER_ADDR and MASTER_PORT lead to it from this machine."
        ) from None


class Rendezvous:
    """Making one is a collective, and so is `gather`."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = launched_as()
        self.hosts: list[str] = []  # by rank, from the first `gather` on
        self._timeout = timeout
        self._turns = count()
        self.store = self._fresh(dist.PrefixStore("dgcnhn", _connect(timedelta(seconds=timeout))))

    def _until(self, condition: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not condition():
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise dist.DistStoreError("Timed out")
            time.sleep(min(_POLL_SECONDS + waited / 10, 0.2))

    def _fresh(self, store: dist.Store) -> dist.Store:
        """Returns the store under a prefix that no earlier attempt used, so that it holds no dead rank's address.

        The restart count can't be that prefix, since each agent keeps its own. Rank 0 calls out a random number, and
        the others answer whichever call they see with one of their own. Only a living rank 0 can reply under that.
        """
        own = secrets.token_hex(16)
        if self.rank == 0:
            store.set("call", own)
            answers = [f"answer/{own}/{other}" for other in range(1, self.size)]
            self._until(lambda: store.check(answers))
            for answer in answers:
                store.set(f"reply/{store.get(answer).decode()}", own)
            return dist.PrefixStore(own, store)

        def has_reply() -> bool:
            if store.check(["call"]):
                store.set(f"answer/{store.get('call').decode()}/{self.rank}", own)
            return store.check([f"reply/{own}"])

        self._until(has_reply)
        return dist.PrefixStore(store.get(f"reply/{own}").decode(), store)

    def new_prefix(self) -> dist.Store:
        """Returns a part of the store that is still empty. Every rank must ask for one at the same point."""
        return dist.PrefixStore(f"turn-{next(self._turns)}", self.store)

    def gather(self, find: Callable[[], Any]) -> list[Any]:
        """Returns every rank's result of `find`, which JSON must hold. A `UserError` on any rank is raised on all."""
        own: dict[str, Any] = {"host": socket.gethostname()}
        try:
            own["value"] = find()
        except UserError as error:
            own["error"] = str(error)
        store = self.new_prefix()
        store.set(f"from/{self.rank}", json.dumps(own))
        keys = [f"from/{rank}" for rank in range(self.size)]
        self._until(lambda: store.check(keys))
        answers = [json.loads(text) for text in store.multi_get(keys)]
        store.set(f"read/{self.rank}", "")
        if self.rank == 0:  # the store may end with it
            self._until(lambda: store.check([f"read/{rank}" for rank in range(self.size)]))
        self.hosts = [answer["host"] for answer in answers]
        if failure := located([UserError(each["error"]) if "error" in each else None for each in answers], self.hosts):
            raise failure
        return [answer["value"] for answer in answers]
