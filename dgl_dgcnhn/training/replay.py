"""Replays a step as a CUDA graph, since an eager step on one GPU mostly waits on kernel launches."""

from collections.abc import Callable

import torch

_EAGER_STEPS = 3  # they compile the kernels, and create the index plans and Adam's state


class Replay:
    """Each call performs `step` exactly once. It must use fixed shapes and never read a device value on the host."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._calls = step, 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            # Autograd ties a parameter to the stream that first uses it, and the default stream can't be captured.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step()
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):  # records the work without doing it
                self._step()
        self._graph.replay()
