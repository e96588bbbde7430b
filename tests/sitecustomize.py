"""Each process that a test starts runs this. Collecting garbage takes a quarter of the toolboxes' import time."""

import atexit
import gc

RARELY = 500_000

gc.set_threshold(RARELY)
atexit.register(gc.freeze)
