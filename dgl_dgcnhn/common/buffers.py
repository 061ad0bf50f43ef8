"""Reuse of large CPU buffers between training steps.

The C allocator hands a freed table back to the system, and the next step faults every page in again. NumPy also asks
for huge pages, which spares the gathers most of their address translations. CUDA's allocator already caches.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_ALIGNMENT = 64
_SMALLEST_POOLED = 2**18
_BY_SIZE = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def _aligned(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :]


class Pool:
    """Blocks return to it when the last tensor on them is gone, and to the system when it is cleared or dropped."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def clear(self) -> None:
        for blocks in self._free.values():
            blocks.clear()

    def lend(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        # Rounding up lets buffers whose size varies from step to step share blocks.
        grain = 1 << (size.bit_length() - 4)
        capacity = -(-size // grain) * grain
        free = self._free[capacity]
        block = free.pop() if free else _aligned(capacity)
        lease = np.ndarray(shape, _BY_SIZE[dtype.itemsize], block)
        weakref.finalize(lease, free.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype)

    @contextmanager
    def active(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)


_active: list[Pool] = []


def empty(like: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`like.new_empty`, of `like`'s shape unless one is given, from the active pool if there is one."""
    shape = shape or tuple(like.shape)
    dtype = dtype or like.dtype
    if _active and like.is_cpu and math.prod(shape) * dtype.itemsize >= _SMALLEST_POOLED:
        return _active[-1].lend(shape, dtype)
    return like.new_empty(shape, dtype=dtype)


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else empty(tensor, dtype=dtype).copy_(tensor)
