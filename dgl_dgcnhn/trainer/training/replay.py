"""Replays a step as a CUDA graph, since an eager step on one GPU mostly waits on kernel launches."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dgl_dgcnhn.trainer.settings import TrainerConfig

_EAGER_STEPS = 3  # they compile the kernels, and create the index plans
# Enough queued steps to keep the device busy. A checkpoint on SIGTERM has to wait for all of them.
MAX_LEAD = 2


def replays_steps(config: TrainerConfig, ranks: int, device: torch.device) -> bool:
    return device.type == "cuda" and ranks == 1 and config.runtime.cuda_graph


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another CUDA graph fails a capture, and Python's collector may find an old one at any allocation."""
    was_enabled = gc.isenabled()
    gc.collect()  # its memory is then free for the new graph
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Replay:
    def __init__(self) -> None:
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._queued: deque[torch.cuda.Event] = deque()

    def __call__(self, step: Callable[[], None]) -> None:
        """Performs `step` once. It must always be the same, with fixed shapes, and never wait for the device."""
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            # Autograd ties a parameter to the stream that first uses it, and the default stream can't be captured.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with _without_collection(), torch.cuda.graph(self._graph, stream=self._stream):
                step()  # which is recorded, and not done
        if len(self._queued) == MAX_LEAD:
            self._queued.popleft().synchronize()
        self._graph.replay()
        self._queued.append(torch.cuda.current_stream().record_event())
