"""The Triton kernels. `interface.Kernels` says what each does. With TRITON_INTERPRET=1 they take CPU tensors."""

from dgl_dgcnhn.trainer.kernels.cuda.best import merge_best
from dgl_dgcnhn.trainer.kernels.cuda.draws import draw_from, draw_items
from dgl_dgcnhn.trainer.kernels.cuda.pairs import add_draws, add_gradients, pair_scores, rival_gradients
from dgl_dgcnhn.trainer.kernels.cuda.spmm import collect, emit, held_backward, hybrid_forward, weighted_sum
from dgl_dgcnhn.trainer.kernels.interface import aligned_width as padded_width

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
