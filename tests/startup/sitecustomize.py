"""Spares each process that a test starts the seconds in which the garbage collector would scan torch's objects."""

import atexit
import gc
import os

gc.set_threshold(100_000)


@atexit.register
def _skip_the_last_collection():
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton would list its uncollected objects as leaks
