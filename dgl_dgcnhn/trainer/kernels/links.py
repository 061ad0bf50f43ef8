"""Sparse item-to-item weights, which a GPU sums in its own memory. It takes only torch, and so needs no Triton."""

from itertools import pairwise

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

LINKS_AT_A_TIME = 2**23


def columns_of(items: Tensor, count: int) -> Tensor:
    """Returns for each of `count` items its place among those, or -1."""
    places = torch.arange(len(items), device=items.device)
    return torch.full((count,), -1, device=items.device).index_copy_(0, items.long(), places)


class Links:
    """They are copied to a device once, when it first needs them."""

    def __init__(self, weights: csr_array) -> None:
        self.weights = weights  # source items x target items, in float32
        self._copies: dict[torch.device, list[Tensor]] = {}

    def _on(self, device: torch.device) -> list[Tensor]:
        if device not in self._copies:
            arrays = self.weights.indptr.astype(np.int64), self.weights.indices, self.weights.data
            self._copies[device] = [torch.tensor(x, device=device) for x in arrays]
        return self._copies[device]

    def add_to(self, out: Tensor, sources: csr_array, columns: Tensor) -> None:
        """Adds `sources @ weights` to [users, some items]. `columns` has each item's place there, or -1."""
        indptr, targets, weights = self._on(out.device)
        width = out.shape[1]
        counts = self.weights.indptr[sources.indices + 1] - self.weights.indptr[sources.indices]
        before = np.concatenate([[0], counts.cumsum(dtype=np.int64)])
        cuts = np.unique([*before.searchsorted(range(0, before[-1], LINKS_AT_A_TIME)), len(counts)])
        rows = np.repeat(np.arange(len(out)), np.diff(sources.indptr))
        arrays = rows, sources.indices, sources.data, counts, before[:-1]
        users, items, shares, lengths, starts = (torch.tensor(x, device=out.device) for x in arrays)
        shift = indptr[items] - starts  # from a link's place among all that are added, to its entry
        for first, last in pairwise(cuts.tolist()):
            links = torch.arange(before[first], before[last], device=out.device)
            source = first + torch.repeat_interleave(lengths[first:last], output_size=len(links))
            entries = links + shift[source]
            target = targets[entries]
            column = columns[target]
            # A link to another block adds 0, since picking the others would wait for the device.
            places = users[source] * width + torch.where(column >= 0, column, target % width)
            # Unlike `index_add_`, this adds in a fixed order.
            out.view(-1).index_put_((places,), shares[source] * weights[entries] * (column >= 0), accumulate=True)
