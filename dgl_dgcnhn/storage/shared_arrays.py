"""Arrays that several processes of one machine derive from a model, kept in memory once."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dgl_dgcnhn.storage import files

Make = Callable[[], list[np.ndarray]]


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
