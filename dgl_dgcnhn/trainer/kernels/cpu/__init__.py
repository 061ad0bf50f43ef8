"""The Numba kernels. `interface.Kernels` says what each does."""

from dgl_dgcnhn.trainer.kernels.cpu.best import merge_best
from dgl_dgcnhn.trainer.kernels.cpu.draws import draw_from, draw_items
from dgl_dgcnhn.trainer.kernels.cpu.pairs import add_draws, add_gradients, pair_scores, rival_gradients
from dgl_dgcnhn.trainer.kernels.cpu.simd import padded_width
from dgl_dgcnhn.trainer.kernels.cpu.spmm import collect, emit, held_backward, hybrid_forward, weighted_sum

__all__ = [
    "add_draws",
    "add_gradients",
    "collect",
    "draw_from",
    "draw_items",
    "emit",
    "held_backward",
    "hybrid_forward",
    "merge_best",
    "padded_width",
    "pair_scores",
    "rival_gradients",
    "weighted_sum",
]
