"""Clusters of neighbouring nodes. Stored together, their rows are often still in cache when an edge needs them."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.jit import cached
from dgl_dgcnhn.common.progress import progress_bar

# About what a core's private cache holds at 64 columns.
_CLUSTER_NODES = 1000
_PASSES = 8
_RESOLUTION = 4.0


@partial(cached, nogil=True)  # rank 0 must keep answering the others
def _move_nodes(
    indptr: np.ndarray, indices: np.ndarray, own: np.ndarray, other: np.ndarray, volume: np.ndarray
) -> None:
    """Each node of one type joins the cluster where it has the most neighbours beyond what chance would give."""
    links = np.zeros(len(volume), np.int64)
    for node in range(len(own)):
        neighbours = indices[indptr[node] : indptr[node + 1]]
        chance = _RESOLUTION * len(neighbours) / (2 * len(indices))
        volume[own[node]] -= len(neighbours)
        for neighbour in neighbours:
            links[other[neighbour]] += 1
        best = -np.inf
        for neighbour in neighbours:
            cluster = other[neighbour]
            gain = links[cluster] - chance * volume[cluster]
            if links[cluster] and gain > best:
                best = gain
                own[node] = cluster
            links[cluster] = 0
        volume[own[node]] += len(neighbours)


def find_clusters(edges: dict[str, csr_array]) -> dict[str, np.ndarray]:
    """Each node's cluster, by label propagation in linear time."""
    degree = {ntype: np.diff(matrix.indptr) for ntype, matrix in edges.items()}
    clusters = max(1, sum(map(len, degree.values())) // _CLUSTER_NODES)
    rng = np.random.default_rng(0)
    label = {ntype: rng.integers(clusters, size=len(d), dtype=np.int32) for ntype, d in degree.items()}
    volume = np.sum([np.bincount(label[ntype], degree[ntype], clusters) for ntype in label], axis=0)
    for _ in progress_bar(range(_PASSES if clusters > 1 else 0), desc="ordering nodes", unit="pass"):
        for ntype, other in (("user", "item"), ("item", "user")):
            _move_nodes(edges[ntype].indptr, edges[ntype].indices, label[ntype], label[other], volume)
    return label
