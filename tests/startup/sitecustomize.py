"""What the command line does to start and end sooner, for every process that a test starts."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
