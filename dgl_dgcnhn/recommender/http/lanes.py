"""Light requests are answered at once. Heavy ones take turns on a thread, so that none holds up a light one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.responses import Response

MOST_HEAVY_REQUESTS = 16  # the one that is worked on, and those that wait
RETRY_AFTER = {"Retry-After": "1"}


class Lanes:
    def __init__(self) -> None:
        # One thread, so that the memory in use is that of one request. More would only share the interpreter.
        self._thread = ThreadPoolExecutor(1, "heavy requests")
        self.heavy_requests = 0

    async def answer(self, work: Callable[[], Response], is_light: bool) -> Response:
        if is_light:  # it takes less time than handing it to a thread would
            await asyncio.sleep(0)  # lets the loop read the other sockets, or some clients would wait for two rounds
            return work()
        if self.heavy_requests >= MOST_HEAVY_REQUESTS:
            cause = f"{MOST_HEAVY_REQUESTS} heavy requests are in line, which is the limit. Try again, or ask for less."
            raise HTTPException(503, cause, RETRY_AFTER)
        self.heavy_requests += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        finally:
            self.heavy_requests -= 1
