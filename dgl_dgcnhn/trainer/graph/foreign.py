"""A user's own DGL graph as a Shard, built once for as long as its edges and degrees stay the same."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dgl_dgcnhn.common.dgl_import import dgl
from dgl_dgcnhn.trainer.graph.relation import Adjacency, Relation
from dgl_dgcnhn.trainer.graph.shard import EdgeType, Shard


@dataclass(eq=False)
class _Built:
    shard: Shard
    edges: dict[EdgeType, list[torch.Tensor]]  # held, so that their addresses can't pass to another graph
    degrees: list[torch.Tensor]


# By the addresses of DGL's index arrays, because HeteroGraphConv makes a new view of each relation at every call.
_built: "weakref.WeakValueDictionary[Any, _Built]" = weakref.WeakValueDictionary()
_kept_by: "weakref.WeakKeyDictionary[Any, dict[Any, _Built]]" = weakref.WeakKeyDictionary()


def _stated_degrees(graph: Any, etype: EdgeType) -> list[torch.Tensor]:
    src = graph.srcnodes[etype[0]].data
    dst = graph.dstnodes[etype[2]].data
    return [src["degree"], dst["degree"]] if "degree" in src and "degree" in dst else []


def sampling_scale(graph: Any, etype: EdgeType, with_all_relations: Any) -> torch.Tensor | None:
    """Returns [destinations, 1]: each one's degree over the edges that were sampled of it, or None if all were.

    A degree counts all relations, of which `graph` may be just one. DGL's samplers leave the edges' ids on a subgraph.
    """
    if isinstance(graph, Shard) or not (degrees := _stated_degrees(graph, etype)):
        return None
    if not (graph.is_block or dgl.EID in graph.edges[etype].data):
        return None
    relations = [each for each in with_all_relations.canonical_etypes if each[2] == etype[2]]
    sampled = torch.stack([with_all_relations.in_degrees(etype=each) for each in relations]).sum(0)
    scale = torch.where(sampled > 0, degrees[1].clamp(min=1) / sampled, 1)
    return None if (scale == 1).all() else scale[:, None]


def edge_weights(graph: Any, etype: EdgeType, given: Any) -> torch.Tensor | None:
    """Returns that relation's weights in the order of its Shard's edges. `given` is a tensor, or a dict by relation."""
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in (*graph.etypes, *graph.canonical_etypes)]:
            raise ValueError(f"edge_weight names {unknown[0]!r}, which is no relation of the graph.")
        given = given.get(etype, given.get(etype[1]))
    elif given is not None and len(graph.etypes) > 1:
        raise ValueError("The graph has several relations. Pass edge_weight as a dict by relation.")
    if given is None:
        return None
    if not given.numel() == len(given) == (edges := graph.num_edges(etype)):
        raise ValueError(f"edge_weight must have one number for each of {edges} edges, not shape {list(given.shape)}.")
    edge_ids = graph.adj_tensors("csc", etype=etype)[2]  # which DGL leaves empty if they are in order
    return given.flatten()[edge_ids.to(given.device)] if len(edge_ids) else given.flatten()


def _build(graph: Any, edges: dict[EdgeType, list[torch.Tensor]], device: torch.device) -> Shard:
    receivers = [dst for _, _, dst in edges]
    if len(set(receivers)) < len(receivers):
        raise ValueError("A node type receives several relations. Wrap the layer in dgl.nn.HeteroGraphConv.")
    relations = {}
    for etype, (indptr, indices) in edges.items():
        degrees = _stated_degrees(graph, etype)
        if not degrees and graph.is_block:
            raise ValueError("A block hides its nodes' true degrees. Set ndata['degree'] on the whole graph first.")
        degrees = degrees or [graph.out_degrees(etype=etype), graph.in_degrees(etype=etype)]
        relations[etype] = Relation(Adjacency(indptr.long().to(device), indices.int().to(device)), *degrees)
    return Shard.of(relations, {})


def as_shard(graph: Any, device: torch.device, user: object) -> Shard:
    """It is kept while `graph` lives, and until `user` is gone or asks for another graph of the same relations."""
    if isinstance(graph, Shard):
        return graph
    edges = {etype: list(graph.adj_tensors("csc", etype=etype)[:2]) for etype in graph.canonical_etypes}
    degrees = [degree for etype in edges for degree in _stated_degrees(graph, etype)]
    key = device, len(degrees), *((etype, *(x.data_ptr() for x in arrays)) for etype, arrays in edges.items())
    built = _built.get(key)
    if built is None or not all(map(torch.equal, built.degrees, degrees)):
        built = _built[key] = _Built(_build(graph, edges, device), edges, [degree.clone() for degree in degrees])
    for keeper in (graph, user):
        _kept_by.setdefault(keeper, {})[tuple(edges)] = built
    return built.shard
