"""The normalizations, and the dtypes in which values cross an edge."""

import torch

from dgl_dgcnhn.trainer.settings import Norm, Precision

# An edge's weight is 1/sqrt(degree) of its source and of its destination, each to these powers.
POWERS: dict[Norm, tuple[int, int]] = {"left": (0, 2), "symmetric": (1, 1), "right": (2, 0)}

WIRE: dict[Precision, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}
