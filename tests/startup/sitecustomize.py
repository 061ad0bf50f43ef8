"""Spares each process that a test starts the seconds in which the garbage collector would scan torch's objects.

It also plants the faults of the module that PLANT names, which is how they reach the processes of a process.
"""

import atexit
import gc
import importlib
import os

from warm_parent import hand_over


def plant():
    if "PLANT" in os.environ:
        importlib.import_module(os.environ["PLANT"]).install()


hand_over()
gc.set_threshold(100_000)
plant()


@atexit.register
def _skip_the_last_collection():
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton would list its uncollected objects as leaks
