"""CUDA against the CPU. These need a GPU and no Ray: `pytest -m cuda tests/test_cuda.py`."""

import math

import pytest
import torch

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.scan import Scan
from omtseg.infer import Segmenter
from omtseg.jobs.train import train
from omtseg.metrics import dice
from omtseg.omt import solve
from omtseg.training import shards
from omtseg.training.feed import Feed
from omtseg.training.trainer import Trainer
from tests.tiny import tiny

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(scope="module")
def case(phantoms):
    return read_case(find_cases(str(phantoms)).cases[0], with_labels=True)


@pytest.fixture(scope="module")
def on_cpu(trained_run):
    return Segmenter.load(trained_run / "model", device="cpu")


@pytest.fixture(scope="module")
def feed(trained_run, on_cpu):
    paths = sorted(map(str, trained_run.glob("cache/shards/*/*.parquet")))
    return Feed(on_cpu.phases[-1], tuple(path for path in paths if "brain" not in shards.read_shard(path)[0]), "")


def test_a_map_is_the_cpus(case, on_cpu):
    expected = on_cpu.phases[-1].view.place(Scan.of(case, "robust"), torch.from_numpy(case.labels > 0), 2.0)
    points = solve(expected.density.to(CUDA), case.spacing_mm, on_cpu.settings.omt.size).points
    assert points.device.type == CUDA.type
    torch.testing.assert_close(points.cpu(), expected.points, atol=0.05, rtol=0)


@pytest.mark.parametrize("resident", [True, False])
def test_samples_are_the_cpus(feed, resident):
    batches = (feed.batches(range(20), device, resident=resident) for device in (CPU, CUDA))
    for expected, batch in zip(*batches, strict=True):
        torch.testing.assert_close(batch.images.cpu(), expected.images, atol=0.02, rtol=0)
        assert (batch.labels.cpu() != expected.labels).float().mean() < 1e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_never_wait_for_the_gpu(feed, compiled):
    trainer, batches = Trainer(feed.phase, CUDA, compiled=compiled), feed.batches(range(30), CUDA)
    for _ in range(15):  # these bring the cases, and compile
        trainer.step(next(batches), 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            trainer.step(batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trainer.synchronise()
    assert 0 < trainer.progress.loss_sum < math.inf
    assert not trainer.notes()


def test_a_mask_is_the_cpus(case, on_cpu, trained_run):
    expected = on_cpu.segment(case).labels > 0
    assert expected.any()
    assert dice(Segmenter.load(trained_run / "model", device=CUDA.type).segment(case).labels > 0, expected) > 0.98


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_training_learns_the_phantoms(phantoms, tmp_path, precision):
    settings = {"omt.size": 24, "net0.epochs": 30, "train.epochs": 30, "train.compile": False}
    placed = {"train.device": CUDA.type, "train.precision": precision}
    assert train(str(phantoms), str(tmp_path), tiny(settings | placed)).scores["validation"].dice["WT"] > 0.7
