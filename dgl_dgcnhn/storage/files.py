"""Versioned files that appear whole or not at all, and run no code when they are read."""

import ctypes
import json
import os
import shutil
import tempfile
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
from dgl_dgcnhn.storage.locations import Location, StorePath, download_folder

FORMAT_VERSION = 4
VERSION_TAG = {"format_version": str(FORMAT_VERSION)}

Record = TypeVar("Record")
Place = TypeVar("Place", bound=Location)
_adapter: Callable[[type], TypeAdapter] = cache(TypeAdapter)


class DamagedFile(UserError):
    pass


@contextmanager
def reading(path: Location) -> Iterator[None]:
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


def check_version(path: Location, version: Any) -> None:
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {int(version)}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dgl-dgcnhn."
        )


def remove(path: Location) -> None:
    if isinstance(path, StorePath):
        path.remove()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def staging_path(path: Place) -> Place:
    real: Any = path.resolve()
    return real.with_name(f".{real.name}.partial")


def start_folder(path: Location) -> Location:
    """Returns an empty folder that `publish` turns into `path`. In a store, a new one is written in its place."""
    staging = path if isinstance(path, StorePath) and not path.exists() else staging_path(path)
    if isinstance(staging, StorePath):
        staging.start_folder()
    else:
        remove(staging)
        staging.mkdir(parents=True)
    return staging


def copy_file(source: Location, to: Location) -> None:
    """Both are on disks, or in one bucket."""
    to.copy_from(source) if isinstance(to, StorePath) else shutil.copyfile(source, to)  # type: ignore[arg-type]


def copy_folder(source: Location, to: Path) -> None:
    if isinstance(source, StorePath):
        download_folder(source, to)
    else:
        shutil.copytree(source, to, copy_function=shutil.copyfile)


def modified_at(path: Location) -> float:
    """Returns Unix seconds."""
    return path.info().mtime_ns / 1e9 if isinstance(path, StorePath) else path.stat().st_mtime


def unfinished_in(folder: Location) -> list[Location]:
    """What writers that were killed left behind."""
    marked = [path for path in folder.iterdir() if not path.exists()] if isinstance(folder, StorePath) else []
    return [*folder.glob(".*.partial"), *marked]


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync(path: Location) -> None:
    """Brings a file, or a folder's files, to the disk. In a store, a folder is whole from then on."""
    if isinstance(path, StorePath):
        return path.finish_folder()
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


def _records_last(name: Any) -> tuple[bool, str]:
    """A key for files. Other programs take a folder's manifest for the sign that the rest is there."""
    return name.suffix == ".json", str(name)


def rename_folder(folder: Any, to: Location) -> None:
    """In a store it takes many steps, after each of which one of the two is whole."""
    if not isinstance(to, StorePath):
        return folder.rename(to)
    to.start_folder()
    for name in sorted(folder.listing(), key=_records_last):
        (to / name).copy_from(folder / name)
    to.finish_folder()
    folder.remove()


def publish(staging: Any, path: Location, replacing: bool = False) -> None:
    """Gives a complete file or folder its name. It reaches the disk first, so a crash tears nothing.

    A folder that holds anything is replaced only if `replacing`.
    """
    path = path.resolve()
    sync(staging)
    if isinstance(path, StorePath):
        return None if staging == path else rename_folder(staging, path)
    if replacing and path.exists():
        _swap(staging, path)
        remove(staging)
    else:
        os.replace(staging, path)
    _sync_names(path.parent)


@contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't write {path}: {first_line(error)}. Free space, or check the permissions.") from None


@contextmanager
def scratch_for(path: StorePath) -> Iterator[Path]:
    with writing(path), tempfile.TemporaryDirectory(prefix="dgcnhn-") as folder:
        yield Path(folder)


def _upload_files(folder: Path, to: StorePath) -> None:
    for file in sorted(folder.iterdir(), key=_records_last):
        (to / file.name).upload(file)


@contextmanager
def mirrored(folder: Location) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yields a local folder for another library to write to, and what brings its files to `folder` as they are then."""
    if isinstance(folder, Path):
        yield folder, lambda: None
        return
    with scratch_for(folder) as local:
        yield local, lambda: _upload_files(local, folder)


@contextmanager
def staged(path: Location, replacing: bool = False) -> Iterator[Path]:
    """Where to write a file or folder that becomes `path` only if the block completes."""
    if isinstance(path, StorePath):
        with scratch_for(path) as scratch:
            yield (local := scratch / "new")
            if local.is_file():
                return path.replace_with(local)
            path.start_folder()
            _upload_files(local, path)
            return path.finish_folder()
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
def staged_files(folder: Location, names: Collection[str]) -> Iterator[Path]:
    """Yields where to write the files that replace those `names` of a folder, whose lock the caller holds.

    A folder that holds nothing else is replaced in one step. From another, the old files go before the new ones come.
    """
    if isinstance(folder, StorePath):
        with scratch_for(folder) as scratch:
            yield scratch
            for old in sorted((folder / name for name in names), key=_records_last, reverse=True):
                remove(old)
            return _upload_files(scratch, folder)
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


def refuse_to_overwrite(path: Location, force: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    if path.exists() and not force:
        raise UserError(f"{path} already exists. Choose another --out, or pass --force to replace it.")


def write_text(path: Location, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")


def write_record(path: Location, record: Any) -> None:
    """A dataclass or a TypedDict, as a JSON document."""
    content = record if isinstance(record, dict) else asdict(record)
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def read_record(path: Location, kind: type[Record]) -> Record:
    with reading(path):
        content = json.loads(path.read_bytes())
        check_version(path, content["format_version"])
        return _adapter(kind).validate_python(upgrade.record(kind.__name__, content))
