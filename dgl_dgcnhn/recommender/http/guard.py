"""What every request passes first: the token, the limit on its size, the clock, and its turn if it is heavy."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dgl_dgcnhn.recommender.http.requests import MOST_BODY_BYTES

MOST_HEAVY_REQUESTS = 16  # the one that is worked on, and those that wait
RETRY_AFTER = {"Retry-After": "1"}


OPEN_PATHS = ("/health", "/openapi.json")  # they tell nothing of any user or item
MOST_QUERY_BYTES = 2**14
MOST_LARGE_BODIES = 32  # in memory at a time, of those that are larger than a query may be
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_TOO_LARGE = f"The body is past the limit of {MOST_BODY_BYTES:,} bytes. Split the request."
_TOO_MANY = f"{MOST_LARGE_BODIES} large requests are in progress, which is the limit. Try again."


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


def refusal(status: int, cause: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": cause.encode(errors="backslashreplace").decode()[:500]}, status, headers)


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, registry: CollectorRegistry) -> None:
        self._app = app
        self._token = token and token.encode(errors="surrogateescape")
        self._large_bodies = 0
        self._requests = Counter("dgcnhn_requests", "Answered requests", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "dgcnhn_request_seconds", "Time to answer", ["route"], registry=registry, buckets=_SECONDS
        )

    def _refused(self, scope: Scope) -> JSONResponse | None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if (
            self._token
            and scope["path"] not in OPEN_PATHS
            and not (scheme.lower() == b"bearer" and secrets.compare_digest(token.strip(), self._token))
        ):
            cause = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            return refusal(401, cause, {"WWW-Authenticate": "Bearer"})
        if len(scope["query_string"]) > MOST_QUERY_BYTES:
            return refusal(414, f"The query is past the limit of {MOST_QUERY_BYTES:,} bytes. Use POST.")
        return refusal(413, _TOO_LARGE) if int(headers.get(b"content-length", 0)) > MOST_BODY_BYTES else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()
        received = 0
        is_large = False
        status = 500

        async def limited() -> Message:
            """A body that comes in chunks states no length."""
            nonlocal received, is_large
            received += len((message := await receive()).get("body", b""))
            if received > MOST_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            if received > MOST_QUERY_BYTES and not is_large:
                if self._large_bodies >= MOST_LARGE_BODIES:
                    raise HTTPException(503, _TOO_MANY, RETRY_AFTER)
                self._large_bodies += 1
                is_large = True
            return message

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await (self._refused(scope) or self._app)(scope, limited, noting)
        finally:
            self._large_bodies -= is_large
            route = getattr(scope.get("route"), "path", "other")  # never a client's own text, which has no bounds
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - start)
