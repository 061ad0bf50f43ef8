"""torch's CSR product, which stands in for DGL's own SpMM on a GPU. Both call cuSPARSE there."""

import warnings
from typing import Any

import torch

from dgl_dgcnhn.graph.relation import Adjacency, Relation


def _matrix(rows: Adjacency, columns: int) -> torch.Tensor:
    def build() -> torch.Tensor:
        ones = torch.ones(len(rows.indices), device=rows.indices.device)
        # cuSPARSE wants each row's columns in order.
        order = torch.argsort(rows.row_of_each_edge() * columns + rows.indices)
        with warnings.catch_warnings(action="ignore"):  # that sparse CSR support is in beta
            return torch.sparse_csr_tensor(rows.indptr.int(), rows.indices[order], ones, (len(rows), columns))

    return rows.derived("csr", build)


class _CsrSum(torch.autograd.Function):
    """Autograd's own backward would transpose the matrix at every call."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, relation: Relation) -> torch.Tensor:
        ctx.relation = relation
        return _matrix(relation.incoming, len(x)) @ x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _matrix(ctx.relation.outgoing, len(grad)) @ grad.contiguous(), None


def csr_sum(relation: Relation, x: torch.Tensor) -> torch.Tensor:
    return _CsrSum.apply(x, relation)
