"""A finished model's files."""

from dataclasses import dataclass, field
from functools import partial
from typing import Generic

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.stored_features import OF_USERS, read_values, read_vocabulary
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.contents import Contents, check_contents, contents_of, digest_of
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.settings_files import with_texts
from dgl_dgcnhn.trainer.embeddings import StoredEmbeddings
from dgl_dgcnhn.trainer.rows import Column, rank_file
from dgl_dgcnhn.trainer.run_folder import Rows

INDEX_FILE = "index.json"
_STEM = "index"
_BYTES = "index.weight"  # faiss's own


INFO_FILE = "model.json"


@dataclass(frozen=True)
class IndexInfo:
    probes: int  # the clusters that a search reads
    agreement: float  # the share of the exact lists of 20 that it then gave
    depth: int = 20  # the places of a list that agree page by page
    session_probes: int = 0  # both again for a session, or a user with a short history
    session_depth: int = 0
    model: str | None = None  # the id of the model that it was built for
    contents: Contents = field(default_factory=dict)  # of its pieces, one from each rank


def write_piece(folder: Location, rank: int, content: np.ndarray) -> tuple[str, str]:
    """Returns the file's name and its digest."""
    path = rank_file(folder, rank, _STEM)
    with files.staged(path) as staging:
        write_arrays(staging, {_BYTES: content})
    return path.name, contents_of([path])[path.name]


class StoredIndex:
    def __init__(self, folder: Location, info: IndexInfo, mapped_above: int) -> None:
        self.info = info
        check_contents(folder, info.contents)
        paths = [rank_file(folder, rank, _STEM) for rank in range(len(info.contents))]
        self._files = [ArrayFile(path, mapped_above) for path in upgrade.index_files(paths, folder)]

    def pieces(self) -> list[np.ndarray]:
        return [file[_BYTES] for file in self._files]


def open_index(folder: Location, model: str | None, of_the_model: Contents, mapped_above: int) -> StoredIndex | None:
    """Returns the index of that model, if it has one. One that another model left in the folder is passed over."""
    if not (folder / INDEX_FILE).exists():
        return None
    info = files.read_record(folder / INDEX_FILE, IndexInfo)
    is_its_own = INDEX_FILE in of_the_model or (info.model is not None and info.model == model)
    return StoredIndex(folder, info, mapped_above) if is_its_own else None


@dataclass(frozen=True)
class ModelInfo:
    ranks: int
    settings: Settings
    id: str | None = None  # a digest of all else here
    contents: Contents = field(default_factory=dict)  # of its files
    data: str | None = None  # a digest of its run's fingerprint and summary

    def own_id(self) -> str:
        return digest_of([self.ranks, self.settings, self.contents, self.data])


@dataclass(frozen=True)
class HistoryRows(Generic[Rows]):
    seen: Rows  # a user's history, with what the log knew of each pair
    dislikes: Rows  # and returns, if the log had any
    held_out: Rows  # its test items, unless they came as a file
    attributes: Rows  # its tf-idf row, if the data had attributes


@dataclass(frozen=True)
class FeatureRowsOfItems(Generic[Rows]):
    """Beside these, each term stores the tables that it fitted."""

    features: Rows  # an item's tf-idf row, if the data had features


class ModelFiles:
    """It opens all of its files at once, so it stays the same when the folder is replaced."""

    def __init__(self, folder: Location, mapped_above: int = 0) -> None:
        info = files.read_record(folder / INFO_FILE, ModelInfo)
        if info.contents and info.id != info.own_id():
            raise files.DamagedFile(f"{folder / INFO_FILE} is damaged (its id is wrong). Restore it from a copy.")
        check_contents(folder, info.contents)
        self.id = info.id
        self.ranks = info.ranks
        self.data_digest = info.data
        self.config = make_config(upgrade.whole_settings(with_texts(info.settings, folder)))
        self.embeddings = StoredEmbeddings(folder, self.ranks, self.config.model, mapped_above)
        self.histories: HistoryRows[Column] = self.embeddings.rows.record("user", HistoryRows)
        self.item_features: Column = self.embeddings.rows.record("item", FeatureRowsOfItems).features
        self.vocabulary = read_vocabulary(folder) if self.config.data.item_features else None
        self.user_vocabulary = read_vocabulary(folder, OF_USERS) if self.config.data.user_features else None
        self.index = open_index(folder, info.id, info.contents, mapped_above)
        self.feature_values = files.read_now(partial(read_values, folder))

    def verify(self) -> None:
        """Finds any damage now, and not when a request first needs that array."""
        self.embeddings.verify()
        if self.vocabulary:
            self.feature_values()
        if self.index:
            self.index.pieces()

    def item_table(self, name: str) -> Column:
        return Column(self.embeddings.rows, "item", name)

    def user_metric(self, name: str) -> Column:
        """Each user's own test result, such as recall@20; NaN for a user without test items."""
        return Column(self.embeddings.rows, "user", name)
