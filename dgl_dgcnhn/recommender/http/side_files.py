"""The files that are served beside the model. The last sound version of each is kept, whatever becomes of the file."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files

T = TypeVar("T")

_OF_LINES = (".csv", ".tsv", ".txt", ".dat", ".inter", ".jsonl", ".ndjson", ".log")


class Beside(NamedTuple):
    """In the order in which they are applied to a model."""

    new_items: Path | None = None
    catalogue: Path | None = None
    fresh: Path | None = None


def _files_in(path: Path) -> list[Path]:
    return sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]


def _without_half_lines(copy: Path) -> bool:
    """Cuts each file of lines back to its last line break. Returns whether any had more."""
    was_cut = False
    for path in _files_in(copy):
        if path.suffix.lower() in _OF_LINES and (content := path.read_bytes()).rpartition(b"\n")[2].strip(b"\0"):
            path.write_bytes(content[: content.rfind(b"\n") + 1])
            was_cut = True
    return was_cut


class SideFile:
    """A file or a folder of the user's. It is read from a copy, which can't change meanwhile."""

    def __init__(self, path: Path, copies: Path, may_grow: bool) -> None:
        self.path = path
        self.copies = copies
        self._may_grow = may_grow
        self._sizes: dict[int, int] = {}  # by inode, when it was last read

    @property
    def kept(self) -> Path | None:
        """The copy that was last accepted."""
        copy = self.copies / "kept" / self.path.name
        return copy if copy.exists() else None

    @property
    def _mark(self) -> Path:
        return self.path.with_name(f"{self.path.name}.accept")

    def is_vouched_for(self) -> bool:
        """Returns whether the user has touched FILE.accept since the file last changed."""
        return self._mark.exists() and self._mark.stat().st_mtime_ns >= self.path.stat().st_ctime_ns

    def state(self) -> object:
        """Returns what changes when the file does, or one in the folder, or its mark."""
        try:
            paths = [*_files_in(self.path), *([self._mark] if self._mark.exists() else [])]
            return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]
        except OSError:
            return None

    def _has_grown(self) -> bool:
        before = self._sizes
        self._sizes = {status.st_ino: status.st_size for status in map(Path.stat, _files_in(self.path))}
        return any(size > before.get(inode, size) for inode, size in self._sizes.items())

    def _read(self, copy: Path, read: Callable[[Path], T]) -> T:
        """A log that is being appended to may end in half a line. One that was just saved may lack its last break."""
        if self._may_grow and self._has_grown():
            _without_half_lines(copy)
        try:
            return read(copy)
        except UserError:
            if not (self._may_grow and _without_half_lines(copy)):
                raise
        return read(copy)

    def take_up(self, read: Callable[[Path], T]) -> T:
        """Returns what `read` makes of the file as it is now. Unless that fails, this version is kept."""
        if not self.path.exists():
            raise UserError(f"{self.path} does not exist. Check the path.")
        with files.staged(self.copies / "kept", replacing=True) as staging:
            staging.mkdir()
            copy = staging / self.path.name
            shutil.copytree(self.path, copy) if self.path.is_dir() else shutil.copyfile(self.path, copy)
            try:
                return self._read(copy, read)
            except UserError as error:
                raise UserError(str(error).replace(str(copy), str(self.path))) from None
