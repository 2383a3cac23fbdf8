"""Stripped scans whose background is not one constant give the brain of the clean scan."""

import functools

import numpy as np
import pytest
from scipy import ndimage

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.images.background import is_plain
from omtseg.data.phantoms import make_phantom
from omtseg.errors import InputError
from tests.data.cases import read_only, write_case


@functools.cache
def clean():
    phantom = make_phantom(1, (46, 52, 42), (3.5, 3.5, 3.5))
    return np.pad(phantom.image.astype(np.float32), [(0, 0), *[(8, 8)] * 3]), phantom.affine


def read(folder, volumes, affine=None):
    affine = clean()[1] if affine is None else affine
    write_case(folder, affine=affine, seg=None, **dict(zip(GLIOMA_SEQUENCES, volumes, strict=True)))
    case = read_only(folder, with_labels=False)
    image, brain = np.zeros((4, *case.frame.grid.shape), np.float32), np.zeros(case.frame.grid.shape, bool)
    image[:, *case.frame.box], brain[case.frame.box] = case.image, case.brain
    return image, brain


def noisy(volume, share):
    return volume + np.random.default_rng(int(volume.sum())).normal(0, share * volume[volume > 0].mean(), volume.shape)


def padded(volume, margins=((4, 4), (4, 4), (0, 0))):
    inner = tuple(slice(low, size - high) for (low, high), size in zip(margins, volume.shape, strict=True))
    return np.pad(volume[inner], margins)


def z_scored(volume):
    return (volume - volume.mean()) / volume.std()


EXACT = {
    "NaN": lambda volume: np.where(volume > 0, volume, np.nan),
    "infinite": lambda volume: np.where(volume > 0, volume, -np.inf),
    "NaN beyond the field of view": lambda volume: np.where(np.arange(volume.shape[2]) < 3, np.nan, volume),
    "rounding noise": lambda volume: noisy(volume, 1e-9),
    "z-scored, then padded": lambda volume: padded(z_scored(volume)),
    "padded by one slice": lambda volume: padded(z_scored(volume), ((0, 0), (0, 0), (0, 1))),
    "padded with -1000": lambda volume: padded(volume + 1000) - 1000,
}


@pytest.mark.parametrize("change", EXACT)
def test_the_brain_is_found_exactly_and_keeps_its_values(tmp_path, change):
    changed = np.array([EXACT[change](volume) for volume in clean()[0]], np.float32)
    image, brain = read(tmp_path, changed)
    assert np.array_equal(brain, clean()[0][0] > 0)
    assert np.array_equal(image, np.where(brain, changed, 0))


@pytest.mark.parametrize(
    "change",
    [
        lambda volume: noisy(volume, 0.005).round().astype(np.int16),
        lambda volume: noisy(volume, 0.05),
        lambda volume: np.abs(noisy(volume, 0.03)),
        lambda volume: padded(noisy(volume, 0.02).clip(0)),
    ],
)
def test_noise_leaves_the_brain_within_three_percent(tmp_path, change):
    _, brain = read(tmp_path, map(change, clean()[0]))
    assert np.count_nonzero(brain ^ (clean()[0][0] > 0)) < 0.03 * brain.sum()


@pytest.mark.parametrize(
    "order, shift, stored",
    [
        (3, 0.2, lambda volume: volume),
        (5, (0.5, -0.3, 0.4), z_scored),
        (2, (0, 0, 0.3), lambda volume: volume.clip(0)),
        (3, 0.4, lambda volume: volume.round().astype(np.int16)),
    ],
)
@pytest.mark.parametrize("affected", [range(4), [2]])
def test_the_ringing_of_splines_is_no_brain(tmp_path, order, shift, stored, affected):
    volumes = [
        stored(ndimage.shift(volume, shift, order=order)) if channel in affected else volume
        for channel, volume in enumerate(clean()[0])
    ]
    _, brain = read(tmp_path, volumes)
    original = clean()[0][0] > 0
    assert not (brain & ~ndimage.binary_dilation(original, np.ones((3, 3, 3)))).any()
    assert brain[ndimage.binary_erosion(original)].all()


def test_a_sequence_that_covers_half_the_brain_keeps_its_own_outline(tmp_path):
    flair, *others = clean()[0]
    half = flair * (np.arange(flair.shape[2]) < 34)
    write_case(tmp_path, affine=clean()[1], flair=noisy(half, 1e-6), t1=others[0], t1ce=others[1], t2=others[2])
    case = read_only(tmp_path, with_labels=False, trust=True)
    assert len(np.unique(case.image[0][case.brain & (half == 0)[case.frame.box]])) == 1


def test_a_dark_rim_that_stripping_left_is_kept():
    flair = clean()[0][0]
    rimmed = np.where(ndimage.binary_dilation(flair > 0) & (flair == 0), 0.02 * flair[flair > 0].mean(), flair)
    assert is_plain(rimmed[ndimage.find_objects((rimmed > 0).astype(int))[0]], 0, (3.5, 3.5, 3.5))


def test_a_head_in_noisy_air_is_not_taken_for_a_brain(tmp_path, monkeypatch):
    monkeypatch.setattr("omtseg.data.extra.find_spec", lambda name: None)
    gap_mm = ndimage.distance_transform_edt(clean()[0][0] == 0, sampling=3.5)
    shell = 0.03 * ((gap_mm > 0) & (gap_mm <= 10)) + 1.2 * ((gap_mm > 10) & (gap_mm <= 16))
    heads = [np.abs(noisy(volume + shell * volume[volume > 0].mean(), 0.02)) for volume in clean()[0]]
    with pytest.raises(InputError, match="has the skull on"):
        read(tmp_path, heads)


def test_nan_in_much_of_the_brain_is_refused_whatever_the_background(tmp_path):
    volumes = np.where(clean()[0] > 0, clean()[0], np.nan)
    volumes[3, 20:42, 22:46, 20:38] = np.nan
    with pytest.raises(InputError, match=r"_t2.nii.gz holds .* NaN or infinite voxels inside the brain"):
        read(tmp_path, volumes)
