"""What a part holds, and its files."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.arrays import ArrayFile, checksum, write_arrays
from dgl_dgcnhn.store.dataset import NODE_TYPES, Summary

MANIFEST_FILE = "parts.json"
_LOOKUP_FILE = "lookup.arrow"
_AGES = "train.ages"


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
class HeldOut:
    """The global item ids of each owned user."""

    indptr: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True)
class Lookup:
    """The same in every part: four bytes a node, which let a rank draw and address nodes that it doesn't hold."""

    drawable_users: np.ndarray  # positions of the users that have a positive and a negative, by global id
    item_position: np.ndarray  # by global id

    def checksum(self) -> int:
        return checksum(vars(self).values())


@dataclass(frozen=True)
class Part:
    nodes: dict[str, Nodes]
    held_out: dict[str, HeldOut]
    lookup: Lookup
    ages: np.ndarray | None = None  # of the users' in-edges, if the times were read: see `Dataset.ages`

    @property
    def shape(self) -> tuple[int, int]:
        """Of the whole graph's users x items."""
        return self.nodes["user"].total, self.nodes["item"].total

    def train_items(self) -> np.ndarray:
        """Global item ids, sorted within each user, under `nodes["user"].indptr`."""
        return self.nodes["item"].ids[self.nodes["user"].indices]

    def piece(self, rows: dict[str, slice]) -> "Part":
        """As if it owned only those of its nodes, to rank and store them. Positions mean nothing in it."""
        if all(rows[ntype] == slice(0, nodes.owned) for ntype, nodes in self.nodes.items()):
            return self

        def cut(indptr: np.ndarray, values: np.ndarray, ntype: str) -> tuple[np.ndarray, np.ndarray]:
            ends = indptr[rows[ntype].start : rows[ntype].stop + 1]
            return ends - ends[0], values[ends[0] : ends[-1]]

        pieces = {}
        for ntype, other in (NODE_TYPES, NODE_TYPES[::-1]):
            nodes, first = self.nodes[ntype], rows[ntype].start
            indptr, indices = cut(nodes.indptr, nodes.indices, ntype)
            indices = (indices - rows[other].start) % len(self.nodes[other].ids)
            ids, degree = np.roll(nodes.ids, -first), np.roll(nodes.degree, -first)
            pieces[ntype] = replace(nodes, ids=ids, degree=degree, indptr=indptr, indices=indices)
        held_out = {split: HeldOut(*cut(x.indptr, x.indices, "user")) for split, x in self.held_out.items()}
        ages = None if self.ages is None else cut(self.nodes["user"].indptr, self.ages, "user")[1]
        return Part(pieces, held_out, self.lookup, ages)

    def sizes(self) -> Sizes:
        user, item = self.nodes["user"], self.nodes["item"]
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


def holds_parts(data: Any) -> bool:
    if not isinstance(data, str | Path) or data == "demo":
        return False
    return (Path(data) / MANIFEST_FILE).exists() or (Path(data) / _LOOKUP_FILE).exists()


def read_manifest(folder: Path) -> Manifest:
    return files.read_record(folder / MANIFEST_FILE, Manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    files.write_record(folder / MANIFEST_FILE, manifest)


def write_lookup(folder: Path, lookup: Lookup) -> None:
    write_arrays(folder / _LOOKUP_FILE, vars(lookup))


def _part_file(folder: Path, index: int) -> Path:
    return folder / f"part-{index}.arrow"


def write_part(folder: Path, index: int, part: Part) -> None:
    groups: dict[str, Any] = {**part.nodes, **part.held_out}
    arrays = {f"{group}.{name}": array for group, record in groups.items() for name, array in vars(record).items()}
    write_arrays(_part_file(folder, index), arrays | ({} if part.ages is None else {_AGES: part.ages}))


def read_part(folder: Path, index: int, manifest: Manifest) -> Part:
    def load(kind: Any, file: ArrayFile, prefix: str) -> Any:
        return kind(*(file[prefix + field.name].copy() for field in fields(kind)))

    file = ArrayFile(_part_file(folder, index))
    part = Part(
        {ntype: load(Nodes, file, f"{ntype}.") for ntype in NODE_TYPES},
        {split: load(HeldOut, file, f"{split}.") for split in ("valid", "test")},
        load(Lookup, ArrayFile(folder / _LOOKUP_FILE), ""),
        file[_AGES].copy() if _AGES in file else None,
    )
    found = [part.sizes(), part.checksum(), part.lookup.checksum()]
    if found != [manifest.parts[index], manifest.checksums[index], manifest.checksums[-1]]:
        raise UserError(f"The files in {folder} come from different partitionings. Partition again.")
    return part
