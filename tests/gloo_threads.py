"""Counts the threads of Gloo in this process."""

from contextlib import suppress
from pathlib import Path


def count():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended since it was listed
            names.append((thread / "comm").read_text())
    return sum("gloo" in name for name in names)
