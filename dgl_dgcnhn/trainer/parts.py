"""What a part holds, and its files."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from typing_extensions import TypedDict

from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.files.folders import paths_in
from dgl_dgcnhn.data.order import as_arrays, order_of_rows
from dgl_dgcnhn.data.pairs import STORED_EDGE_DATA, EdgeData, Pairs
from dgl_dgcnhn.data.stored_features import OF_USERS, Features, read_features
from dgl_dgcnhn.data.summary import NODE_TYPES, SPLITS, Summary, ids_file
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import ArrayFile, checksum, write_arrays
from dgl_dgcnhn.storage.contents import Contents
from dgl_dgcnhn.storage.locations import Location

MANIFEST_FILE = "parts.json"
BASKETS_FILE = "baskets.arrow"
_LOOKUP_FILE = "lookup.arrow"
DISLIKES = "dislikes"  # beside a part's valid and test, if the log has any
LEAKED = "leaked"  # beside them too: the pairs that left them, because a warm start had learned them


class Sizes(TypedDict):
    """Of one part."""

    users: int
    items: int
    edges: int
    halo_users: int
    halo_items: int
    cut: int  # its users' interactions with other parts' items


@dataclass(frozen=True)
class Nodes:
    """One node type in one part. Local numbers count the owned nodes and then the halo."""

    ids: np.ndarray  # global id by local number
    degree: np.ndarray  # in the whole training graph, by local number
    halo: np.ndarray  # positions of the halo nodes, ascending
    offsets: np.ndarray  # the first position of each part, and the node count
    indptr: np.ndarray  # in-edges of the owned nodes,
    indices: np.ndarray  # as local numbers of the other type, in the order of their global ids

    @property
    def owned(self) -> int:
        return len(self.indptr) - 1

    @property
    def owned_ids(self) -> np.ndarray:
        return self.ids[: self.owned]

    @property
    def owned_degree(self) -> np.ndarray:
        return self.degree[: self.owned]

    @property
    def total(self) -> int:
        return int(self.offsets[-1])


@dataclass(frozen=True)
class Positions:
    """The same in every part: four bytes a node, which let a rank draw and address nodes that it doesn't hold."""

    drawable_users: np.ndarray  # positions of the users that have a positive and a negative, by global id
    item_position: np.ndarray  # by global id

    def checksum(self) -> int:
        return checksum(vars(self).values())


@dataclass(frozen=True)
class SideTables:
    """What a log has beside its graph. Every rank holds all of it."""

    features: Features | None = None
    attributes: Features | None = None
    baskets: csr_array | None = None

    @cached_property
    def companions(self) -> np.ndarray:
        """For each item, the other lines of all its baskets."""
        return np.zeros(0) if self.baskets is None else self.baskets.T @ (np.diff(self.baskets.indptr) - 1.0)


def side_tables_of(dataset: Dataset) -> SideTables:
    """Of the baskets, it keeps those of the training events that have several items."""
    baskets = dataset.baskets.get("train")
    baskets = None if baskets is None else baskets[np.diff(baskets.indptr) > 1]
    return SideTables(dataset.features, dataset.attributes, baskets if baskets is not None and baskets.nnz else None)


@dataclass(frozen=True)
class Part:
    nodes: dict[str, Nodes]
    held_out: dict[str, Pairs]  # owned users x all items
    lookup: Positions
    edge_data: EdgeData = field(default_factory=dict)  # of the users' in-edges
    features: Features | None = None  # of all items
    test_is_given: bool = False  # as a file, whose items then stay eligible in lists
    order: csr_array | None = None  # of the owned users' training events
    baskets: csr_array | None = None  # of all users' training events: baskets x items
    attributes: Features | None = None  # of all users

    @property
    def shape(self) -> tuple[int, int]:
        """Of the whole graph's users x items."""
        return self.nodes["user"].total, self.nodes["item"].total

    def side_tables(self) -> SideTables:
        return SideTables(self.features, self.attributes, self.baskets)

    def train_pairs(self) -> Pairs:
        """Owned users x all items."""
        users = self.nodes["user"]
        items = self.nodes["item"]
        return Pairs.of_rows(users.indptr, items.ids[users.indices], items.total, self.edge_data, self.order)

    def own_attributes(self) -> csr_array | None:
        """Returns owned users x tokens."""
        return self.attributes.rows[self.nodes["user"].owned_ids] if self.attributes else None

    def history_before(self, split: str) -> Pairs:
        """Returns the owned users' train items, leaked ones, and for the test split their validation items too."""
        names = (LEAKED, "valid") if split == "test" else (LEAKED,)
        return sum((pairs for name, pairs in self.held_out.items() if name in names), self.train_pairs())

    def truth(self, split: str, repeats: bool) -> csr_array:
        """Returns what the owned users' lists are to find in that split."""
        pairs = self.held_out[split]
        if not pairs.has_types:
            return pairs.matrix
        return Pairs(pairs.matrix).where(pairs.to_find([] if repeats else [self.history_before(split)])).matrix

    def dislikes_before(self, split: str) -> csr_array | None:
        """Returns the owned users' dislikes that lists for that split can know of."""
        return self.held_out[DISLIKES].known_before(SPLITS.index(split)) if DISLIKES in self.held_out else None

    def piece(self, rows: dict[str, slice]) -> "Part":
        """As if it owned only those of its nodes, to rank and store them. Positions mean nothing in it."""
        if all(rows[ntype] == slice(0, nodes.owned) for ntype, nodes in self.nodes.items()):
            return self

        def cut(indptr: np.ndarray, values: np.ndarray, ntype: str) -> tuple[np.ndarray, np.ndarray]:
            ends = indptr[rows[ntype].start : rows[ntype].stop + 1]
            return ends - ends[0], values[ends[0] : ends[-1]]

        pieces = {}
        for ntype, other in (NODE_TYPES, NODE_TYPES[::-1]):
            nodes = self.nodes[ntype]
            first = rows[ntype].start
            indptr, indices = cut(nodes.indptr, nodes.indices, ntype)
            indices = (indices - rows[other].start) % len(self.nodes[other].ids)
            ids = np.roll(nodes.ids, -first)
            degree = np.roll(nodes.degree, -first)
            pieces[ntype] = replace(nodes, ids=ids, degree=degree, indptr=indptr, indices=indices)
        held_out = {split: pairs[rows["user"]] for split, pairs in self.held_out.items()}
        edge_data = {name: cut(self.nodes["user"].indptr, values, "user")[1] for name, values in self.edge_data.items()}
        order = None if self.order is None else self.order[rows["user"]]
        return replace(self, nodes=pieces, held_out=held_out, edge_data=edge_data, order=order)

    def sizes(self) -> Sizes:
        user = self.nodes["user"]
        item = self.nodes["item"]
        return {
            "users": user.owned,
            "items": item.owned,
            "edges": len(user.indices) + len(item.indices),
            "halo_users": len(user.halo),
            "halo_items": len(item.halo),
            "cut": int(np.sum(user.indices >= item.owned)),
        }

    def checksum(self) -> int:
        return checksum(self.nodes[ntype].owned_ids for ntype in NODE_TYPES)


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    data: dict[str, Any]  # the data.* settings
    summary: Summary
    method: str
    parts: list[Sizes]
    checksums: list[int]  # of each part's ids, then of the lookup: they tie the files to this partitioning
    repeats: bool = False  # the blend.repeats of the splits
    contents: Contents = field(default_factory=dict)  # of its files
    event_digest: str | None = None
    has_counts: bool = True  # whether its pairs know the number of their events


def parts_in(data: Any) -> Location | None:
    """Returns the folder, if DATA is one of parts."""
    paths = paths_in(data)
    is_one = len(paths) == 1 and any((paths[0] / name).exists() for name in (MANIFEST_FILE, _LOOKUP_FILE))
    return paths[0] if is_one else None


def read_manifest(folder: Location) -> Manifest:
    return files.read_record(folder / MANIFEST_FILE, Manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    files.write_record(folder / MANIFEST_FILE, manifest)


def write_lookup(folder: Path, lookup: Positions) -> None:
    write_arrays(folder / _LOOKUP_FILE, vars(lookup))


def write_baskets(folder: Path, baskets: csr_array) -> None:
    write_arrays(folder / BASKETS_FILE, {"indptr": baskets.indptr, "items": baskets.indices})


def _read_baskets(folder: Location, manifest: Manifest) -> csr_array | None:
    if BASKETS_FILE not in manifest.contents:
        return None
    file = ArrayFile(folder / BASKETS_FILE)
    return Pairs.of_rows(file["indptr"].copy(), file["items"].copy(), manifest.summary["items"]).matrix


def read_side_tables(folder: Location, manifest: Manifest) -> SideTables:
    return SideTables(
        read_features(folder) if manifest.data.get("item_features") else None,
        read_features(folder, OF_USERS) if manifest.data.get("user_features") else None,
        _read_baskets(folder, manifest),
    )


def _part_file(folder: Location, index: int) -> Location:
    return folder / f"part-{index}.arrow"


def contents_read_for(parts: range, manifest: Manifest, with_ids: bool) -> Contents:
    """Returns the digests of the files that a rank reads, if it needs those parts."""
    unread = {_part_file(Path(), other).name for other in range(len(manifest.parts)) if other not in parts}
    unread |= set() if with_ids else {ids_file(Path(), ntype).name for ntype in NODE_TYPES}
    return {name: digest for name, digest in manifest.contents.items() if name not in unread}


def write_part(folder: Path, index: int, part: Part) -> None:
    groups: dict[str, EdgeData] = {ntype: vars(nodes) for ntype, nodes in part.nodes.items()}
    groups["train"] = {**part.edge_data, **as_arrays(part.order)}
    for split, pairs in part.held_out.items():
        groups[split] = {
            "indptr": pairs.matrix.indptr,
            "indices": pairs.matrix.indices,
            **pairs.edge_data,
            **as_arrays(pairs.order),
        }
    arrays = {f"{group}.{name}": array for group, named in groups.items() for name, array in named.items()}
    write_arrays(_part_file(folder, index), arrays)


def read_part(folder: Location, index: int, manifest: Manifest, side: SideTables | None = None) -> Part:
    """A caller that has already read the folder's side tables passes them on."""
    side = side or read_side_tables(folder, manifest)

    def load(kind: Any, file: ArrayFile, prefix: str) -> Any:
        return kind(*(file[prefix + each.name].copy() for each in fields(kind)))

    def edge_data(split: str) -> EdgeData:
        return {name: file[f"{split}.{name}"].copy() for name in STORED_EDGE_DATA if f"{split}.{name}" in file}

    def order(split: str) -> csr_array | None:
        names = [f"{split}.order_{name}" for name in ("indptr", "items", "values")]
        return order_of_rows(*(file[name].copy() for name in names)) if names[0] in file else None

    def held_out(split: str) -> Pairs:
        indptr, indices = (file[f"{split}.{name}"].copy() for name in ("indptr", "indices"))
        return Pairs.of_rows(indptr, indices, manifest.summary["items"], edge_data(split), order(split))

    file = ArrayFile(_part_file(folder, index))
    part = Part(
        {ntype: load(Nodes, file, f"{ntype}.") for ntype in NODE_TYPES},
        {split: held_out(split) for split in ("valid", "test", DISLIKES) if f"{split}.indptr" in file},
        load(Positions, ArrayFile(folder / _LOOKUP_FILE), ""),
        edge_data("train"),
        side.features,
        "test" in manifest.summary.get("given_splits", ()),
        order("train"),
        side.baskets,
        side.attributes,
    )
    found = [part.sizes(), part.checksum(), part.lookup.checksum()]
    if found != [manifest.parts[index], manifest.checksums[index], manifest.checksums[-1]]:
        raise UserError(f"The files in {folder} come from different partitionings. Partition again.")
    return part
