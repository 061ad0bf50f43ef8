"""Every user's list, as a folder in which each rank writes the Parquet file of its own users."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from fnmatch import fnmatch
from functools import partial

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.lists.recommender import Recommender
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import locked_name
from dgl_dgcnhn.trainer.distributed.folder import shared_folder
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.settings import RuntimeConfig

_MINUTES_TO_WAIT = 24 * 60  # a rank that is done waits for the slowest; torchrun ends all if one fails


def _check_replaceable(out: Location, force: bool) -> None:
    if out.is_dir() and not all(fnmatch(file.name, "part-*.parquet") for file in out.iterdir()):
        raise UserError(f"{out} holds other files than lists. Choose another --out.")
    if not force and (out.is_file() or (out.exists() and any(out.iterdir()))):
        raise UserError(f"{out} already exists. Choose another --out, or pass --force to replace it.")


def list_in_parts(
    load: Callable[[], Recommender], write: Callable[[Recommender, Iterable[object], Location], None], out: Location,
    runtime: RuntimeConfig, force: bool,
) -> None:  # fmt: skip
    """Every rank calls it. `write` puts the lists of some users into a file."""
    with joined(runtime.model_copy(update={"timeout_minutes": _MINUTES_TO_WAIT})) as world, ExitStack() as held:
        world.from_leader(lambda: held.enter_context(locked_name(out)))
        world.from_leader(lambda: _check_replaceable(out, force))
        with world.together():
            recommender = load()
        world.agree({"the model": recommender.version}, "If one was just published, run the command again")
        first, last = (len(recommender.users) * rank // world.size for rank in (world.rank, world.rank + 1))
        with shared_folder(out, world, partial(files.publish, path=out, replacing=True)) as folder, world.together():
            write(recommender, recommender.users[first:last], folder.staging / f"part-{world.rank:05}.parquet")
