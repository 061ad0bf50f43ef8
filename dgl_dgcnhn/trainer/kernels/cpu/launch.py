"""Calls a Numba kernel on torch tensors, with torch's thread count."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import torch

from dgl_dgcnhn.common.jit import cached


def _unwrap(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach() if value.requires_grad else value
    return (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    compiled = cached(function, parallel=True, error_model="numpy")

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != threads:  # starting Numba's pool resets the OpenMP runtime that the two share
            torch.set_num_threads(threads)
        compiled(*map(_unwrap, arguments))

    return launch
