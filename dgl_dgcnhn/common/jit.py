"""Numba's compilation, with a cache on disk that is never stale and never required."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba


@cache
def _digest(folder: Path) -> str:
    sources = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def cached(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, for a function whose helpers are in its own folder or in this one."""
    # Numba watches only the function's own file, but it names the cache's files after the function.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        compiled.enable_caching()
    return compiled
