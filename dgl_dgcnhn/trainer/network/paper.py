"""DGCN-HN as its paper states it, in plain DGL: "Deep Graph Convolutional Networks with Hybrid Normalization for
Accurate and Diverse Recommendation" (DLP-KDD 2021).

DGL runs such functions degree by degree, hundreds of times slower than an SpMM. So training hands `update_all` their
fused twins from `messages.py`, which the tests hold to these.
"""

from typing import Any

import torch
import torch.nn.functional as F

NodeData = dict[str, torch.Tensor]


def hybrid_message(edges: Any) -> NodeData:
    """Returns what a neighbour v sends to a node u, under each of the two normalizations.

    Nodes have their features in "h", and their degree in the whole graph in "degree".
    """
    h_v = edges.src["h"]
    d_v = edges.src["degree"][:, None].to(h_v.dtype)
    d_u = edges.dst["degree"][:, None].to(h_v.dtype)
    return {"left": h_v / d_u, "symmetric": h_v / (d_u * d_v).sqrt()}


def hybrid_reduce(nodes: Any) -> NodeData:
    """Returns "mixed": the sums of a node's two kinds of messages, weighed by an attention that has no parameters."""
    h_u = nodes.data["h"]
    sums = torch.stack([nodes.mailbox["left"].sum(1), nodes.mailbox["symmetric"].sum(1)])
    attention = (sums * (1 + h_u)).mean(2, keepdim=True).softmax(0)
    return {"mixed": (attention * sums).sum(0)}


def layer(graph: Any, h: NodeData) -> NodeData:
    """Returns each node type's next features: its own, which is the residual connection, plus what it hears."""
    with graph.local_scope():
        for etype in graph.canonical_etypes:
            ntype = etype[2]
            graph.nodes[ntype].data["h"] = h[ntype]
            graph.nodes[ntype].data["degree"] = graph.in_degrees(etype=etype)
        for etype in graph.canonical_etypes:
            graph.update_all(hybrid_message, hybrid_reduce, etype=etype)
        return {ntype: rows + graph.nodes[ntype].data["mixed"] for ntype, rows in h.items()}


def embeddings(graph: Any, base: NodeData, layers: int) -> NodeData:
    """Returns the mean of layers 0 to L, which is the holistic connection. Layer 0 has the only parameters."""
    outputs = [base]
    for _ in range(layers):
        outputs.append(layer(graph, outputs[-1]))
    return {ntype: torch.stack([h[ntype] for h in outputs]).mean(0) for ntype in base}


def bpr_loss(
    final: NodeData, base: NodeData, u: torch.Tensor, i: torch.Tensor, j: torch.Tensor, l2: float
) -> torch.Tensor:
    """Returns the mean loss of users u that like the items i and not the items j. A score is a dot product."""
    margin = (final["user"][u] * (final["item"][i] - final["item"][j])).sum(1)
    norms = sum(rows.square().sum(1) for rows in (base["user"][u], base["item"][i], base["item"][j]))
    return (F.softplus(-margin) + l2 / 2 * norms).mean()
