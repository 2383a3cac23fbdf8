"""Samples drawn from stored scans and maps, against those that prediction would cut from the scan itself."""

import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode

from omtseg import storage
from omtseg.config import layers
from omtseg.config.schemes import GLIOMA
from omtseg.config.settings import Settings
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.scan import Scan
from omtseg.data.views import VIEWS
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import View
from omtseg.data.views.lattice import Lattice, sample_image, sample_labels, sample_on_device
from omtseg.data.views.omt import OmtView
from omtseg.errors import InputError
from omtseg.metrics import dice
from omtseg.models.phase import phases_of
from omtseg.training import shards
from omtseg.training.feed import DRAWS_PER_LOAD, Feed
from omtseg.training.samples import draw_sample, training_case, training_rows
from omtseg.training.trainer import Trainer
from tests.s3 import s3_bucket, s3_server  # noqa: F401

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def case(phantoms):
    return read_case(find_cases(str(phantoms)).cases[0], with_labels=True)


def phase_of(**overrides):
    values = {"view.phases": 1, "omt.gammas": [1]} | {key.replace("__", "."): value for key, value in overrides.items()}
    return phases_of(layers.apply(Settings(), values), GLIOMA.with_sequences(("flair", "t1", "t1ce", "t2")))[-1]


def stored(phase, case, tmp_path, located=None):
    shards.write_shard(path := str(tmp_path / "shard"), training_rows(phase, Scan.of(case, "zscore"), case, located, 0))
    return training_case(phase, shards.read_shard(path)).to(CPU)


def test_both_samplers_interpolate_as_scipy_does():
    rng = np.random.default_rng(0)
    image = torch.from_numpy(rng.integers(-900, 900, (5, 6, 7, 3), np.int16))
    points = [torch.from_numpy(rng.uniform(-2, length + 1, (4, 9, 8)).astype(np.float32)) for length in image.shape[:3]]

    def expected(volume, order):
        return ndimage.map_coordinates(volume.numpy().astype(float), points, order=order, mode="grid-constant")

    for sampled in (sample_image(image, points), sample_on_device(image, points, "bilinear")):
        np.testing.assert_allclose(sampled.movedim(-1, 0), [expected(c, 1) for c in image.unbind(-1)], atol=0.01)
    labels = image[..., 0].remainder(4).byte()
    for sampled in (sample_labels(labels, points), sample_on_device(labels[..., None], points, "nearest")[..., 0]):
        np.testing.assert_array_equal(sampled, expected(labels, 0))


@pytest.mark.parametrize(("view", "size"), [("omt", 48), ("omt", 24), ("resize", 48), ("resize", 16)])
def test_a_drawn_cube_is_the_one_that_prediction_sees(case, tmp_path, view, size):
    """In the smaller cubes the cells are wider than the voxels, so the scan is smoothed."""
    phase = phase_of(view__name=view, view__phases=2, omt__size=size, omt__gammas=[2], augment__orientations="none")
    scan, tumour = Scan.of(case, "zscore"), torch.from_numpy(case.labels > 0)
    held = stored(phase, case, tmp_path, located=tumour.float())
    image, labels = draw_sample(phase, held, 0, np.random.default_rng(0))
    placement = phase.view.place(scan, tumour, 2)
    expected = placement.to_cube(scan.image).movedim(0, -1)
    assert (held.smoothed is not None) == (size < 48)
    assert (image - expected).abs().mean() < 0.08 * expected.std()
    assert dice(labels, placement.to_cube(torch.from_numpy(case.labels))) > 0.97


@pytest.mark.parametrize("view", VIEWS)
def test_image_and_label_move_together_in_every_pose(case, tmp_path, view):
    phase = phase_of(
        view__name=view, omt__size=56, view__window=16, view__foreground=1, view__rotation_degrees=30, view__copies=2
    )
    marked = replace(case, image=np.stack([case.brain + 9.0 * (case.labels > 0)] * 4).astype(np.float32))
    held = stored(phase, marked, tmp_path)
    samples = [draw_sample(phase, held, seed, np.random.default_rng(seed)) for seed in range(8)]
    halfway = (held.image[..., 0].max() + held.image[..., 0].min()) / 2 * held.steps[0]
    assert all(labels.any() and dice(image[..., 0] > halfway, labels) > 0.85 for image, labels in samples)
    assert len({labels.numpy().tobytes() for _, labels in samples}) == 8


def test_turning_a_lattice_gives_each_of_a_cubes_48_symmetries():
    lattice = Lattice.regular(torch.eye(4), np.zeros(3, int), (4, 4, 4), 1, CPU)
    turned = [lattice.turned(np.random.default_rng(seed), 3, swaps=True) for seed in range(400)]
    assert len({each.knots.numpy().tobytes() for each in turned}) == 48
    assert {shift for each in turned for shift in each.shifts} == {-2, -1, 0, 1, 2}


def test_a_users_view_may_cut_its_own_samples(case, tmp_path, monkeypatch):
    class Corner(View):
        side = 8

        def identity(self, focused):
            return None

        def place(self, scan, tumour, gamma, rotation=None):
            return AffineMap.around(scan.support, scan.spacing_mm, rotation, size=48)

        def draw(self, image, labels, rng):
            return image[:, 20:28, 20:28, 20:28], labels[20:28, 20:28, 20:28]

    monkeypatch.setitem(VIEWS, "corner", Corner)
    phase, scan = phase_of(view__name="corner", augment__orientations="none"), Scan.of(case, "zscore")
    image, _ = draw_sample(phase, stored(phase, case, tmp_path), 0, np.random.default_rng(0))
    expected = phase.view.place(scan, None, 1).to_cube(scan.image)[:, 20:28, 20:28, 20:28]
    torch.testing.assert_close(image.movedim(-1, 0), expected, atol=0.01, rtol=0)


def numbered_shards(folder, count, shape=(8, 8, 8), maps=2):
    """Each case's intensity is its number, and its label at a map's knots is that map's."""
    paths = tuple(str(folder / f"{number}.parquet") for number in range(count))
    labels = (torch.arange(shape[0]) % 256).byte()[:, None, None].expand(shape)
    for number, path in enumerate(paths):
        scan = {"image": torch.full((*shape, 4), number).short(), "steps": torch.ones(4), "labels": labels}
        knots = [torch.tensor([32 * at, 32, 32]).short().view(3, 1, 1, 1).expand(3, 33, 33, 33) for at in range(maps)]
        shards.write_shard(path, [(0, scan | {"spacing_mm": torch.ones(3)}), *((1, {"knots": k}) for k in knots)])
    return paths


def drawn(feed, steps, **options):
    """The case and the map of each sample."""
    batches = feed.batches(steps, CPU, **options)
    return [(round(float(i.mean())), int(m.max())) for b in batches for i, m in zip(b.images, b.labels, strict=True)]


@pytest.mark.parametrize("cases", [3, 16])
def test_resident_cases_show_every_map_once_and_are_read_once(tmp_path, monkeypatch, cases):
    reads, read_shard = [], shards.read_shard
    monkeypatch.setattr("omtseg.training.feed.read_shard", lambda path: reads.append(path) or read_shard(path))
    feed = Feed(phase_of(omt__size=8), numbered_shards(tmp_path, cases), str(tmp_path))
    assert sorted(drawn(feed, range(cases))) == [(case, variant) for case in range(cases) for variant in (0, 1)]
    assert len(reads) == cases
    reads.clear()
    drawn(feed, range(2 * cases), rank=1, world=2)
    assert len(reads) == (8 if cases == 16 else 3)  # its own lane, where there are enough cases for two


@pytest.mark.parametrize("resident", [True, False])
def test_samples_depend_neither_on_the_workers_nor_on_where_training_resumed(tmp_path, resident):
    feed = Feed(phase_of(omt__size=8, train__batch=4), numbered_shards(tmp_path, 40), str(tmp_path))
    whole = np.reshape(drawn(feed, range(30), resident=resident), (30, 2, 2, 2))
    for rank in (0, 1):
        assert drawn(feed, range(17, 30), resident=resident, rank=rank, world=2) == list(
            map(tuple, whole[17:, rank].reshape(-1, 2).tolist())
        )


def test_streamed_cases_are_mixed_and_shown_equally_often(tmp_path):
    feed = Feed(phase_of(omt__size=8), numbered_shards(tmp_path, 64), str(tmp_path), case_bytes=1e6)
    assert feed.fits(64e6, world=1) and feed.fits(32e6, world=2) and not feed.fits(63e6, world=1)
    cases = [case for case, _ in drawn(feed, range(128, 128 + 32 * DRAWS_PER_LOAD), resident=False)]
    counts = Counter(cases)
    assert len(counts) > 55 and max(counts.values()) <= 2 * DRAWS_PER_LOAD
    assert min(len(set(cases[at : at + 32])) for at in range(0, len(cases), 32)) > 24


class Uploads(TorchDispatchMode):
    """Counts the bytes that go from the host to PyTorch's `meta` device, which refuses any read of a value."""

    total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if operation.overloadpacket.__name__ == "_to_copy" and arguments[0].is_cpu and result.is_meta:
            self.total += result.nbytes
        return result


@pytest.mark.parametrize(("resident", "most_bytes"), [(True, 1e6), (False, 8e6)])
def test_a_sample_of_a_full_size_scan_moves_little_to_the_device(tmp_path, monkeypatch, resident, most_bytes):
    """The box of a large brain at 1 mm, with 32 maps. The first steps, which bring the cases, are not counted."""
    rows = shards.read_shard(numbered_shards(tmp_path, 1, shape=(150, 185, 150), maps=32)[0])
    rows[0] = {**rows[0], "labels": torch.zeros_like(rows[0]["labels"])}
    monkeypatch.setattr(Feed, "read", lambda *_, **__: rows)
    monkeypatch.setattr("omtseg.training.feed.WINDOW_CASES", 4)
    batches = Feed(phase_of(), ("any",) * 8, "").batches(
        range(4 + DRAWS_PER_LOAD * 2), torch.device("meta"), resident=resident
    )
    for _ in range(4):
        next(batches)
    with Uploads() as uploads:
        samples = sum(len(batch.images) for batch in batches if batch.images.shape == (2, 128, 128, 128, 4))
    assert uploads.total / samples <= most_bytes
    assert resident or uploads.total / samples > 4e6


def test_the_cache_of_remote_shards_keeps_to_its_limit(s3_bucket, tmp_path, monkeypatch):  # noqa: F811
    remote = tuple(f"{s3_bucket}/{number}" for number in range(4))
    for source, target in zip(numbered_shards(tmp_path, 4), remote, strict=True):
        storage.write_bytes(target, data := storage.read_bytes(source))
    monkeypatch.setattr("omtseg.training.shard_cache.KEEP_FREE", 0)
    monkeypatch.setenv("OMTSEG_CACHE_GB", str(1.5 * len(data) / 1e9))
    feed = Feed(phase_of(), remote, str(tmp_path / "caches/one"))
    assert [int(feed.read(shard)[0]["image"].max()) for shard in remote] == [0, 1, 2, 3]
    assert len(storage.list_files(feed.cache)) == 2


def test_a_damaged_copy_never_costs_the_shard_on_s3(s3_bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("omtseg.training.shard_cache.KEEP_FREE", 0)
    storage.write_bytes(remote := f"{s3_bucket}/1", storage.read_bytes(numbered_shards(tmp_path, 2)[1]))
    feed = Feed(phase_of(), (remote,), str(tmp_path / "caches/one"))
    feed.read(remote)
    (copy,) = (tmp_path / "caches/one").iterdir()
    copy.write_bytes(copy.read_bytes()[:-20])
    assert int(feed.read(remote)[0]["image"].max()) == 1
    assert shards.is_whole(remote)


def test_cached_shards_go_even_when_their_process_is_killed(tmp_path):
    folder = tmp_path / "a b; $c"
    folder.mkdir()
    (folder / "copy").touch()
    (tmp_path / "a").touch()
    script = (
        "import os, sys; from omtseg.training.shard_cache import temporary_cache as t\nwith t(sys.argv[1]): os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == 9
    deadline = time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_damaged_and_newer_shards_are_never_read(tmp_path, monkeypatch):
    numbered_shards(tmp_path, 2)
    cut, altered = tmp_path / "0.parquet", tmp_path / "1.parquet"
    cut.write_bytes(cut.read_bytes()[:-20])
    data = bytearray(altered.read_bytes())
    data[150] ^= 1
    altered.write_bytes(data)
    for path in (cut, altered):
        assert not shards.is_whole(str(path))
        with pytest.raises(shards.DamagedShardError):
            shards.read_shard(str(path))
    (path,) = numbered_shards(tmp_path, 1)
    monkeypatch.setattr(shards, "FORMAT", 0)
    with pytest.raises(InputError, match="Upgrade"):
        shards.read_shard(path)


class Reads(TorchDispatchMode):
    """Lists the operations whose values the host needs, and for which it would wait on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        masks = operation != torch.ops.aten.index.Tensor or any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if masks and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            self.names.append(operation.name())
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("optimiser", ["muon", "adamw", "sgd"])
def test_a_step_reads_nothing_back_from_its_device(tmp_path, optimiser):
    phase = phase_of(omt__size=8, network__widths=[8, 8], train__optimiser=optimiser)
    trainer, batches = Trainer(phase, CPU), list(Feed(phase, numbered_shards(tmp_path, 2), "").batches(range(2), CPU))
    with Reads() as reads:
        for batch in batches:
            trainer.step(batch, 1e-3)
        assert not reads.names
        trainer.synchronise()
    assert reads.names


def test_one_streamed_epoch_shows_every_case(tmp_path):
    feed = Feed(phase_of(omt__size=8, train__epochs=1), numbered_shards(tmp_path, 64), str(tmp_path))
    assert sorted(case for case, _ in drawn(feed, range(feed.steps_per_epoch), resident=False)) == list(range(64))


def test_fresh_maps_smooth_the_scan_as_stored_ones_do(case, tmp_path):
    fresh, kept = (stored(phase_of(omt__size=24, train__fresh_views=on), case, tmp_path) for on in (True, False))
    assert fresh.smoothed is not None and fresh.widest_mm == pytest.approx(kept.widest_mm, rel=0.1)


def test_training_follows_the_overrides_of_a_view_built_on_omt(case, tmp_path, monkeypatch):
    class Mine(OmtView):
        def place(self, scan, tumour, gamma, rotation=None):
            return super().place(scan, tumour, 3, rotation)

        def draw(self, image, labels, rng):
            return image[:, 8:24, 8:24, 8:24], labels[8:24, 8:24, 8:24]

    monkeypatch.setitem(VIEWS, "mine", Mine)
    phase, scan = phase_of(view__name="mine", omt__size=32, augment__orientations="none"), Scan.of(case, "zscore")
    image, _ = draw_sample(phase, stored(phase, case, tmp_path), 0, np.random.default_rng(0))
    expected = phase.view.place(scan, None, 1).to_cube(scan.image)[:, 8:24, 8:24, 8:24]
    assert (image.movedim(-1, 0) - expected).abs().mean() < 0.05 * expected.std()
