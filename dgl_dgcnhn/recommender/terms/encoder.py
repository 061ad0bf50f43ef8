"""A causal attention encoder: from the vectors of a user's items in turn, a query for the item that comes next."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import nn

from dgl_dgcnhn.data.order import only

HEADS = 2
_EVENTS_AT_A_TIME = 2**13

Dropout = Callable[[torch.Tensor], torch.Tensor]


def _normalized(x: torch.Tensor, gain: torch.Tensor, held: bool) -> torch.Tensor:
    if not held:
        return F.layer_norm(x, gain.shape, gain)
    x = x - x.mean(-1, keepdim=True)
    return x * (x[:1].square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain


class _Block(nn.Module):
    """Attention, then a feed-forward layer, each on a normalized input and added to it. Nothing has a bias."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, dim))
        # In place of positions. One head starts out looking far back, and the other at the latest events.
        self.by_distance = nn.Parameter(-torch.arange(length).log1p() * torch.tensor([[0.5], [2.0]]))
        self.query_key_value = nn.Parameter(torch.zeros(3 * dim, dim))
        self.out = nn.Parameter(torch.zeros(dim, dim))
        self.up = nn.Parameter(torch.zeros(2 * dim, dim))
        self.down = nn.Parameter(torch.zeros(dim, 2 * dim))

    def forward(self, x: torch.Tensor, distance: torch.Tensor, drop: Dropout, held: bool) -> torch.Tensor:
        rows, length, dim = x.shape
        deciding = slice(1 if held else None)
        heads = F.linear(_normalized(x, self.gains[0], held), self.query_key_value)
        query, key, value = heads.view(rows, length, 3, HEADS, dim // HEADS).permute(2, 0, 3, 1, 4)
        bias = self.by_distance[:, distance.clamp(min=0)].masked_fill(distance < 0, -torch.inf)
        attention = (query[deciding] * (dim // HEADS) ** -0.5 @ key[deciding].mT + bias).softmax(-1)
        x = x + drop(F.linear((attention @ value).transpose(1, 2).reshape(x.shape), self.out))
        wide = F.linear(_normalized(x, self.gains[1], held), self.up)
        return x + drop(F.linear(wide * wide[:1].sigmoid() if held else F.silu(wide), self.down))


class Encoder(nn.Module):
    def __init__(self, dim: int, layers: int, length: int) -> None:
        super().__init__()
        self.length = length  # the most events that it reads
        self.gains = nn.Parameter(torch.ones(2, dim))
        self.blocks = nn.ModuleList(_Block(dim, length) for _ in range(layers))

    def forward(self, x: torch.Tensor, drop: Dropout = lambda x: x, held: bool = False) -> torch.Tensor:
        """Returns [histories, events, dim]: each event's query, from it and the events before it.

        If it is `held`, all rows take the attention, the gates and the norms of the first, which makes it linear.
        """
        places = torch.arange(x.shape[1], device=x.device)
        x = drop(_normalized(x, self.gains[0], held))
        for block in self.blocks:
            x = block(x, places[:, None] - places, drop, held)
        return _normalized(x, self.gains[1], held)

    def weights(self) -> np.ndarray:
        return nn.utils.parameters_to_vector(self.parameters()).detach().cpu().numpy()

    def adopt(self, weights: np.ndarray) -> "Encoder":
        nn.utils.vector_to_parameters(torch.tensor(weights, device=self.gains.device), self.parameters())
        return self


def batches_by_length(lengths: np.ndarray, events: int) -> list[slice]:
    """Returns runs of the `lengths`, which descend, that have about that many events when padded to their first."""
    batches = []
    start = 0
    while start < len(lengths) and lengths[start]:
        batches.append(slice(start, start + max(1, events // lengths[start])))
        start = batches[-1].stop
    return batches


def padded(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two of [runs, longest]: the places of those runs of events, and whether each is no padding."""
    steps = np.arange(lengths.max(initial=0))
    real = steps < lengths[:, None]
    return (starts[:, None] + steps) * real, real


class Reader:
    """A trained encoder with its items' vectors, which reads histories. It passes over items that it never saw."""

    def __init__(self, encoder: Encoder, vectors: torch.Tensor, known: np.ndarray) -> None:
        self._encoder = encoder.requires_grad_(False)
        self.vectors = vectors
        self._known = known

    def _latest(self, order: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the events' items, and for each user the start and the length of those that are read."""
        known = self._known[order.data - 1]
        order = order if known.all() else only(order, known)
        lengths = np.diff(order.indptr).clip(max=self._encoder.length)
        return order.data - 1, order.indptr[1:] - lengths, lengths

    def _put(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.vectors.device)

    def queries(self, order: csr_array) -> torch.Tensor:
        """Returns [users, dim], which is 0 for a user without events."""
        items, starts, lengths = self._latest(order)
        if len(lengths) == 1 and lengths[0]:  # spares a single user's list the bookkeeping of batches
            return self._encoder(self.vectors[self._put(items[None, starts[0] :])])[:, -1]
        queries = self.vectors.new_zeros(len(lengths), self.vectors.shape[1])
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        for batch in batches_by_length(lengths[longest_first], _EVENTS_AT_A_TIME):
            rows = longest_first[batch]
            places, _ = padded(starts[rows], lengths[rows])
            after_each = self._encoder(self.vectors[self._put(items[places])])
            queries[self._put(rows)] = after_each[self._put(np.arange(len(rows))), self._put(lengths[rows] - 1)]
        return queries

    def parts(self, order: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Returns one user's items, and [items, dim]: what each adds to its query, under the attention as it falls."""
        items, starts, _ = self._latest(order)
        items = items[starts[0] :]
        distinct = np.unique(items)
        if not len(items):
            return distinct, np.zeros((0, self.vectors.shape[1]), np.float32)
        heard = np.vstack([np.ones(len(items), bool), distinct[:, None] == items])
        inputs = self.vectors[self._put(items)] * self._put(heard)[..., None]
        return distinct, self._encoder(inputs, held=True)[1:, -1].cpu().numpy()
