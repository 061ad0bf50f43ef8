"""A DGL graph as a log: the edges of its one relation between users and items."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.data.files.columns import roles_of
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import UserError

Relation = tuple[str, str, str]  # the source's type, its own name, and the destination's type

_MAGIC = 0xDD2E4FF046B4A13F.to_bytes(8, "little")  # with which `dgl.save_graphs` starts a file


def is_graph(data: Any) -> bool:
    return hasattr(type(data), "canonical_etypes")


def is_graph_file(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def load_graph(path: Path) -> Any:
    """DGL's format is one of plain arrays, so nothing is unpickled."""
    from dgl_dgcnhn.common.dgl_import import dgl

    try:
        graphs, _ = dgl.load_graphs(str(path))
    except dgl.DGLError:
        raise UserError(f"DGL can't read {path}, which may be cut short. Save the graph again.") from None
    if len(graphs) != 1:
        raise UserError(f"{path} holds {len(graphs)} graphs. Save the one to train on by itself.")
    return graphs[0]


def _ends(graph: Any, relation: Relation) -> list[np.ndarray]:
    return [nodes.cpu().numpy().astype(np.int64) for nodes in graph.edges(order="eid", etype=relation)]


def _are_reverses(graph: Any, one: Relation, other: Relation) -> bool:
    if one[::2] != other[::-2] or graph.num_edges(one) != graph.num_edges(other):
        return False
    keys = [np.sort(a << 32 | b) for a, b in (_ends(graph, one), _ends(graph, other)[::-1])]
    return np.array_equal(keys[0], keys[1])


def _direction(relation: Relation, config: DataConfig) -> int:
    """Returns above 0 if its types' names say that it leads from users to items, and below 0 for the reverse."""
    source, destination = (roles_of([ntype], config) for ntype in relation[::2])
    return ("user" in source) + ("item" in destination) - ("item" in source) - ("user" in destination)


def _the_relation(graph: Any, config: DataConfig) -> Relation:
    bipartite = [each for each in graph.canonical_etypes if each[0] != each[2]]
    if not bipartite:
        raise UserError("The graph has no edges between two node types. Give a heterograph of users and items.")
    if config.relation:
        found = [each for each in bipartite if config.relation in (each[1], ",".join(each))]
    else:
        surest = max(abs(_direction(each, config)) for each in bipartite)
        found = [each for each in bipartite if abs(_direction(each, config)) == surest]
        forward = [each for each in found if _direction(each, config) > 0]
        found = [each for each in found if not any(_are_reverses(graph, each, other) for other in forward)]
    if len(found) != 1:
        problem = "has several relations that may" if found else f"has no relation {config.relation!r} that can"
        names = a_few([",".join(each) for each in found or bipartite], 12)
        raise UserError(
            f"The graph {problem} lead from users to items. Name one with data.relation, as one of: {names}."
        )
    return found[0]


def edges_of(graph: Any, config: DataConfig, reading: Reading) -> pa.Table:
    """Returns the users' and the items' node ids, and as further columns the edge features that are one number."""
    relation = _the_relation(graph, config)
    turn = -1 if _direction(relation, config) < 0 else 1
    user_type, item_type = relation[::2][::turn]
    reading.graph = {"user": (user_type, graph.num_nodes(user_type)), "item": (item_type, graph.num_nodes(item_type))}
    features = {name: x.detach().cpu() for name, x in graph.edges[relation].data.items() if x.numel() == len(x)}
    columns = {name: (x.double() if x.is_floating_point() else x).numpy().ravel() for name, x in features.items()}
    users, items = _ends(graph, relation)[::turn]
    return pa.table(columns | {config.user_column or "user": users, config.item_column or "item": items})
