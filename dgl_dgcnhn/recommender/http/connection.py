"""Closes connections whose client has stalled. Uvicorn itself times only those that are idle after an answer."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

PATIENCE_SECONDS = 10  # to send a whole request, and to take a whole answer


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waiting_since = self.loop.time()
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._check)

    def on_response_complete(self) -> None:
        self._waiting_since = self.loop.time()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        has_a_request = self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)
        if has_a_request and not self.flow.write_paused:  # then it is the client that waits
            self._waiting_since = self.loop.time()
        left = self._waiting_since + PATIENCE_SECONDS - self.loop.time()
        if left > 0:
            self._timer = self.loop.call_later(left, self._check)
        else:
            self.transport.abort()
