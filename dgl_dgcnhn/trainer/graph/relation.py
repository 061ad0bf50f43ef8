"""One edge type's index arrays, on the device where its features are."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.trainer.distributed.columns import ColumnRanks

T = TypeVar("T")


@dataclass(eq=False)
class Adjacency:
    """Compressed rows: row r has the neighbours `indices[indptr[r]:indptr[r + 1]]`."""

    indptr: torch.Tensor  # int64
    indices: torch.Tensor  # int32
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def derived(self, name: Hashable, build: Callable[[], T]) -> T:
        """Where a kernel keeps what it works out from the structure, for as long as the structure lives."""
        if name not in self._derived:
            self._derived[name] = build()
        return self._derived[name]

    def row_of_each_edge(self) -> torch.Tensor:
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))

    def transposed(self, columns: int) -> "Adjacency":
        arrays = np.ones(len(self.indices), bool), self.indices.cpu().numpy(), self.indptr.int().cpu().numpy()
        flipped = csr_array(arrays, shape=(len(self), columns)).tocsc()
        device = self.indices.device
        return Adjacency(
            torch.from_numpy(flipped.indptr).long().to(device), torch.from_numpy(flipped.indices).to(device)
        )


class Relation:
    """`incoming` lists each destination's sources. The degrees are those of the whole graph, not of a part."""

    columns: ColumnRanks | None = (
        None  # set where other ranks have this relation too, with other columns of its features
    )

    def __init__(self, incoming: Adjacency, src_degree: torch.Tensor, dst_degree: torch.Tensor) -> None:
        self.incoming = incoming
        self.src_rsqrt, self.dst_rsqrt = (
            degree.clamp(min=1).double().rsqrt().float().to(incoming.indices.device)
            for degree in (src_degree, dst_degree)
        )

    @cached_property
    def outgoing(self) -> Adjacency:
        """Each source's destinations. Backward gathers over it, and so needs no atomic adds."""
        return self.incoming.transposed(len(self.src_rsqrt))
