"""Gives large objects' memory back at once."""

import ctypes
import gc
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import pyarrow as pa

T = TypeVar("T")


def collect_if_alive(dropped: weakref.ref[Any] | None) -> None:
    """Runs the garbage collector if an object has outlived our last reference to it.

    Importing torch's compiler, as DDP does, or compiling a kernel leaves reference cycles that hold the frames of all
    callers, and so their tables. That happens once in a process, and a collection takes a tenth of a second.
    """
    if dropped is not None and dropped() is not None:
        gc.collect()


def release_free_pages() -> None:
    """Hands freed memory to the system. The allocators keep it, and large arrays that follow can't use it."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


def remembered(method: Callable[..., T], most: int | None) -> Callable[..., T]:
    """Returns a method with a cache of its latest results, which its object can hold and still be freed at once."""
    weak: Any = weakref.WeakMethod(method)
    return lru_cache(most)(lambda *arguments: weak()(*arguments))
