"""What a training ends in: layer 0, the items' inner layers and the final vectors. Reading them needs no DGL."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, takewhile
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dgl_dgcnhn.data.summary import read_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.fold_in import FoldIn
from dgl_dgcnhn.trainer.rows import Column, RankFiles, dense_name
from dgl_dgcnhn.trainer.run_folder import Rows
from dgl_dgcnhn.trainer.settings import ModelConfig, TrainerConfig
from dgl_dgcnhn.trainer.validation.scorers import DotProduct

EMBEDDINGS_FILE = "embeddings.json"


@dataclass(frozen=True)
class EmbeddingsInfo:
    ranks: int
    model: dict[str, Any]  # the model.* settings


@dataclass(frozen=True)
class WeightRows(Generic[Rows]):
    weight: Rows


@dataclass(frozen=True)
class NodeRows(WeightRows[Rows]):
    """`weight` is layer 0."""

    embedding: Rows
    degree: Rows


@dataclass(frozen=True)
class TrainedUserRows(NodeRows[Rows]):
    learned: Rows  # the pairs that these weights were trained on, or ones that they started from
    linked: Rows  # the pairs of this training alone, where those are fewer


@dataclass(frozen=True)
class LayerRows(Generic[Rows]):
    """The items' output of one inner layer, which fold-in runs a new user against."""

    rows: Rows


def layer_stem(layer: int) -> str:
    return f"layer{layer}"


class Embeddings(ABC):
    """Nodes are named by their global ids. While ranks hold them in shares, the methods on items are collectives."""

    config: ModelConfig

    @property
    @abstractmethod
    def item_ids(self) -> np.ndarray:
        """The items of which this process holds the vectors."""

    @cached_property
    def item_vectors(self) -> Tensor:
        """The final vectors of those."""
        return self.dot_product().vectors_of(self.item_ids)

    @abstractmethod
    def user_vectors(self, users: np.ndarray) -> Tensor:
        """Returns the final vectors of some users that this process holds."""

    @abstractmethod
    def dot_product(self) -> DotProduct:
        """Returns the scorer of all items."""

    @cached_property
    @abstractmethod
    def fold_in(self) -> FoldIn: ...

    def with_item_vectors(self, vectors: Tensor) -> Self:
        """Returns them with other final vectors for the items."""
        other = copy(self)
        other.item_vectors = vectors
        return other


class StoredEmbeddings(Embeddings):
    """It opens all of its files at once, so it stays the same when the folder is replaced."""

    def __init__(self, folder: Location, ranks: int, config: ModelConfig, mapped_above: int = 0) -> None:
        self.config = config
        self.folder = folder
        self.device: Any = "cpu"
        self.rows = RankFiles(folder, ranks, mapped_above=mapped_above)
        stems = map(layer_stem, range(1, config.layers))
        self._layers = [files.read_now(partial(RankFiles, folder, ranks, stem, mapped_above)) for stem in stems]
        self.users: TrainedUserRows[Column] = self.rows.record("user", TrainedUserRows)
        self.items: NodeRows[Column] = self.rows.record("item", NodeRows)

    @staticmethod
    def load(folder: Location) -> "StoredEmbeddings":
        info = files.read_record(folder / EMBEDDINGS_FILE, EmbeddingsInfo)
        return StoredEmbeddings(folder, info.ranks, ModelConfig(**info.model))

    def on(self, device: Any) -> Self:
        other = copy(self)
        other.device = device
        return other

    def verify(self) -> None:
        """Finds any damage now, and not when an array is first needed."""
        for rank_files in (self.rows, *(stored() for stored in self._layers)):
            for file in rank_files.files:
                file.verify()

    def ids(self, ntype: str) -> pa.Array:
        """Returns the raw id of each node."""
        return read_ids(self.folder, ntype)

    def nodes(self, ntype: str) -> NodeRows[Column]:
        return self.users if ntype == "user" else self.items

    def whole(self, name: str) -> np.ndarray | None:
        """Returns an array that has no row for each node, if it was stored."""
        column = self.rows.record(name, WeightRows).weight
        return column.whole() if column.exists() else None

    def learned_pairs(self) -> Column:
        learned = self.users.learned
        return learned if learned.exists() else Column(self.rows, "user", upgrade.HISTORY_FOR_TRAINING_PAIRS)

    def training_links(self) -> Column:
        return self.users.linked if self.users.linked.exists() else self.learned_pairs()

    def _vectors(self, ntype: str, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.nodes(ntype).embedding.take(ids)).to(self.device)

    @property
    def item_ids(self) -> np.ndarray:
        return np.arange(sum(len(file["item.ids"]) for file in self.rows.files))

    @cached_property
    def item_vectors(self) -> Tensor:
        return self._vectors("item", self.item_ids)

    def user_vectors(self, users: np.ndarray) -> Tensor:
        return self._vectors("user", np.maximum(users, 0))

    def dot_product(self) -> DotProduct:
        return DotProduct.of(self.item_vectors)

    @cached_property
    def fold_in(self) -> FoldIn:
        rows = self.rows
        layers = [self.items.weight, *(stored().record("item", LayerRows).rows for stored in self._layers)]
        layers = layers[: self.config.layers]

        def of_items(items: np.ndarray) -> Iterator[np.ndarray]:
            places = rows.places("item", items)  # a rank's files all have its items in one order
            return (column.at(places, len(items)) for column in layers)

        dense: Any = takewhile(lambda weight: weight is not None, map(self.whole, map(dense_name, count())))
        return FoldIn(self.config, self.items.degree.take, of_items, list(dense))


class EarlierRun(NamedTuple):
    """What a training on other data can start from."""

    path: Location
    fingerprint: str
    ids: dict[str, pa.Array]
    embeddings: StoredEmbeddings

    def check_compatible(self, config: TrainerConfig) -> None:
        if (dim := self.embeddings.config.dim) != config.model.dim:
            raise UserError(
                f"{self.path} has {dim} columns, and this run {config.model.dim}. "
                f"Use --set model.dim={dim}, or leave out --init-from."
            )
