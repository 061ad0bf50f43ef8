"""Digests that tie the files of one model, or of one partitioning, to each other."""

import hashlib
import json
from collections.abc import Iterable

from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import layout_of
from dgl_dgcnhn.storage.locations import Location, local_copy

Contents = dict[str, str]  # a digest by file name


def digest_of(value: object) -> str:
    """Returns the digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _digest(path: Location) -> str:
    if path.suffix == ".arrow":  # its header has each array's checksum, which spares reading them now
        return digest_of(layout_of(path))
    with local_copy(path) as copy, open(copy, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def contents_of(paths: Iterable[Location]) -> Contents:
    return {path.name: _digest(path) for path in sorted(paths, key=str)}


def check_contents(folder: Location, contents: Contents) -> None:
    """Refuses a file that is not the one that was stored. One that can't be read is left to whoever needs it."""
    for name, expected in contents.items():
        try:
            found = _digest(folder / name)
        except (OSError, files.DamagedFile):
            continue
        if found != expected:
            raise files.DamagedFile(
                f"{folder / name} is damaged, or belongs with other files. Restore it from a copy, or make it again."
            )
