"""Long work that rank 0 does alone. The others wait for as long as it gives signs of life, and no longer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.distributed.world import World

T = TypeVar("T")
Order = tuple[Any, ...]

_STILL_WORKING: Order = ()


class Leader:
    def __init__(self, world: World) -> None:
        self._world = world
        self._turn = threading.Lock()  # to use the process group

    def lead(self, work: Callable[[], T], obey: Callable[[Order], object] = lambda _: None) -> T:
        """A collective, like `World.from_leader`. Inside `work`, collectives need `ordering`."""
        world = self._world

        def led() -> T:
            try:
                with self._beating():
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
        with self._turn:
            self._world.gather(order)
            yield

    @contextmanager
    def _beating(self) -> Iterator[None]:
        done = threading.Event()
        failures = []

        def beat() -> None:
            try:
                while self._world.size > 1 and not done.wait(min(self._world.timeout / 4, 10)):
                    with self._turn:
                        if not done.is_set():
                            self._world.gather(_STILL_WORKING)
            except RuntimeError as error:
                failures.append(error)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        if failures:
            raise failures[0]
