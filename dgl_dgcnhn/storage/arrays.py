"""Named arrays in one checksummed, memory-mapped file."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.files import VERSION_TAG, check_version, reading, sync
from dgl_dgcnhn.storage.locations import Location, StorePath, local_copy

Make = Callable[[], list[np.ndarray]]


def checksum(arrays: Iterable[np.ndarray]) -> int:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, crc)
    return crc


def write_arrays(path: Location, arrays: Mapping[str, np.ndarray]) -> None:
    """An Arrow IPC file of one row, with a list column for each array."""
    if isinstance(path, StorePath):
        with files.scratch_for(path) as scratch:
            write_arrays(scratch / path.name, arrays)
            return path.upload(scratch / path.name)
    flat = {name: np.ascontiguousarray(array).reshape(-1) for name, array in arrays.items()}
    columns = {name: pa.LargeListArray.from_arrays([0, len(values)], values) for name, values in flat.items()}
    layout = {name: {"shape": arrays[name].shape, "crc32": checksum([values])} for name, values in flat.items()}
    batch = pa.record_batch(columns, metadata={**VERSION_TAG, "arrays": json.dumps(layout)})
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    sync(path)  # or a rank's file might still sit in another machine's cache when rank 0 publishes the folder


class ArrayFile:
    """Read-only arrays, each checked against its checksum when it is first used."""

    def __init__(self, path: Location, mapped_above: int = 0) -> None:
        """A file of at most that many bytes is copied to memory, where nothing that happens to the file reaches it."""
        self.path = path
        self._checked: dict[str, np.ndarray] = {}
        with reading(path), local_copy(path) as file:
            source = pa.memory_map(str(file)) if file.stat().st_size > mapped_above else pa.py_buffer(file.read_bytes())
            self._batch = pa.ipc.open_file(source).get_batch(0)
            self._batch.validate()
            check_version(path, self._batch.schema.metadata[b"format_version"])
            self.layout = json.loads(self._batch.schema.metadata[b"arrays"])

    def verify(self) -> None:
        for name in self.layout:
            self[name]

    def __contains__(self, name: str) -> bool:
        return name in self.layout

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._checked:
            with reading(self.path):
                values = self._batch[name].values.to_numpy()
                if checksum([values]) != self.layout[name]["crc32"]:
                    raise ValueError(f"the checksum of {name} is wrong")
                self._checked[name] = values.reshape(self.layout[name]["shape"])
        return self._checked[name]


def layout_of(path: Location) -> object:
    """Returns each array's shape and checksum, without fetching the arrays."""
    if isinstance(path, Path):
        return ArrayFile(path).layout
    with reading(path):
        return json.loads(path.arrow_schema().metadata[b"arrays"])


class SharedArrays:
    """Without a folder, each process makes its own."""

    def __init__(self, folder: Path | None, version: str) -> None:
        self._folder = folder
        self._version = version

    def __call__(self, name: str, make: Make) -> list[np.ndarray]:
        """The first process that asks makes them, and all map its files. Those of other models are removed."""
        if self._folder is None:
            return make()
        from filelock import FileLock

        own = self._folder / f"{self._version}.{name}"
        with files.writing(self._folder), FileLock(self._folder / "lock"):
            if not own.exists():
                for other in set(self._folder.glob("*.*")) - set(self._folder.glob(f"{self._version}.*")):
                    files.remove(other)  # a process that has it mapped keeps it
                files.remove(staging := self._folder / "new")
                staging.mkdir()
                for number, array in enumerate(make()):
                    np.save(staging / f"{number}.npy", array)
                staging.rename(own)
            return [np.asarray(np.load(path, mmap_mode="c")) for path in sorted(own.iterdir())]
