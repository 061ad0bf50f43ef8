"""Long work that rank 0 does alone. The others wait for as long as it gives signs of life, and no longer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.distributed.world import World

T = TypeVar("T")
Order = tuple[Any, ...]

_STILL_WORKING: Order = ()


@contextmanager
def _on_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _beside(work: Callable[[threading.Event], object]) -> Iterator[None]:
    """Runs `work` on a thread, with an event that is set when the block ends. It may lose another rank."""
    done = threading.Event()
    failures = []

    def run() -> None:
        try:
            work(done)
        except RuntimeError as error:
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if failures:
        raise failures[0]


def _between_signs_of_life(world: World) -> float:
    return min(world.timeout / 4, 10)


def each_by_itself(world: World) -> AbstractContextManager[None]:
    """A collective, around work without any. A rank that is done waits for as long as the others give signs of life."""

    def beat(done: threading.Event) -> None:
        while not all(world.gather(done.wait(_between_signs_of_life(world)))):
            pass

    return _beside(beat)


class Leader:
    """While the others wait, rank 0 has their cores too."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._own_threads = torch.get_num_threads()
        self._turn = threading.Lock()  # to use the process group

    def lead(self, work: Callable[[], T], obey: Callable[[Order], object] = lambda _: None) -> T:
        """A collective, like `World.from_leader`. Inside `work`, collectives need `ordering`."""
        world = self._world

        def led() -> T:
            try:
                with _beside(self._beat), _on_threads(world.threads_alone):
                    result = work()
            except UserError:
                world.gather(None)
                raise
            world.gather(None)
            return result

        while not world.leads and (order := world.gather(None)[0]) is not None:
            if order != _STILL_WORKING:
                obey(order)
        return world.from_leader(led)

    @contextmanager
    def ordering(self, order: Order) -> Iterator[None]:
        """The other ranks obey the order while rank 0 runs the block."""
        with self._turn, _on_threads(self._own_threads):
            self._world.gather(order)
            yield

    def _beat(self, done: threading.Event) -> None:
        while self._world.size > 1 and not done.wait(_between_signs_of_life(self._world)):
            with self._turn:
                if not done.is_set():
                    self._world.gather(_STILL_WORKING)
