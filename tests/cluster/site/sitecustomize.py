"""On PYTHONPATH, this lets a test catch any Python process of a cluster at a chosen write."""

import gc

from tests.cluster import traps

gc.set_threshold(100_000)  # these processes are short, and spend a tenth of their imports collecting
traps.install()
