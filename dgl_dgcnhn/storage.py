"""Versioned, checksummed files that run no code when they are read. docs/formats.md gives the layouts."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgl_dgcnhn.errors import UserError, first_line

FORMAT_VERSION = 1
VERSION_TAG = {"format_version": str(FORMAT_VERSION)}


class DamagedFile(UserError):
    pass


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, IndexError, pa.ArrowException) as error:
        problem = f"damaged ({first_line(error)})" if path.exists() else "missing"
        raise DamagedFile(f"{path} is {problem}. Restore it from a copy, or make it again.") from None


def _check_version(path: Path, version: Any) -> None:
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {int(version)}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dgl-dgcnhn."
        )


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def staging_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.partial")


def publish(staging: Path, path: Path) -> None:
    """Give a complete file or folder its name. Its bytes reach the disk first, so a crash leaves no torn file."""
    for file in staging.iterdir() if staging.is_dir() else [staging]:
        with open(file, "r+b") as handle:
            os.fsync(handle.fileno())
    if staging.is_dir():
        remove(path.resolve())
    os.replace(staging, path.resolve())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't write {path}: {first_line(error)}. Free space, or check the permissions.") from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write a file or folder that becomes `path` only if the block completes."""
    staging = staging_path(path)
    with writing(path):
        staging.parent.mkdir(parents=True, exist_ok=True)
        remove(staging)
        try:
            yield staging
            publish(staging, path)
        finally:
            remove(staging)


def refuse_to_overwrite(path: Path, force: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    if path.exists() and not force:
        raise UserError(f"{path} already exists. Choose another --out, or pass --force to replace it.")


def write_text(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
        _check_version(path, content["format_version"])
        del content["format_version"]
        return content


def checksum(arrays: Iterable[np.ndarray]) -> int:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(array.data, crc)
    return crc


def ids_path(folder: Path, ntype: str) -> Path:
    return folder / f"{ntype}-ids.parquet"


def write_ids(path: Path, ids: pa.Array) -> None:
    pq.write_table(pa.table({"id": ids}, metadata=VERSION_TAG), path, write_page_checksum=True)


def read_ids(path: Path) -> pa.Array:
    with reading(path):
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
        _check_version(path, table.schema.metadata[b"format_version"])
        return table["id"].combine_chunks()


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """An Arrow IPC file of one row, with a list column for each array."""
    flat = {name: np.ascontiguousarray(array).reshape(-1) for name, array in arrays.items()}
    columns = {name: pa.LargeListArray.from_arrays([0, len(values)], values) for name, values in flat.items()}
    layout = {name: {"shape": arrays[name].shape, "crc32": checksum([values])} for name, values in flat.items()}
    batch = pa.record_batch(columns, metadata={**VERSION_TAG, "arrays": json.dumps(layout)})
    with pa.OSFile(str(path), "wb") as sink:
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        # A rank's file may sit in another machine's cache when rank 0 publishes the folder.
        os.fsync(sink.fileno())


class ArrayFile:
    """Read-only, memory-mapped arrays, each checked against its checksum when it is first used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checked: dict[str, np.ndarray] = {}
        with reading(path):
            self._batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
            self._batch.validate()
            _check_version(path, self._batch.schema.metadata[b"format_version"])
            self._layout = json.loads(self._batch.schema.metadata[b"arrays"])

    def __contains__(self, name: str) -> bool:
        return name in self._layout

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._checked:
            with reading(self.path):
                values = self._batch[name].values.to_numpy()
                if checksum([values]) != self._layout[name]["crc32"]:
                    raise ValueError(f"the checksum of {name} is wrong")
                self._checked[name] = values.reshape(self._layout[name]["shape"])
        return self._checked[name]
