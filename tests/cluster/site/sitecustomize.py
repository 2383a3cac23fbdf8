"""On PYTHONPATH, this lets a test catch any Python process of a cluster at a chosen write."""

from tests.cluster import traps

traps.install()
