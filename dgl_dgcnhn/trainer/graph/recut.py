"""Stored parts as any other number of parts. Every node keeps its position, and only the boundaries move.

A new part is a run of the stored ones, of which the first and the last may be cut. So it reads only those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.trainer.parts import Nodes, Part, Sizes

_OTHER = {"user": "item", "item": "user"}


def stored_parts_of(index: int, count: int, stored: int) -> range:
    """Returns those that hold the nodes of one of `count` new parts."""
    return range(index * stored // count, math.ceil(Fraction((index + 1) * stored, count)))


def _offsets(stored: Sequence[Sizes], ntype: str, count: int) -> np.ndarray:
    """Users and items are cut at the same share of a stored part, where both lie in the order of their clusters."""
    sizes: Any = [each[f"{ntype}s"] for each in stored] + [0]  # type: ignore[literal-required]
    cuts = (divmod(index * len(stored), count) for index in range(count + 1))
    return np.array([sum(sizes[:whole]) + sizes[whole] * rest // count for whole, rest in cuts])


def sizes_of(index: int, count: int, stored: Sequence[Sizes]) -> Sizes:
    """Returns a new part's sizes from the manifest alone. Its edges are estimated, and its halo is an upper bound."""
    if count == len(stored):
        return stored[index]
    read: list[Any] = [stored[number] for number in stored_parts_of(index, count, len(stored))]
    share = len(stored) / count / len(read)
    sizes: Any = {name: int(share * sum(each[name] for each in read)) for name in ("edges", "cut")}
    for ntype in _OTHER:
        offsets = _offsets(stored, ntype, count)
        owned = sizes[f"{ntype}s"] = int(offsets[index + 1] - offsets[index])
        within_reach = sum(each[f"{ntype}s"] + each[f"halo_{ntype}s"] for each in read)
        sizes[f"halo_{ntype}s"] = min(within_reach, int(offsets[-1])) - owned
    return sizes


def _positions(nodes: Nodes, number: int) -> np.ndarray:
    """Returns those of a stored part's local numbers."""
    return np.concatenate([np.arange(*nodes.offsets[number : number + 2], dtype=np.int32), nodes.halo])


def recut_part(index: int, count: int, stored: Sequence[Sizes], read: Callable[[int], Part]) -> Part:
    """Returns one of `count` parts. `read` returns a stored one."""
    if count == len(stored):
        return read(index)
    offsets = {ntype: _offsets(stored, ntype, count) for ntype in _OTHER}
    span = {ntype: slice(*ends[index : index + 2]) for ntype, ends in offsets.items()}
    # By position, for the nodes that the stored parts name.
    ids, degree = ({t: np.zeros(ends[-1], np.int32) for t, ends in offsets.items()} for _ in range(2))
    sources: dict[str, list[np.ndarray]] = {ntype: [] for ntype in _OTHER}
    of_users: dict[str, list[Pairs]] = {}
    for number in stored_parts_of(index, count, len(stored)):
        part = read(number)
        positions = {ntype: _positions(nodes, number) for ntype, nodes in part.nodes.items()}
        rows = {}
        for ntype, nodes in part.nodes.items():
            ids[ntype][positions[ntype]] = nodes.ids
            degree[ntype][positions[ntype]] = nodes.degree
            ends = (offsets[ntype][index : index + 2] - nodes.offsets[number]).clip(0, nodes.owned)
            rows[ntype] = slice(*ends)
            sources[ntype].append(positions[_OTHER[ntype]][nodes.indices[slice(*nodes.indptr[ends])]])
        for name, pairs in {"train": part.train_pairs(), **part.held_out}.items():
            of_users.setdefault(name, []).append(pairs[rows["user"]])

    new = {}
    edges = {}
    for dst, src in _OTHER.items():
        neighbours = np.concatenate(sources.pop(dst))
        is_halo = np.zeros(offsets[src][-1], bool)
        is_halo[neighbours] = True
        is_halo[span[src]] = False
        halo = np.flatnonzero(is_halo).astype(np.int32)
        held = np.concatenate([np.arange(span[src].start, span[src].stop), halo])
        local = np.empty(len(is_halo), np.int32)
        local[held] = np.arange(len(held))
        new[src] = ids[src][held], degree[src][held], halo, offsets[src]
        edges[dst] = np.concatenate([[0], np.cumsum(degree[dst][span[dst]], dtype=np.int64)]), local[neighbours]
    held_out = {name: Pairs.stacked(pieces) for name, pieces in of_users.items()}
    train = held_out.pop("train")
    nodes_by_type = {ntype: Nodes(*new[ntype], *edges[ntype]) for ntype in _OTHER}
    return replace(part, nodes=nodes_by_type, held_out=held_out, edge_data=train.edge_data, order=train.order)
