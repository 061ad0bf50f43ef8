"""Which part owns each node."""

import contextlib
import os
import sys
from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.common.dgl_import import dgl
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.graph.shard import LIKED_BY, LIKES

METHODS = ("auto", "metis", "balanced")
MAX_PARTS = 4096
METIS_AUTO_EDGES = 25_000_000
METIS_MAX_EDGES = 50_000_000
# What a node's own rows cost a step, counted in edges.
_NODE_COST = 16


def check_request(parts: int, method: str) -> None:
    if not 1 <= parts <= MAX_PARTS:
        raise UserError(f"{parts} parts are outside the limits of 1 to {MAX_PARTS}. Use one part for each rank.")
    if method not in METHODS:
        raise UserError(f"There is no partitioning method {method!r}. Choose one of {', '.join(METHODS)}.")


def choose_method(request: str, train: csr_array, parts: int) -> str:
    if request == "metis" and train.nnz > METIS_MAX_EDGES:
        raise UserError(
            f"{train.nnz:,} training interactions are past the METIS limit of {METIS_MAX_EDGES:,}. "
            "Use --method balanced."
        )
    too_few_nodes = min(train.shape) < 2 * parts  # METIS then prints complaints and leaves parts empty
    if parts == 1 or too_few_nodes or (request == "auto" and train.nnz > METIS_AUTO_EDGES):
        return "balanced"
    return "metis" if request == "auto" else request


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """DGL's partitioner prints timings from Python to standard output, and logs from C++ to standard error."""
    sys.stderr.flush()
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def by_metis(train: csr_array, parts: int) -> dict[str, np.ndarray]:
    """Few cut edges, with the nodes and the edges of each type balanced."""
    pairs = train.tocoo()
    likes = torch.from_numpy(pairs.row).long(), torch.from_numpy(pairs.col).long()
    users, items = train.shape
    graph = dgl.heterograph({LIKES: likes, LIKED_BY: likes[::-1]}, {"user": users, "item": items})
    flat = dgl.to_homogeneous(graph)
    ntypes = flat.ndata[dgl.NTYPE]
    with _silenced():
        owner = dgl.metis_partition_assignment(flat, parts, balance_ntypes=ntypes, balance_edges=True)
    return {ntype: owner[ntypes == graph.get_ntype_id(ntype)].numpy() for ntype in ("user", "item")}


def by_degree(degree: dict[str, np.ndarray], clusters: dict[str, np.ndarray], parts: int) -> dict[str, np.ndarray]:
    """Lines the nodes up by cluster and cuts the line into runs of equal work, so that most clusters stay whole."""
    owner = {}
    for ntype, cluster in clusters.items():
        # Shuffled within a cluster, so that one that is cut shares out its hubs and its nodes alike.
        nodes = np.lexsort((np.random.default_rng(0).permutation(len(cluster)), cluster))
        work = degree[ntype][nodes].astype(np.int64) + _NODE_COST
        owner[ntype] = np.empty(len(nodes), np.int64)
        owner[ntype][nodes] = (np.cumsum(work) - work // 2) * parts // work.sum()
    return owner
