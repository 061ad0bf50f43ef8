"""Work that may run out of memory on any rank, after which all ranks go on with other work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch.distributed as dist

from dgl_dgcnhn.errors import OutOfMemory, explaining_memory
from dgl_dgcnhn.trainer.distributed import groups
from dgl_dgcnhn.trainer.distributed.joining import has_timed_out
from dgl_dgcnhn.trainer.distributed.world import World

T = TypeVar("T")

_FAILURE = "failure"  # the key of the first rank's message
_SECONDS_BETWEEN_LOOKS = 1


@contextmanager
def _aborted_on_a_failure(store: dist.Store) -> Iterator[None]:
    """A rank that waits in a kernel of NCCL doesn't notice that another has closed its connections."""
    done = threading.Event()
    turn = threading.Lock()  # so that no later group is aborted

    def watch() -> None:
        with suppress(RuntimeError):  # the store is gone, which the main thread finds by itself
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                if store.check([_FAILURE]):
                    with turn:
                        return None if done.is_set() else groups.abort_all()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with turn:
            done.set()


def surviving_memory(world: World, work: Callable[[], T]) -> T:
    """A collective. If `work` runs out of memory on any rank, all raise `OutOfMemory`, and the world stays usable.

    The others may be inside a collective by then. So that rank closes its groups, which fails them, and all form new
    ones. Nothing that `work` leaves behind may refer to a group.
    """
    if world.rendezvous is None:
        with explaining_memory():
            return work()
    store = world.rendezvous.new_prefix()
    try:
        with _aborted_on_a_failure(store), explaining_memory():
            result = work()
            world.gather(None)  # nobody leaves before all have got through
            return result
    except OutOfMemory as error:
        store.compare_set(_FAILURE, "", str(error) if error.is_located else f"On {world.hosts[world.rank]}: {error}")
    except Exception as error:
        if has_timed_out(error) or not store.check([_FAILURE]):
            raise
    groups.abort_all()
    world.group = None
    groups.drop_all()
    world.group = groups.group_of_all(world.rendezvous, world.timeout, world.backends)
    failure = OutOfMemory(store.get(_FAILURE).decode())
    failure.is_located = True
    raise failure
