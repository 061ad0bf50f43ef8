"""A pretend GPU: CPU tensors that say they are on cuda:0, obey CUDA's rules, and can be captured and replayed.

It needs TRITON_INTERPRET=1, and `install()` lasts for the process. It can't see streams, NCCL, memory or speed.
"""

import contextlib
import functools
import gc
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass
class Device:
    capturing: "Graph | None" = None
    unruled: int = 0
    kernels: set = field(default_factory=set)
    replays: int = 0
    awaited: int = 0  # the replays that the host knows to be done
    longest_lead: int = 0


device = Device()


def place(x):
    """gpu, host, or any: where C++ puts a tensor that it makes from another's options can't be told."""
    return getattr(x.untyped_storage(), "place", "host") if x.layout == torch.strided else "any"


def put(x, where):
    if x.layout == torch.strided:
        x.untyped_storage().place = where
    return x


def on_gpu(x):
    return not device.unruled and place(x) == "gpu"


def names_gpu(name):
    return name is not None and torch.device(name).type == "cuda"


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def wait(why, replays=None):
    if device.capturing:
        raise RuntimeError(f"{why} waits for the device during CUDA graph capture")
    device.awaited = max(device.awaited, device.replays if replays is None else replays)


@contextlib.contextmanager
def unruled():
    device.unruled += 1
    try:
        with _disable_current_modes():
            yield
    finally:
        device.unruled -= 1


class Graph:
    """Replays the recorded calls on the same storages, with the host's values as they were at the capture."""

    def __init__(self):
        self.work, self.before = [], {}

    def record(self, call, args, kwargs, written):
        def fix(x):
            return x.clone() if place(x) == "host" and not x.dim() else x.detach()

        with unruled():
            for storage in (x.untyped_storage() for x in written):
                if storage._cdata not in self.before:
                    self.before[storage._cdata] = storage, storage.clone()
        out = call(*args, **kwargs)
        with unruled():
            self.work.append((call, *tree_map_only(Tensor, fix, (args, kwargs)), [x.detach() for x in tensors(out)]))
        return out

    def replay(self):
        device.replays += 1
        device.longest_lead = max(device.longest_lead, device.replays - device.awaited)
        with unruled(), torch.no_grad():
            for call, args, kwargs, outs in self.work:
                for old, new in zip(outs, tensors(call(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextlib.contextmanager
def capture(graph, stream=None):
    if gc.isenabled():
        raise RuntimeError("The garbage collector might free another CUDA graph during this capture")
    device.capturing = graph
    try:
        yield
    finally:
        device.capturing = None
    with unruled():  # a real capture does no work
        for storage, content in graph.before.values():
            storage.copy_(content)


class Stream:
    def wait_stream(self, other):
        pass

    def is_capturing(self):
        return device.capturing is not None

    def record_event(self):
        return SimpleNamespace(synchronize=functools.partial(wait, "An event", device.replays))


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        assert not device.capturing
        self.at, self.replays = time.perf_counter(), device.replays

    def query(self):
        return self.replays <= device.awaited

    def synchronize(self):
        wait("An event", self.replays)

    def elapsed_time(self, end):
        assert end.query(), "Both events must be completed before calculating elapsed time"
        return 1000 * (end.at - self.at)


def check_gpu_operation(func, args, kwargs):
    op, given = func.overloadpacket, tensors((args, kwargs))

    def on_host(values):
        return any(place(x) == "host" and x.dim() for x in tensors(values))

    if on_host(given):
        only_indices = op in INDEXING and place(args[0]) == "gpu" and not on_host(args[2:])
        if op is not aten.copy_ and not only_indices:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        wait(f"A copy between host and device, in {func},")
    if func.namespace == "c10d" and not all(x.is_contiguous() for x in given):
        raise RuntimeError(f"NCCL needs contiguous tensors, in {func}")
    if op in INDEXING:
        if any(x.dtype == torch.bool for x in tensors(args[1])):
            wait(f"A mask, in {func},")
    elif READS_VALUES & set(func.tags) and kwargs.get("output_size") is None:
        wait(str(func))


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tensors((args, kwargs))
        places = {place(x) for x in given}
        if "gpu" in places:
            check_gpu_operation(func, args, kwargs)
        hosts_work = "gpu" not in places and any(place(x) == "host" and x.dim() for x in given)
        does_work = func.namespace == "aten" and not func.is_view and "empty" not in func.__name__
        if device.capturing and does_work and not hosts_work:
            schema = func._schema.arguments
            named = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
            written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
            out = device.capturing.record(func, args, kwargs, tensors(written))
        else:
            out = func(*args, **kwargs)
        known = {x.untyped_storage()._cdata for x in given if x.layout == torch.strided}
        for x in tensors(out):
            if x.layout == torch.strided and x.untyped_storage()._cdata not in known:
                put(x, "gpu" if "gpu" in places else "host" if "host" in places else "any")
        return out


def patch_tensors():
    real = {name: getattr(Tensor, name) for name in ("to", "numpy", "tolist", "device")}

    def to(x, *args, **kwargs):
        if device.unruled:
            return real["to"](x, *args, **kwargs)
        like = args and isinstance(args[0], Tensor)
        target, dtype, *_ = (args[0].device, args[0].dtype) if like else torch._C._nn._parse_to(*args, **kwargs)
        if target is None or names_gpu(target) == on_gpu(x):
            return real["to"](x, dtype or x.dtype)
        wait("A copy between host and device")
        return put(real["to"](x, dtype or x.dtype, copy=True), "gpu" if names_gpu(target) else "host")

    def numpy(x, **kwargs):
        if on_gpu(x):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        with unruled():
            return real["numpy"](x, **kwargs)

    def tolist(x):
        if on_gpu(x):
            wait("tolist()")
        with unruled():
            return real["tolist"](x)

    def placing(name, make):
        @functools.wraps(make)
        def made(*args, device=None, **kwargs):
            if not names_gpu(device):
                return put(make(*args, device=device, **kwargs), "host")
            if name == "tensor":
                wait("A copy from the host")
            return put(make(*args, device=CPU, **kwargs), "gpu")

        return made

    Tensor.to, Tensor.numpy, Tensor.tolist = to, numpy, tolist
    Tensor.cpu, Tensor.cuda = lambda x: x.to(CPU), lambda x: x.to(GPU)
    Tensor.new_tensor = lambda x, data: torch.tensor(data, dtype=x.dtype, device=x.device)
    Tensor.device = property(lambda x: GPU if on_gpu(x) else real["device"].__get__(x))
    Tensor.is_cuda, Tensor.is_cpu = property(on_gpu), property(lambda x: not on_gpu(x))
    for name in ("empty", "zeros", "ones", "full", "arange", "randn", "rand", "tensor"):
        setattr(torch, name, placing(name, getattr(torch, name)))


def patch_triton():
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        def call(*args):
            with unruled():
                interpret(kernel, *args, **kwargs)

        if any(place(x) == "host" or not x.is_contiguous() for x in tensors(args)):
            raise ValueError(f"A pointer argument of {kernel.fn.__name__} is a CPU tensor, or not contiguous")
        device.kernels.add(kernel.fn.__name__)
        if device.capturing:
            device.capturing.record(call, args, {}, tensors(args))
        else:
            call(*args)

    InterpretedFunction.run = launch


def patch_runtime():
    def nothing(*args, **kwargs):
        return contextlib.nullcontext()

    def by_claimed_device(*args, **kwargs):
        return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in group(*args, **kwargs).items()}

    group = torch.optim.Optimizer._group_tensors_by_device_and_dtype
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(by_claimed_device)
    vars(torch.accelerator).update(current_accelerator=lambda *_, **__: GPU, current_stream=lambda *_: Stream())
    vars(torch.cuda).update(
        dict.fromkeys(("set_device", "device_of", "stream", "empty_cache"), nothing),
        is_available=lambda: True,
        device_count=lambda: 1,
        synchronize=lambda *_: wait("synchronize()"),
        Stream=Stream,
        Event=Event,
        current_stream=lambda *_: Stream(),
        is_current_stream_capturing=Stream().is_capturing,
        CUDAGraph=Graph,
        graph=capture,
        memory_reserved=int,
        memory_allocated=int,
        max_memory_allocated=int,
        mem_get_info=lambda: (2**36, 2**36),
        get_device_name=lambda _: "pretend",
        get_device_properties=lambda _: SimpleNamespace(name="pretend", total_memory=2**36, major=9, minor=0),
    )


def install():
    import torch._dynamo  # noqa: F401  (before it can believe in the GPU)

    patch_triton()
    patch_tensors()
    patch_runtime()
    Rules().__enter__()
