"""What a device's kernels provide."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from scipy.sparse import csr_array
from torch import Tensor

from dgl_dgcnhn.trainer.graph.relation import Adjacency, Relation
from dgl_dgcnhn.trainer.kernels.links import Links
from dgl_dgcnhn.trainer.settings import Norm, Precision

# An edge's weight is 1/sqrt(degree) of its source and of its destination, each to these powers.
POWERS: dict[Norm, tuple[int, int]] = {"left": (0, 2), "symmetric": (1, 1), "right": (2, 0)}

WIRE: dict[Precision, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def aligned_width(width: int) -> int:
    """Returns the columns that a GPU computes. Where rows are aligned, a thread loads up to 8 values at once."""
    return width if width in (1, 2, 4) else -(-width // 8) * 8


@dataclass(frozen=True)
class LayerOutputs:
    """Where a layer's kernel writes, with a row for each destination. It skips those that are None."""

    rows: Tensor  # the output; may be the input `h` itself
    alpha: Tensor  # the weight of left
    diff: Tensor | None = None  # left - sym, which only the attention's gradient needs
    wire: Tensor | None = None  # a copy of the output, for the next layer to gather
    total: Tensor | None = None  # becomes itself, `h` and the output, each times its share


Shares = tuple[float, float, float]  # with a first one of 0, `total` is not read


class Pass(IntEnum):
    """Where other ranks hold the other columns, a kernel that sums over columns runs in two halves."""

    WHOLE = 0
    TO_SUMS = 1
    FROM_SUMS = 2


class Halfway(NamedTuple):
    """What a layer's first half leaves for its second, in float32. The sums are in `LayerOutputs.alpha`."""

    base: Tensor | None = None  # the output with no weight on left
    diff: Tensor | None = None


@dataclass(frozen=True)
class UserBlock:
    vectors: Tensor
    sources: Sequence[csr_array]  # for each of `ItemBlock.links`, users x its rows, in float32
    hidden: csr_array  # users x all items


@dataclass(frozen=True)
class ItemBlock:
    """Items to rank. A user's score for one is `scale * (user . vector) + bias`, plus each `sources @ links`."""

    ids: Tensor  # int32, global
    vectors: Tensor  # [items, dim]; perhaps of no columns
    scale: float
    links: Sequence[Links]
    bias: Tensor


class BatchKernels(Protocol):
    """Those that draw and score a batch. Tables are contiguous, and of a `padded_width`."""

    def padded_width(self, width: int) -> int: ...

    def pair_scores(self, user_rows: Tensor, item_rows: Tensor, users: Tensor, items: Tensor) -> Tensor:
        """`out[b, n] = user_rows[users[b]] . item_rows[items[b, n]]`, for int32 indices."""

    def rival_gradients(self, scores: Tensor, positives: int) -> Tensor:
        """Of the mean of softplus(rival - positive) over all pairs in a row of [slots, positives + rivals] scores."""

    def add_gradients(
        self, user_rows: Tensor, item_rows: Tensor, users: Tensor, items: Tensor, grad: Tensor, user_grad: Tensor,
        item_grad: Tensor,
    ) -> None:  # fmt: skip
        """Adds those of `pair_scores`, for the two tables."""

    def add_draws(self, rows: Tensor, positives: int, draws: Tensor) -> None:
        """Each slot shares out 1 among its first `positives` rows, and 1 among its others."""

    def draw_from(self, key: int, step: Tensor, choices: Tensor, count: int) -> Tensor:
        """One of `choices` for each slot."""

    def draw_items(
        self, key: int, step: Tensor, slots: Tensor, users: Tensor, liked: Adjacency, item_position: Tensor,
        positives: int, negatives: int,
    ) -> Tensor:  # fmt: skip
        """[slots, positives + negatives] positions: items that the slot's user likes, then items that it doesn't.

        The positives lie evenly over the user's list, from a random start.
        """


class Kernels(BatchKernels, Protocol):
    """Those of the layers and the top k too. `dim` counts the columns on all ranks, without padding."""

    def hybrid_forward(
        self, relation: Relation, x: Tensor, h: Tensor, to: LayerOutputs, shares: Shares, residual: bool, bias: float,
        dim: int, stage: Pass, halfway: Halfway,
    ) -> None:  # fmt: skip
        """One layer, from the sources' `x` and the destinations' `h`."""

    def held_backward(
        self, relation: Relation, alpha: Tensor, grad: Tensor, own: Tensor | None, of_mean: Tensor | None,
        out: Tensor, wire: Tensor | None,
    ) -> None:  # fmt: skip
        """With the attention held constant: the sources' gradient, into `out` and `wire`.

        The first sources, which are also destinations, add their rows of `own` and `of_mean`. `out` may be `own`.
        """

    def emit(
        self, relation: Relation, grad: Tensor, h: Tensor, diff: Tensor, alpha: Tensor, of_mean: Tensor | None,
        residual: bool, dim: int, own: Tensor, stage: Pass, sums: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """The exact gradient's messages. The destinations' own share, plus `of_mean`, goes to `own`, perhaps `grad`."""

    def collect(self, relation: Relation, messages: Tensor, start: Tensor | None, out: Tensor) -> None:
        """The sources' gradient, into `out`. The first sources add their rows of `start`, which may lie in `out`."""

    def weighted_sum(self, rows: Adjacency, weights: Tensor, x: Tensor, start: Tensor | None) -> Tensor:
        """`start`, plus for each row the sum of its neighbours' rows of `x` times their edges' weights."""

    def merge_best(self, rows: UserBlock, block: ItemBlock, items: Tensor, scores: Tensor) -> None:
        """Offers each user all but its hidden items. Lists are [users, k] in no order, filled up with -1 and -inf.

        Of equal scores, the lower id stays. No dot product is written anywhere unless it enters a list.
        """
