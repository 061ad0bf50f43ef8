"""One `serve` command."""

import asyncio
import gc
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from threadpoolctl import threadpool_limits
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.recommender.http.live import Live
from dgl_dgcnhn.recommender.http.side_files import Beside
from dgl_dgcnhn.recommender.http.workers import OF_SEVERAL_PROCESSES, run_workers

PATIENCE_SECONDS = 10  # to send a whole request, and to take a whole answer


log = logging.getLogger(__name__)

TOKEN_VARIABLE = "DGCNHN_TOKEN"
_BACKLOG = 2048
_SECONDS_TO_FINISH = 25  # less than the 30 that Kubernetes allows after SIGTERM
# A light request gives up the interpreter hundreds of times, and each time waits this long for a heavy one.
_SECONDS_OF_A_TURN = 1e-4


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


@contextmanager
def _taking(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Can't listen on {host}:{port}: {first_line(error)}. Choose another --port or --host."
        ) from None


def _bound(host: str, port: int, may_be_public: bool) -> socket.socket:
    with _taking(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"On {host}, other machines could read any user's list. Set a bearer token in {TOKEN_VARIABLE}, "
                "or pass --no-auth."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def _answer_on(listener: socket.socket, live: Live, token: str | None, parent: int | None = None) -> None:
    """Serves until a signal comes, or the `parent` process is gone."""
    import uvicorn

    from dgl_dgcnhn.recommender.http.app import make_app

    async def watch_the_parent() -> None:
        server.should_exit |= parent not in (None, os.getppid())

    config = uvicorn.Config(
        make_app(live, token),
        http=Connection,
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        callback_notify=watch_the_parent,
        timeout_notify=1,
    )
    server = uvicorn.Server(config)
    for ending in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again once it is done, which is no failure
        signal.signal(ending, server.handle_exit)
    stop = threading.Event()
    watcher = threading.Thread(target=live.watch, args=[stop])
    watcher.start()
    try:
        server.run([listener])
    finally:
        stop.set()
        watcher.join()


def serve(
    run: Path, host: str, port: int, no_auth: bool, device: str, threads: int, workers: int, beside: Beside
) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "httptools", "prometheus_client"))):
        raise UserError("`serve` needs the serve extra. Install dgl-dgcnhn[serve].")
    if workers > 1 and (device == "cuda" or threads > 1):
        raise UserError("Each of several workers has one CPU thread. Leave out --workers, or --device and --threads.")
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    with _bound(host, port, no_auth or token is not None) as listener, TemporaryDirectory(prefix="dgcnhn-") as scratch:
        shared = Path(scratch, "model") if workers > 1 else None
        if shared:
            shared.mkdir()
            os.environ[OF_SEVERAL_PROCESSES] = scratch  # before Prometheus is imported
        from dgl_dgcnhn.recommender.http import app  # noqa: F401  # once for all workers

        torch.set_num_threads(threads)
        threadpool_limits(threads, "blas")
        loaded = [Live(run, "cpu" if shared else device, beside, Path(scratch, "files"), shared)]
        gc.freeze()  # the libraries' objects, so that a collection doesn't hold up requests
        sys.setswitchinterval(_SECONDS_OF_A_TURN)
        for name in (
            "recommender.lists",
            "recommender.model",
            "data.joins",
        ):  # or each client's unknown ids would fill the log
            logging.getLogger(f"dgl_dgcnhn.{name}").setLevel(logging.ERROR)

        address = f"[{host}]" if ":" in host else host, listener.getsockname()[1]
        with _taking(host, port):  # another service may have bound it too, and been quicker
            listener.listen(_BACKLOG)
        log.info("Serving model %s on http://%s:%d; see /openapi.json.", loaded[0].model.version, *address)
        if not shared:
            return _answer_on(listener, loaded.pop(), token)
        parent = os.getpid()

        def work(number: int, is_ready: Callable[[], None]) -> None:
            """All accept from one socket, so no connection waits for a worker that is gone."""
            copies = Path(scratch, f"files-{number}")
            live = loaded.pop() if loaded else None
            if live:
                live.move_to(copies)
            live = live or Live(run, "cpu", beside, copies, shared)
            is_ready()
            _answer_on(listener, live, token, parent)

        run_workers(workers, work, loaded.clear)
