"""Forks the tests' Python processes from one that has imported the libraries, which spares each about 3 seconds.

A new interpreter hands its command line, environment and streams over, passes its signals on, and ends as the fork
does. So this works for any command, also one that a shell script or torchrun starts. A fork with a planted fault
imports the product anew. A test about the start of a process, or about its id, sets ADDRESS to nothing.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

ADDRESS = "WARM_PARENT"
_LIBRARIES = "pandas", "pyarrow.parquet", "scipy.sparse", "numba", "torch.distributed.launcher", "torch._dynamo"
_LIBRARIES += "lightgbm", "dgl_dgcnhn.cli", "dgl_dgcnhn.recommender.jobs.fit", "dgl_dgcnhn.trainer.kernels.cpu"
_READ_AT_THE_START = "NUMBA_", "TRITON_", "LD_PRELOAD", "MALLOC_", "PYTHONUTF8", "PYTHONCOERCECLOCALE"
_PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1


def hand_over():
    """Returns only if this process has to run by itself."""
    command = sys.orig_argv[1 + (sys.orig_argv[1:2] == ["-u"]) :]
    is_plain = command and (command[0] in ("-m", "-c") or not command[0].startswith("-"))
    if not os.environ.get(ADDRESS) or not is_plain or any(name.startswith(_READ_AT_THE_START) for name in os.environ):
        return
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ[ADDRESS])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    order = {"command": command, "environment": dict(os.environ), "folder": os.getcwd(), "path": sys.path}
    order |= {"unbuffered": sys.stdout.write_through, "safe_path": sys.flags.safe_path}
    connection.sendall(json.dumps(order).encode() + b"\n")
    answers = connection.makefile()
    fork = int(answers.readline())
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: _send(fork, number))
    status = int(answers.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _send(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)


def _next_order(listener):
    """Returns in a child, once for each connection. The parent ends when its standard input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        if "dgl" not in sys.modules:
            for name in _LIBRARIES:
                importlib.import_module(name)
            sys.modules["numba.core.registry"].cpu_target.target_context.refresh()  # as loading any kernel does
            gc.freeze()
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _watch(fork, connection):
    """Tells how the fork ended, and kills it if the process that it stands for is killed."""
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % fork)
    if connection in select.select([connection, os.pidfd_open(fork)], [], [])[0]:
        _send(fork, signal.SIGKILL)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def _run(order):
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.stdout.reconfigure(line_buffering=order["unbuffered"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    first, *arguments = order["command"]
    here = {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(os.path.abspath(first)))
    sys.path[:] = [here] * (not order["safe_path"]) + order["path"]
    sys.modules["dgl_dgcnhn.trainer.distributed.joining"]._ATTEMPT = os.urandom(8).hex()  # each process has its own
    for name in [name for name in sys.modules if name.startswith("dgl_dgcnhn") and "PLANT" in os.environ]:
        del sys.modules[name]
    sys.modules["sitecustomize"].plant()
    if first == "-c":
        sys.argv = ["-c", *arguments[1:]]
        exec(arguments[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = order["command"]
        runpy.run_path(first, run_name="__main__")


def _serve(listener):
    connection = _next_order(listener)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        order = json.loads(lines.readline())
    if fork := os.fork():
        _watch(fork, connection)
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    _run(order)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
