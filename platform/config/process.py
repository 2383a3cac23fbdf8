"""Environment variables for our own processes. They must be set before PyTorch loads, and a user's own win."""

import os

PROCESS_SETTINGS = {
    # OpenMP threads otherwise spin while they wait, and one other busy program slows training fifty times.
    "OMP_WAIT_POLICY": "PASSIVE",
    # But waking a thread for every layer wastes the second core, so they spin for some microseconds first.
    "GOMP_SPINCOUNT": "3000",
    # glibc otherwise returns every large tensor to the system, and each step pays to fault its pages in again.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
}
INHERITED = PROCESS_SETTINGS.keys() & os.environ.keys()
