"""A model's approximate index. It is added to the model's folder once that is complete, and index.json comes last."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.contents import Contents, check_contents, contents_of
from dgl_dgcnhn.trainer.rows import rank_file

INDEX_FILE = "index.json"
_STEM = "index"
_BYTES = "index.weight"  # faiss's own


@dataclass(frozen=True)
class IndexInfo:
    probes: int  # the clusters that a search reads
    agreement: float  # the share of the exact lists of 20 that it then gave
    depth: int = 20  # the places of a list that agree page by page
    session_probes: int = 0  # both again for a session, or a user with a short history
    session_depth: int = 0
    model: str | None = None  # the id of the model that it was built for
    contents: Contents = field(default_factory=dict)  # of its pieces, one from each rank


def write_piece(folder: Path, rank: int, content: np.ndarray) -> tuple[str, str]:
    """Returns the file's name and its digest."""
    path = rank_file(folder, rank, _STEM)
    with files.staged(path) as staging:
        write_arrays(staging, {_BYTES: content})
    return path.name, contents_of([path])[path.name]


class StoredIndex:
    def __init__(self, folder: Path, info: IndexInfo, mapped_above: int) -> None:
        self.info = info
        check_contents(folder, info.contents)
        paths = [rank_file(folder, rank, _STEM) for rank in range(len(info.contents))]
        self._files = [ArrayFile(path, mapped_above) for path in upgrade.index_files(paths, folder)]

    def pieces(self) -> list[np.ndarray]:
        return [file[_BYTES] for file in self._files]


def open_index(folder: Path, model: str | None, of_the_model: Contents, mapped_above: int) -> StoredIndex | None:
    """Returns the index of that model, if it has one. One that another model left in the folder is passed over."""
    if not (folder / INDEX_FILE).exists():
        return None
    info = files.read_record(folder / INDEX_FILE, IndexInfo)
    is_its_own = INDEX_FILE in of_the_model or (info.model is not None and info.model == model)
    return StoredIndex(folder, info, mapped_above) if is_its_own else None
