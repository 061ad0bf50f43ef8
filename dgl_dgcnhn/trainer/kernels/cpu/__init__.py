"""The Numba kernels. `interface.Kernels` says what each does."""

from dgl_dgcnhn.trainer.kernels.cpu.best import merge_best
from dgl_dgcnhn.trainer.kernels.cpu.draws import draw_from, draw_items
from dgl_dgcnhn.trainer.kernels.cpu.pairs import pair_gradients, pair_scores
from dgl_dgcnhn.trainer.kernels.cpu.simd import padded_width
from dgl_dgcnhn.trainer.kernels.cpu.spmm import collect, emit, held_backward, hybrid_forward, weighted_sum

__all__ = [
    "collect",
    "draw_from",
    "draw_items",
    "emit",
    "held_backward",
    "hybrid_forward",
    "merge_best",
    "padded_width",
    "pair_gradients",
    "pair_scores",
    "weighted_sum",
]
