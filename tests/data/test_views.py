import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.stats
import torch

from omtseg import storage
from omtseg.config import layers
from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.settings import Settings
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.scan import Scan
from omtseg.data.views import VIEWS
from omtseg.data.views.affine import rotation_by
from omtseg.errors import InputError
from omtseg.metrics import dice
from omtseg.models.phase import phases_of
from omtseg.training import shards
from omtseg.training.feed import Feed
from omtseg.training.samples import training_samples, varied_tumour
from tests.s3 import s3_bucket, s3_server  # noqa: F401


@pytest.fixture(scope="module")
def case(phantoms):
    return read_case(find_cases(str(phantoms)).cases[0], with_labels=True)


def main_phase(changes=None):
    return phases_of(layers.apply(Settings(), changes or {}), GLIOMA.with_sequences(GLIOMA_SEQUENCES))[-1]


def view_of(name, **more):
    return main_phase({"view.name": name, "omt.size": 48, "view.window": 32, **more}).view


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("rotation", [None, rotation_by([20, -25, 10])])
def test_a_tumour_survives_the_way_there_and_back(case, name, rotation):
    view, scan, tumour = view_of(name), Scan.of(case, "zscore"), torch.from_numpy(case.labels > 0)
    placement = view.place(scan, tumour if view.magnifies else None, 1.75, rotation)
    # With the identity for a network, the view's own windows and slices must rebuild its input.
    cube = view.infer(torch.clone, placement.to_cube(tumour[None]).float(), stride=16)
    assert dice((view.restore(placement.state()).to_brain(cube)[0] >= 0.5).numpy(), tumour.numpy()) > 0.93


def test_patches_keep_voxels_whole_and_pad_small_volumes(case):
    scan = Scan.of(case, "zscore")
    placement = view_of("patches", **{"view.window": 64}).place(scan, None, 0)
    cube = placement.to_cube(scan.image)
    assert min(cube.shape[1:]) >= 64
    torch.testing.assert_close(placement.to_brain(cube), scan.image, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scaling", ["zscore", "robust", "minmax", "equalise"])
def test_scaling_ignores_the_scanners_gain_and_survives_a_constant_channel(case, scaling):
    from dataclasses import replace

    image = case.image * 8
    image[1] = case.brain
    plain, other = Scan.of(case, scaling).image, Scan.of(replace(case, image=image), scaling).image
    torch.testing.assert_close(other[0], plain[0])
    assert other.isfinite().all()
    inside = plain[0][case.brain]
    low, high = np.percentile(inside, (10, 90))
    normal_spread = (high - low) / (scipy.stats.norm.ppf(0.9) - scipy.stats.norm.ppf(0.1))
    measured = {"zscore": (inside.mean(), inside.std()), "robust": (inside.median(), normal_spread)}
    assert measured.get(scaling, (inside.min(), inside.max())) == pytest.approx((0, 1), abs=0.01)


def test_the_label_never_shapes_a_cube(case):
    from dataclasses import replace

    phase = main_phase({"omt.size": 16, "omt.gammas": [1, 2], "view.rotation_degrees": 30})
    scan = Scan.of(case, "zscore")
    one, other = (
        list(training_samples(phase, scan, labelled, scan.equalised**8, seed=1))
        for labelled in (case, replace(case, labels=case.labels[::-1].copy()))
    )
    for (_, first), (_, second) in zip(one, other, strict=True):
        assert torch.equal(first["image"], second["image"])
        assert not torch.equal(first["labels"], second["labels"])


def numbered_shards(folder, count):
    paths = tuple(str(folder / f"{number}.parquet") for number in range(count))
    for number, path in enumerate(paths):
        images = [torch.full((8, 8, 8, 4), 10.0 * number + variant).half() for variant in range(2)]
        shards.write_shard(path, [(1, {"image": image, "labels": torch.zeros(8, 8, 8).byte()}) for image in images])
    return paths


def test_batches_show_every_variant_and_do_not_depend_on_the_workers(tmp_path):
    feed = Feed(main_phase({"train.batch": 4}), numbered_shards(tmp_path, 6), str(tmp_path))
    whole = list(feed.batches(range(3)))
    assert sorted(np.concatenate([b.images[:, 0, 0, 0, 0] for b in whole])) == [
        10 * n + v for n in range(6) for v in (0, 1)
    ]
    halves = [next(feed.batches([2], rank, 2)) for rank in (0, 1)]
    assert torch.equal(torch.cat([half.images for half in halves]), whole[2].images)
    assert halves[0].seeds + halves[1].seeds == whole[2].seeds


def test_the_cache_of_remote_shards_keeps_to_its_limit(s3_bucket, tmp_path, monkeypatch):  # noqa: F811
    remote = tuple(f"{s3_bucket}/{number}" for number in range(4))
    for source, target in zip(numbered_shards(tmp_path, 4), remote, strict=True):
        storage.write_bytes(target, data := storage.read_bytes(source))
    monkeypatch.setattr("omtseg.training.shard_cache.KEEP_FREE", 0)
    monkeypatch.setenv("OMTSEG_CACHE_GB", str(1.5 * len(data) / 1e9))
    feed = Feed(main_phase(), remote, str(tmp_path / "caches/one"))
    assert [int(feed.read(shard)["image"].max()) for shard in remote] == [0, 10, 20, 30]
    assert len(storage.list_files(feed.cache)) == 2


def test_a_damaged_copy_never_costs_the_shard_on_s3(s3_bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("omtseg.training.shard_cache.KEEP_FREE", 0)
    storage.write_bytes(remote := f"{s3_bucket}/1", storage.read_bytes(numbered_shards(tmp_path, 2)[1]))
    feed = Feed(main_phase(), (remote,), str(tmp_path / "caches/one"))
    feed.read(remote)
    (copy,) = (tmp_path / "caches/one").iterdir()
    copy.write_bytes(copy.read_bytes()[:-20])
    assert int(feed.read(remote)["image"].max()) == 10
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
            shards.read_sample(str(path), 0)
    (path,) = numbered_shards(tmp_path, 1)
    monkeypatch.setattr(shards, "FORMAT", 0)
    with pytest.raises(InputError, match="Upgrade"):
        shards.read_sample(path, 0)


def test_a_varied_tumour_never_wraps_round_the_grid():
    probability = torch.zeros(20, 20, 20)
    probability[:4, :4, -4:] = 1
    masks = [varied_tumour(probability, (1, 1, 1), np.random.default_rng(seed)) for seed in range(40)]
    assert not any(mask[15:].any() or mask[:, 15:].any() or mask[..., :5].any() for mask in masks)
    assert len({int(mask.sum()) for mask in masks}) > 5
