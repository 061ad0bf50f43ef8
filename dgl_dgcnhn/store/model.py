"""A finished model's files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Generic

import numpy as np

from dgl_dgcnhn.config import Settings, as_stored, make_config
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.checkpoints import Rows
from dgl_dgcnhn.store.contents import Contents, check_contents, digest_of
from dgl_dgcnhn.store.features import OF_USERS, read_values, read_vocabulary
from dgl_dgcnhn.store.index import open_index
from dgl_dgcnhn.store.rows import Column, RankFiles, dense_name

INFO_FILE = "model.json"
FEATURE_MAP = "feature_map"  # the group of the regression from features to vectors


@dataclass(frozen=True)
class ModelInfo:
    ranks: int
    settings: Settings
    id: str | None = None  # a digest of all else here. Not in version 1
    contents: Contents = field(default_factory=dict)  # of its files, from version 3 on
    data: str | None = None  # a digest of its run's fingerprint and summary, likewise

    def own_id(self) -> str:
        return digest_of([self.ranks, self.settings, self.contents, self.data])


@dataclass(frozen=True)
class Weight(Generic[Rows]):
    weight: Rows


@dataclass(frozen=True)
class NodeRows(Weight[Rows]):
    """`weight` is layer 0."""

    embedding: Rows
    degree: Rows


@dataclass(frozen=True)
class UserRows(NodeRows[Rows]):
    seen: Rows  # its history, with the marks that the log had
    learned: Rows  # what this model trained on, or one that it started from. Not in version 1
    linked: Rows  # what this model trained on, where that is less
    dislikes: Rows  # and returns, if the log had any. From version 3 on
    held_out: Rows  # its test items, unless they came as a file. Likewise
    attributes: Rows  # its tf-idf row, if the data had attributes. Likewise


@dataclass(frozen=True)
class ItemRows(NodeRows[Rows]):
    """Beside these, each term stores the tables that it learned."""

    features: Rows  # its tf-idf row, if the data had features


@dataclass(frozen=True)
class LayerRows(Generic[Rows]):
    """The items' output of one inner layer, which fold-in runs a new user against."""

    rows: Rows


def layer_stem(layer: int) -> str:
    return f"layer{layer}"


class StoredModel:
    """It opens all of its files at once, so it stays the same when the folder is replaced."""

    def __init__(self, folder: Path, mapped_above: int = 0) -> None:
        info = files.read_record(folder / INFO_FILE, ModelInfo)
        if info.contents and info.id != info.own_id():
            raise files.DamagedFile(f"{folder / INFO_FILE} is damaged (its id is wrong). Restore it from a copy.")
        check_contents(folder, info.contents)
        self.id = info.id
        self.ranks = info.ranks
        self.data_digest = info.data
        self.config = make_config(as_stored(info.settings))
        self._rows = RankFiles(folder, self.ranks, mapped_above=mapped_above)
        stems = map(layer_stem, range(1, self.config.model.layers))
        self._layers = [files.read_now(partial(RankFiles, folder, self.ranks, stem, mapped_above)) for stem in stems]
        self.vocabulary = read_vocabulary(folder) if self.config.data.item_features else None
        self.user_vocabulary = read_vocabulary(folder, OF_USERS) if self.config.data.user_features else None
        self.index = open_index(folder, info.id, info.contents, mapped_above)
        self.feature_values = files.read_now(partial(read_values, folder))

    def verify(self) -> None:
        """Finds any damage now, and not when a request first needs that array."""
        for rank_files in (self._rows, *(stored() for stored in self._layers)):
            for file in rank_files.files:
                file.verify()
        if self.vocabulary:
            self.feature_values()
        if self.index:
            self.index.pieces()

    @cached_property
    def users(self) -> UserRows[Column]:
        return self._rows.record("user", UserRows)

    @cached_property
    def items(self) -> ItemRows[Column]:
        return self._rows.record("item", ItemRows)

    def nodes(self, ntype: str) -> NodeRows[Column]:
        return self.users if ntype == "user" else self.items

    def item_table(self, name: str) -> Column:
        return Column(self._rows, "item", name)

    def training_links(self) -> Column:
        """Returns the users' edges in training. Version 1 can't tell them from the validation items."""
        return next(column for column in (self.users.linked, self.users.learned, self.users.seen) if column.exists())

    def whole(self, name: str) -> np.ndarray | None:
        """Returns an array that has no row for each node, if it was stored."""
        column = self._rows.record(name, Weight).weight
        return column.whole() if column.exists() else None

    def dense_weight(self, number: int) -> np.ndarray | None:
        return self.whole(dense_name(number))

    def feature_map(self) -> np.ndarray:
        return self._rows.record(FEATURE_MAP, Weight).weight.whole()

    def user_metric(self, name: str) -> Column:
        """Each user's own test result, such as recall@20; NaN for a user without test items."""
        return Column(self._rows, "user", name)

    @cached_property
    def _layer_columns(self) -> list[Column]:
        return [self.items.weight, *(stored().record("item", LayerRows).rows for stored in self._layers)]

    def item_layers(self, items: np.ndarray) -> Iterator[np.ndarray]:
        """Yields those items' rows in layers 0 to L - 1. A rank's files all have its items in one order."""
        places = self._rows.places("item", items)
        return (column.at(places, len(items)) for column in self._layer_columns)
