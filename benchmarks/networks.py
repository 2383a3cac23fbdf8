"""Parameters, FLOPs, time and memory of each network: python -m benchmarks.networks [NAME ...].

A 3D network sees one cube. A 2D network sees the same voxels as a stack of slices. Each is measured in a fresh
process, on one CPU thread or on a GPU, in channels-last layout.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils.flop_counter import FlopCounterMode

from omtseg.config.schemes import GLIOMA
from omtseg.models.channels import Channels
from omtseg.models.losses import Loss
from omtseg.models.networks import NETWORKS, build_network

CHANNELS, TRAINING_CUBES = 4, 2
REGIONS = Channels(GLIOMA.region_names, tuple(map(GLIOMA.indices, GLIOMA.region_names)))


def input_shape(spatial_dims: int, cubes: int, side: int) -> tuple[int, ...]:
    return (cubes * side ** (3 - spatial_dims), CHANNELS, *[side] * spatial_dims)


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def fastest_seconds(work: Callable[[], None], device: str, repeats: int) -> float:
    """CPU seconds, or on a GPU wall seconds, after one call that warms up."""
    clock = time.perf_counter if device == "cuda" else time.process_time
    seconds = []
    for _ in range(1 + repeats):
        start = clock()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(clock() - start)
    return min(seconds[1:])


def measure(name: str, settings: argparse.Namespace) -> str:
    """One row of the table."""
    torch.set_num_threads(1)
    device, side = settings.device, settings.side
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = build_network(name, CHANNELS, len(REGIONS), settings.widths, {})
        dims = 2 if network.spatial_dims == 2 else 3
        network(torch.empty(input_shape(dims, 1, side)))

    idle_bytes = peak_bytes(device)
    layout = torch.channels_last if dims == 2 else torch.channels_last_3d
    network = build_network(name, CHANNELS, len(REGIONS), settings.widths, {})
    network.to(device, memory_format=layout)  # type: ignore[call-overload]
    images = torch.randn(input_shape(dims, TRAINING_CUBES, side), device=device).contiguous(memory_format=layout)
    labels = (images[:, 0] * 2).clamp(0, 3).to(torch.uint8)
    loss = Loss({"dice": 1, "cross_entropy": 1}, {})
    optimiser = torch.optim.AdamW(network.parameters())

    def predict() -> None:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=not settings.float32):
            network.eval()(images[: len(images) // TRAINING_CUBES])

    def train() -> None:
        optimiser.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=not settings.float32):
            value = loss(network.train()(images), labels, REGIONS)
        value.backward()
        optimiser.step()

    predict_s, train_s = (fastest_seconds(work, device, settings.repeats) for work in (predict, train))
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return (
        f"| `{name}` | {parameters / 1e6:.2f} | {counter.get_total_flops() / 1e9:.1f} | {predict_s:.3f} "
        f"| {train_s:.3f} | {(peak_bytes(device) - idle_bytes) / 1e6:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), help="networks, or package.module:Class")
    parser.add_argument("--side", type=int, default=64, help="voxels along the cube's side")
    parser.add_argument("--widths", type=int, nargs="+", help="in place of each network's own")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--float32", action="store_true", help="in place of bfloat16, which older CPUs only emulate")
    parser.add_argument("--repeats", type=int, default=2)
    settings = parser.parse_args()

    print("| Network | Parameters, M | GFLOP a cube | Predict a cube, s | Train on two, s | Training memory, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in settings.names:
            print(pool.submit(measure, name, settings).result(), flush=True)


if __name__ == "__main__":
    main()
