"""The `dgcnhn` command line, and how it ends."""

import logging
import os
import sys
import time
from collections.abc import Sequence

from dgl_dgcnhn.cli import commands
from dgl_dgcnhn.cli.arguments import make_parser
from dgl_dgcnhn.common.progress import logging_to_stderr
from dgl_dgcnhn.errors import UserError

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


def _fail(message: str, status: int = 1) -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Ranks usually fail alike. The first says why and exits, and torchrun then ends this one before it repeats it.
        time.sleep(10)
    print(f"Error: {' '.join(message.splitlines())}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with logging_to_stderr(logging.INFO if commands.leads() else logging.ERROR):
            options = make_parser().parse_args(arguments)
            options.function(options)
            sys.stdout.flush()
    except UserError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error}. Check the path, its permissions and the free space.")
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _LOST_PEER):
            raise
        rank = os.environ.get("RANK")
        print(f"Error: Rank {rank} lost another rank. See why that one ended, then use --resume.", file=sys.stderr)
        return 1
    return 0
