"""`UserError`, the one exception that callers are meant to handle, and the other ways in which a job ends."""

from collections.abc import Iterator
from contextlib import contextmanager

_NO_MEMORY = ("can't allocate memory", "out of memory", "bad_alloc", "can't start new thread", "_ALLOC_FAILED")


class UserError(ValueError):
    """Bad input or settings. The message is one line that names the cause and the way out."""

    is_located = False  # whether the message of a job's error already says which of its hosts had it


class NoEvents(UserError):
    """A log that is well-formed and empty."""


class BadTimes(UserError):
    """A log whose times can't be read without a correction or a setting."""


class NoTimes(BadTimes):
    """A log that has no times to be split by."""


class StoreError(UserError):
    """An object store has refused a request, or has failed it in every attempt."""


class LostRank(UserError, RuntimeError):
    """Another rank has ended, or didn't answer in time."""


class OutOfMemory(UserError, RuntimeError):
    """An allocation has failed, in main memory or on a GPU."""


class Stopped(SystemExit):
    """Training was asked to stop, and has saved. Uncaught, it ends the process with the signal's usual status."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200].rstrip(".")


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Raises `OutOfMemory` in place of the many errors by which libraries report it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _NO_MEMORY):
            raise
        cause = ". ".join(first_line(error).split(". ")[:2])  # CUDA's goes on with its allocator's statistics
        raise OutOfMemory(
            f"The memory ran out: {cause}. Allow more, lower model.dim or model.layers, or use more ranks."
        ) from None
