"""The private cluster on other people's machines, which are simulated. No cluster starts here."""

import os
import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from ray._private import services, utils

from omtseg.cluster import connection, machine
from omtseg.errors import InputError, OmtsegError

GIB = 1 << 30


@pytest.fixture
def simulate(monkeypatch):
    def simulate(system="linux", cores=64, quota=None, memory=256 * GIB, shm=128 * GIB, disk=500 * GIB):
        monkeypatch.setattr(sys, "platform", system)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        monkeypatch.setattr(utils, "get_num_cpus", lambda: cores if quota is None else quota)
        monkeypatch.setattr("ray._common.utils.get_system_memory", lambda: memory)
        monkeypatch.setattr(utils, "get_shared_memory_bytes", lambda: shm)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))

    return simulate


@pytest.mark.parametrize(
    ("computer", "cpus", "store_gib", "in_memory"),
    [
        ({}, 64, 8, True),
        ({"system": "darwin", "cores": 10, "memory": 16 * GIB}, 10, 2, False),
        ({"quota": 2}, 2, 1, True),
        ({"quota": 0}, 1, 1, True),  # Ray's count of half a CPU
        ({"memory": 4 * GIB}, 4, 1.2, True),
        ({"shm": 2 * GIB}, 64, 1.8, True),
        ({"shm": 64 << 20}, 64, 8, False),
        ({"shm": 64 << 20, "disk": 2.1 * GIB}, 64, 1, False),
    ],
)
def test_the_cluster_fits_and_ray_accepts_it(simulate, tmp_path, computer, cpus, store_gib, in_memory):
    simulate(**computer)
    store_bytes = machine.object_store_bytes(machine.cpus(), str(tmp_path))
    assert (machine.cpus(), store_bytes / GIB) == (cpus, pytest.approx(store_gib, abs=0.01))
    place, _, _ = services.determine_plasma_store_config(store_bytes, str(tmp_path))
    assert place == ("/dev/shm" if in_memory else str(tmp_path))


def test_a_full_temporary_folder_is_named(simulate, tmp_path):
    simulate(disk=5_000_000)
    with pytest.raises(OmtsegError, match=f"{tmp_path} has 5 MB free.*TMPDIR"):
        machine.object_store_bytes(2, str(tmp_path / "ours"))


def test_a_long_temporary_folder_holds_the_files_under_a_short_path(tmp_path):
    long = tmp_path / ("脳" * 40)
    with ExitStack() as cleanup:
        path = machine.short_path(machine.temporary_folder(cleanup, str(long)), cleanup)
        assert len(f"{path}/session_2027-01-01_00-00-00_000000_4194304/sockets/dash_TaskEventsHead".encode()) <= 103
        assert os.path.realpath(path).startswith(str(long.resolve()))
    assert not os.listdir(long) and not os.path.exists(os.path.dirname(path))


@pytest.fixture
def cards(monkeypatch):
    def cards(*capabilities):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: max(1, len(capabilities)))  # NVML needs no CUDA
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: capabilities[card])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])

    return cards


@pytest.mark.parametrize(("capabilities", "usable"), [([], 0), ([(7, 0)], 0), ([(7, 5), (12, 0)], 2)])
def test_ray_is_given_only_the_gpus_that_pytorch_can_use(cards, capabilities, usable):
    cards(*capabilities)
    assert machine.gpus(None) == (usable, {})


def test_a_numbered_gpu_is_reserved_and_is_the_only_one(cards, monkeypatch):
    cards((8, 0), (8, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert machine.gpus(1) == (1, {"CUDA_VISIBLE_DEVICES": "6"})
    assert connection.wants_gpu("cuda:1") and connection.worker_device("cuda:1") == "cuda"
    with pytest.raises(InputError, match="no GPU cuda:2"):
        machine.gpus(2)
