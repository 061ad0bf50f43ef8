"""Versioned files that appear whole or not at all, and run no code when they are read."""

import ctypes
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pydantic import TypeAdapter

from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.storage import upgrade

FORMAT_VERSION = 4
VERSION_TAG = {"format_version": str(FORMAT_VERSION)}

Record = TypeVar("Record")
_adapter: Callable[[type], TypeAdapter] = cache(TypeAdapter)


class DamagedFile(UserError):
    pass


def local_path(name: str | Path) -> Path:
    """Returns it as a path. A URL is refused, since it would name a local folder such as `s3:`."""
    if url := re.match(r"([A-Za-z][\w+.:-]+):(?:/+|$)(.*)", str(name)):  # a Path has only one of the two slashes left
        raise UserError(
            f"{url[1]}://{url[2]} is a URL, and only local or mounted paths work. "
            "Name such a path, and copy the files to or from the store yourself."
        )
    return Path(name)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, IndexError, pa.ArrowException) as error:
        problem = f"damaged ({first_line(error)})" if path.exists() else "missing"
        raise DamagedFile(f"{path} is {problem}. Restore it from a copy, or make it again.") from None


def read_now(read: Callable[[], Record]) -> Callable[[], Record]:
    """For a file that may be replaced before it is needed. A fault in it is raised only if it is needed."""
    try:
        content = read()
    except UserError as error:
        kind = type(error)
        message = str(error)

        def fail() -> Record:
            raise kind(message)

        return fail
    return lambda: content


def check_version(path: Path, version: Any) -> None:
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {int(version)}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dgl-dgcnhn."
        )


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def staging_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.partial")


def unfinished_in(folder: Path) -> list[Path]:
    """What writers that were killed left behind."""
    return list(folder.glob(".*.partial"))


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync(path: Path) -> None:
    """Brings a file, or a folder's files, to the disk."""
    for file in path.iterdir() if path.is_dir() else [path]:
        with open(file, "r+b") as handle:
            os.fsync(handle.fileno())
    if path.is_dir():
        _sync_names(path)


def _swap(one: Path, other: Path) -> None:
    """Has two names trade places: in one step on Linux, unless the file system can't."""
    working_folder = -100
    exchange = 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None or rename(working_folder, bytes(one), working_folder, bytes(other), exchange):
        aside = one.with_suffix(".aside.partial")
        remove(aside)
        other.rename(aside)
        one.rename(other)
        aside.rename(one)


def publish(staging: Path, path: Path, replacing: bool = False) -> None:
    """Gives a complete file or folder its name. It reaches the disk first, so a crash tears nothing.

    A folder that holds anything is replaced only if `replacing`.
    """
    path = path.resolve()
    sync(staging)
    if replacing and path.exists():
        _swap(staging, path)
        remove(staging)
    else:
        os.replace(staging, path)
    _sync_names(path.parent)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't write {path}: {first_line(error)}. Free space, or check the permissions.") from None


@contextmanager
def staged(path: Path, replacing: bool = False) -> Iterator[Path]:
    """Where to write a file or folder that becomes `path` only if the block completes."""
    staging = staging_path(path)
    with writing(path):
        staging.parent.mkdir(parents=True, exist_ok=True)
        remove(staging)
        try:
            yield staging
            publish(staging, path, replacing)
        finally:
            remove(staging)


@contextmanager
def staged_files(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yields where to write the files that replace those `names` of a folder, whose lock the caller holds.

    A folder that holds nothing else is replaced in one step. From another, the old files go before the new ones come.
    """
    folder = folder.resolve()
    is_ours = all(path.name in names or path.name.startswith(".lock") for path in folder.iterdir())
    can_move = os.access(folder.parent, os.W_OK) and not (folder == Path.cwd() or folder.is_mount())
    if is_ours and can_move:
        with staged(folder, replacing=True) as staging:
            staging.mkdir()
            shutil.copymode(folder, staging)
            yield staging
        return
    whole = folder / ".new"
    with staged(whole, replacing=True) as staging:
        staging.mkdir()
        yield staging
    with writing(folder):
        for name in names:
            remove(folder / name)
        for name in (name for name in names if (whole / name).exists()):
            os.replace(whole / name, folder / name)
        whole.rmdir()


def refuse_to_overwrite(path: Path, force: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    if path.exists() and not force:
        raise UserError(f"{path} already exists. Choose another --out, or pass --force to replace it.")


def write_text(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")


def write_record(path: Path, record: Any) -> None:
    """A dataclass or a TypedDict, as a JSON document."""
    content = record if isinstance(record, dict) else asdict(record)
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def read_record(path: Path, kind: type[Record]) -> Record:
    with reading(path):
        content = json.loads(path.read_bytes())
        check_version(path, content["format_version"])
        return _adapter(kind).validate_python(upgrade.record(kind.__name__, content))
