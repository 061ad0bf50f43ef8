"""Replaces several files of a folder in one step, for readers that know only their names.

For a moment each name is a link through one pointer, which turns from the old files to the new. Then they are plain
files again.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dgl_dgcnhn.store import files

_WORK = ".replacing"


def _point(link: Path, target: str, work: Path) -> None:
    os.symlink(target, work / "link")
    os.replace(work / "link", link)


def _settle(folder: Path, names: Sequence[str]) -> None:
    """Makes plain files of whichever set the pointer names."""
    work = folder / _WORK
    for path in (folder / name for name in names):
        if path.is_symlink() and path.readlink().parts[0] == _WORK:
            if path.exists():
                files.remove(work / "plain")
                os.link(path.resolve(), work / "plain")
                os.replace(work / "plain", path)
            else:
                path.unlink()
    files.remove(work)


def _switch(folder: Path, names: Sequence[str]) -> None:
    work = folder / _WORK
    try:
        (work / "old").mkdir()
        os.link(next((work / "new").iterdir()), work / "plain")
        for name in (name for name in names if (folder / name).exists()):
            os.link((folder / name).resolve(), work / "old" / name)
        _point(work / "current", "old", work)
    except OSError:  # a file system without links can only replace them one by one
        for name in names:
            os.replace(work / "new" / name, folder / name) if (work / "new" / name).exists() else files.remove(
                folder / name
            )
        return
    for name in names:
        _point(folder / name, f"{_WORK}/current/{name}", work)
    _point(work / "current", "new", work)


@contextmanager
def staged_set(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Where to write some of `names`. The others are removed in the same step. The caller holds the folder's lock."""
    with files.writing(folder):
        _settle(folder, names)
        try:
            (staging := folder / _WORK / "new").mkdir(parents=True)
            yield staging
            files.sync(staging)
            _switch(folder, names)
        finally:
            _settle(folder, names)
