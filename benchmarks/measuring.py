"""Clocks and printing that the benchmarks share."""

import subprocess
import sys
import time

import psutil

NO_VOTING = {"predict.checkpoints": 1, "predict.orientations": 1, "predict.maps": 1}


def best_seconds(work, repeats=3, clock=time.process_time):
    """The least of several runs: CPU seconds by default."""
    spent = []
    for _ in range(repeats):
        start = clock()
        work()
        spent.append(clock() - start)
    return min(spent)


def show(name, value, *, most=None, least=None):
    """One figure, beside its target if it has one."""
    verdict = ""
    if most is not None:
        verdict = f"target ≤ {most:g}: {'met' if value <= most else 'MISSED'}"
    if least is not None:
        verdict = f"target ≥ {least:g}: {'met' if value >= least else 'MISSED'}"
    print(f"{name:64}{value:10.4g}  {verdict}", flush=True)


def omtseg(*arguments):
    """Run a command. Returns its wall seconds and the peak GB of all its processes, with shared pages counted once."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, "-m", "omtseg", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while True:
        try:
            process.wait(timeout=5)
            break
        except subprocess.TimeoutExpired:
            peak = max(peak, tree_bytes(process.pid))
    if process.returncode:
        sys.exit(f"omtseg {arguments[0]} failed.")
    return time.perf_counter() - start, peak / 1e9


def tree_bytes(pid=None):
    """The proportional set size of a process and all that it started."""
    root = psutil.Process(pid)
    return sum(map(_bytes, [root, *root.children(recursive=True)]))


def _bytes(process):
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0
