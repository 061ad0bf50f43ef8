"""One `serve` command."""

import gc
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.http.live import Beside, Live

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "DGCNHN_TOKEN"
_SECONDS_TO_FINISH = 25  # less than the 30 that Kubernetes allows after SIGTERM
# A light request gives up the interpreter hundreds of times, and each time waits this long for a heavy one.
_SECONDS_OF_A_TURN = 1e-4


def _bound(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"On {host}, other machines could read any user's list. Set a bearer token in {TOKEN_VARIABLE}, "
                "or pass --no-auth."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Can't listen on {host}:{port}: {first_line(error)}. Choose another --port or --host."
        ) from None
    return listener


def serve(run: Path, host: str, port: int, no_auth: bool, device: str, threads: int, beside: Beside) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "httptools", "prometheus_client"))):
        raise UserError("`serve` needs the serve extra. Install dgl-dgcnhn[serve].")
    import uvicorn

    from dgl_dgcnhn.http.app import make_app
    from dgl_dgcnhn.http.connection import Connection

    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    with _bound(host, port, no_auth or token is not None) as listener:
        torch.set_num_threads(threads)
        threadpool_limits(threads, "blas")
        live = Live(run, device, beside)
        stop = threading.Event()
        gc.freeze()  # the libraries' objects, so that a collection doesn't hold up requests
        sys.setswitchinterval(_SECONDS_OF_A_TURN)
        for name in ("recommend", "data.joins"):  # or each client's unknown ids would fill the log
            logging.getLogger(f"dgl_dgcnhn.{name}").setLevel(logging.ERROR)
        config = uvicorn.Config(
            make_app(live, token),
            http=Connection,
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        (watcher := threading.Thread(target=live.watch, args=[stop])).start()
        server = uvicorn.Server(config)
        for ending in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again once it is done, which is no failure
            signal.signal(ending, server.handle_exit)
        try:
            listener.listen(config.backlog)
            name = f"[{host}]" if ":" in host else host
            log.info(
                f"Serving model {live.model.version} on http://{name}:{listener.getsockname()[1]}; see /openapi.json."
            )
            server.run([listener])
        finally:
            stop.set()
            watcher.join()
