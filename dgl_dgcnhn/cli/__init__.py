"""The `dgcnhn` command line, and how it ends."""

import gc
import io
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from importlib.metadata import version
from pathlib import Path

from cyclopts import App, CycloptsError, Group, Parameter

from dgl_dgcnhn.cli import asking, commands
from dgl_dgcnhn.common.progress import logging_to_stderr
from dgl_dgcnhn.errors import LostRank, OutOfMemory, UserError, explaining_memory, first_line
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import local_path

_OF_SEVERAL_RANKS = ("train", "fit", "update")
_COMMANDS: dict[str, tuple[Callable[..., int | None], ...]] = {
    "Train the graph model": (commands.partition, commands.train, commands.plan, commands.tune, commands.scripts),
    "Find the best lists for a log": (commands.fit, commands.evaluate, commands.report),
    "Get lists": (
        asking.recommend,
        asking.similar,
        asking.together,
        asking.audience,
        asking.score,
        asking.export,
    ),
    "Run a service": (asking.serve, commands.publish, commands.update, commands.rollback, commands.forget),
    "Data and machines": (commands.inspect, commands.split, commands.download, commands.doctor),
}


def _refuse_urls(value: object) -> None:
    """Checks every local path in a command's arguments, which are also lists and groups of options."""
    if isinstance(value, Path):
        local_path(value)
    for each in vars(value).values() if is_dataclass(value) else value if isinstance(value, list) else ():
        _refuse_urls(each)


def _run(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    app = App(
        name="dgcnhn",
        help="Train DGCN-HN, a deep graph recommender, and recommend with it.",
        version=lambda: f"{version('dgl-dgcnhn')} (format version {files.FORMAT_VERSION})",
        help_format="plaintext",
        # An id is text, even one that reads as JSON. Of an option that is given twice, the later counts.
        default_parameter=Parameter(
            negative_bool=(), negative_iterable=(), json_list=False, json_dict=False, allow_repeating=True
        ),
    )
    for turn, (title, of_the_group) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=turn)
        for place, command in enumerate(of_the_group):
            app.command(command, group=group, sort_key=place)
    if not arguments:
        raise UserError("A command is required. See `dgcnhn --help`.")
    try:
        command, bound, _ = app.parse_args(list(arguments), print_error=False, exit_on_error=False)
    except CycloptsError as error:
        if isinstance(error.__cause__, UserError):  # of a path, which may hold what is not to be shown
            raise error.__cause__ from None
        way_out = " ".join(["dgcnhn", *(error.command_chain or ()), "--help"])
        raise UserError(f"{str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'} See `{way_out}`.") from None
    _refuse_urls(list(bound.arguments.values()))
    return command(*bound.args, **bound.kwargs) or 0


def _tell_torchrun(line: str) -> None:
    """Its summary repeats what this file holds, after a long traceback of its own."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        report = {"message": {"message": line, "extraInfo": {"timestamp": str(int(time.time()))}}}
        with suppress(UserError):
            files.write_text(Path(path), json.dumps(report))


def _fail(message: str, status: int = 1, is_located: bool = False) -> int:
    """Prints the error. In a job of several machines, it names this one unless it `is_located`."""
    ranks = os.environ.get("WORLD_SIZE", "1")
    if not is_located and ranks != os.environ.get("LOCAL_WORLD_SIZE", "1"):
        message = f"On {socket.gethostname()}: {message}"
    _tell_torchrun(line := f"Error: {' '.join(message.splitlines())}")
    print(line.encode(errors="backslashreplace").decode(), file=sys.stderr)
    return status


def _fail_on_input(error: UserError, arguments: Sequence[str]) -> int:
    """Where ranks fail alike, the first says why and exits, and torchrun ends the others before they repeat it."""
    is_own = isinstance(error, LostRank | OutOfMemory) and not error.is_located
    speaks_first = is_own or os.environ.get("LOCAL_RANK", "0") == "0"
    if speaks_first:
        _fail(str(error), is_located=error.is_located)
    if "WORLD_SIZE" in os.environ and set(arguments[:1]) & set(_OF_SEVERAL_RANKS):
        from dgl_dgcnhn.trainer.distributed.joining import excuse

        excuse(error)
    if not speaks_first:
        _tell_torchrun(f"Error: {error}")
        time.sleep(10)
        _fail(str(error), is_located=error.is_located)
    return 1


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours, and would spend a quarter of its start on scanning torch's objects
        gc.set_threshold(100_000)
        arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # ids are UTF-8 in any locale
    try:
        with logging_to_stderr(logging.INFO if commands.leads() else logging.ERROR), explaining_memory():
            status = _run(arguments)
            sys.stdout.flush()
    except UserError as error:
        return _fail_on_input(error, arguments)
    except UnicodeEncodeError as error:
        return _fail(f"{error.object!a} is not text in this locale. Rename it, or set PYTHONUTF8=1.")
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error}. Check the path, its permissions and the free space.")
    except Exception as error:
        _tell_torchrun(f"{type(error).__name__}: {first_line(error)}")
        raise
    return status
