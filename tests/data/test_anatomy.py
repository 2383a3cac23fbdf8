"""The checks by anatomy, on phantoms with one known fault each."""

import functools
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from omtseg.data import anatomy
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.labels import from_depth
from omtseg.data.phantoms import make_phantom
from omtseg.errors import InputError

SPACING_MM = (3.0, 3.0, 3.0)
OTHER_NAMES = ("adc", "swi", "pd", "dwi")


@functools.cache
def phantom(seed=0):
    return make_phantom(seed, (56, 64, 56), SPACING_MM)


IMAGE = phantom().image
BRAIN = IMAGE[0] > 0


def reasons(image, names=GLIOMA_SEQUENCES, spacing_mm=SPACING_MM, trust=True):
    image = np.asarray(image, np.float32)
    paths = {name: f"/scans/{name}.nii" for name in names}
    return anatomy.check_scans(image, (image != 0).any(axis=0), spacing_mm, paths, trust=trust)


def replaced(channel, volume):
    image = IMAGE.copy()
    image[channel] = volume
    return image


def label_reasons(depth, names=GLIOMA_SEQUENCES, trust=True):
    image = dict(zip(names, IMAGE, strict=False))
    values, voxels = from_depth(depth, "brats2021"), np.count_nonzero(depth)
    options = {"scheme": "brats2021", "tumour_voxels": voxels, "path": "/scans/seg.nii", "trust": trust}
    return anatomy.check_label(values, depth, image, BRAIN, SPACING_MM, **options)


def test_a_clean_case_passes_with_any_of_its_sequences_under_any_names_and_scaling():
    for count in range(1, 5):
        for subset in itertools.combinations(range(4), count):
            assert reasons(IMAGE[list(subset)], [GLIOMA_SEQUENCES[channel] for channel in subset]) == ()
    assert reasons(IMAGE[::-1], OTHER_NAMES) == ()
    assert reasons([BRAIN * (scan - scan[BRAIN].mean()) / scan[BRAIN].std() for scan in IMAGE]) == ()
    assert reasons(IMAGE * 1e30) == reasons(IMAGE * 1e-30) == ()
    assert label_reasons(phantom().depth) == label_reasons(phantom().depth, OTHER_NAMES) == ()


@pytest.mark.parametrize("one_mask", [False, True])
@pytest.mark.parametrize("channel, axis", [(0, 0), (1, 1), (2, 2), (3, 1)])
def test_a_moved_sequence_is_named_with_its_move(channel, axis, one_mask):
    def reason(volume):
        (found,) = reasons(replaced(channel, volume * BRAIN if one_mask else volume))
        assert found.startswith(f"{GLIOMA_SEQUENCES[channel]} does not align with the other sequences: ")
        return found

    scan = IMAGE[channel]
    assert reason(np.roll(scan, 2, axis)).endswith("it lies about 6 mm off")
    assert reason(np.flip(scan, axis)).endswith(("left to right", "front to back", "top to bottom")[axis])
    turned = ndimage.rotate(scan, 10, (axis, (axis + 1) % 3), reshape=False, order=1)
    assert 7 <= int(re.search(r"rotated by about (\d+)°", reason(turned))[1]) <= 13


def test_two_sequences_of_any_name_are_compared():
    assert reasons([np.roll(IMAGE[0], 2, 2), IMAGE[3]], ("adc", "swi"))[0] in {
        "adc does not align with swi: it lies about 6 mm off",
        "swi does not align with adc: it lies about 6 mm off",
    }


@pytest.mark.parametrize("channel, axis", [(0, 2), (2, 0), (3, 1)])
@pytest.mark.parametrize("background", [0, -7])
def test_partial_coverage_is_measured_and_flagged(channel, axis, background):
    kept = np.indices(BRAIN.shape)[axis] < 32
    image = replaced(channel, BRAIN * (IMAGE[channel] * kept + background))
    (reason,) = reasons(image, trust=False)
    share = re.fullmatch(rf"{GLIOMA_SEQUENCES[channel]} covers only (\d+)% of the brain", reason)[1]
    assert int(share) == pytest.approx(100 * kept[BRAIN].mean(), abs=2)


def test_a_brain_cut_off_in_every_sequence_is_flagged():
    expected = ("the scans cover only part of the brain: it is cut off at the top",)
    assert reasons(IMAGE[..., :32], trust=False) == reasons(IMAGE[:1, ..., :32], ("adc",)) == expected


@pytest.mark.parametrize("source, target", list(itertools.combinations(range(4), 2)))
def test_a_near_copy_is_refused(source, target):
    image = replaced(target, 3 * ndimage.shift(IMAGE[source], 0.05, order=1) * BRAIN)
    first, second = OTHER_NAMES[source], OTHER_NAMES[target]
    with pytest.raises(InputError, match=f"{first}.nii, /scans/{second}.nii: {first} and {second} are nearly the same"):
        reasons(image, OTHER_NAMES, trust=False)


def test_every_wrong_order_says_which_sequence_is_which():
    for subset in (*itertools.combinations(range(4), 2), (0, 1, 3), (0, 1, 2, 3)):
        names = [GLIOMA_SEQUENCES[channel] for channel in subset]
        for order in list(itertools.permutations(subset))[1:]:
            wrong = {name: GLIOMA_SEQUENCES[c] for name, c in zip(names, order, strict=True) if name != GLIOMA_SEQUENCES[c]}
            (reason,) = reasons(IMAGE[list(order)], names)
            if len(wrong) == 2:
                assert reason == f"{' and '.join(wrong)} seem to be swapped"
            else:
                assert dict(re.findall(r"(\w+) looks like (\w+)", reason)) == wrong


def test_trust_turns_a_refusal_into_a_reason_that_names_no_file():
    swapped = IMAGE[[0, 2, 1, 3]]
    with pytest.raises(InputError, match=r"t1.nii, /scans/t1ce.nii: t1 and t1ce seem to be swapped.*--trust-names"):
        reasons(swapped, trust=False)
    assert reasons(swapped, trust=True) == ("t1 and t1ce seem to be swapped",)


@pytest.mark.parametrize("axis", range(3))
def test_a_strong_bias_field_is_flagged_and_a_usual_one_is_not(axis):
    position = np.indices(BRAIN.shape)[axis] - np.argwhere(BRAIN)[:, axis].mean()
    position /= np.ptp(np.percentile(position[BRAIN], (5, 95)))
    assert reasons(IMAGE * 1.3**position) == ()
    (reason,) = reasons(replaced(0, IMAGE[0] * 3**position), OTHER_NAMES, trust=False)
    assert float(re.fullmatch(r"a strong bias field .* ([\d.]+) times .* in adc", reason)[1]) == pytest.approx(3, 0.2)


@pytest.mark.parametrize(
    "spacing_mm, outcome",
    [
        ((2.1, 2.1, 2.1), "passed"),  # a newborn's brain
        ((3.4, 3.4, 3.4), "passed"),
        ((1, 1, 1), "flagged"),
        ((3, 3, 1.5), "flagged"),
        ((4, 4, 4), "flagged"),
        ((0.3, 0.3, 0.3), "refused"),
        ((6, 6, 6), "refused"),
    ],
)
def test_a_brain_has_a_possible_size(spacing_mm, outcome):
    found = reasons(IMAGE, spacing_mm=spacing_mm)
    if outcome == "passed":
        assert found == ()
        return
    brain_ml = re.fullmatch(r"the brain measures ([\d,.]+) mL .* voxel size .* seems wrong.*", *found)[1]
    assert float(brain_ml.replace(",", "")) == pytest.approx(BRAIN.sum() * np.prod(spacing_mm) / 1000, 0.05)
    if outcome == "refused":
        with pytest.raises(InputError, match="voxel size"):
            reasons(IMAGE, spacing_mm=spacing_mm, trust=False)
    else:
        assert reasons(IMAGE, spacing_mm=spacing_mm, trust=False) == found


def test_a_halo_is_a_skull_only_under_a_scalp():
    image = np.pad(IMAGE, [(0, 0), *[(3, 3)] * 3])
    gap_mm = ndimage.distance_transform_edt(image[0] == 0, sampling=SPACING_MM)
    noise = np.random.default_rng(0).uniform(0.5, 1, image.shape)
    for halo_mm in (9, 100):
        assert reasons(image + 20 * noise * ((gap_mm > 0) & (gap_mm <= halo_mm))) == ()
    head = image + noise * (20 * (gap_mm > 0) + 1000 * ((gap_mm > 9) & (gap_mm <= 15)))
    with pytest.raises(InputError, match="the skull is still on"):
        reasons(head, trust=False)
    assert "the skull is still on" in reasons(head)[0]


@pytest.mark.parametrize("depth", [phantom().depth[::-1], phantom().depth[:, :, ::-1], phantom(3).depth])
def test_a_mirrored_or_foreign_label_does_not_fit(depth):
    assert np.logical_and(depth, phantom().depth).sum() < 0.6 * np.count_nonzero(depth)
    assert label_reasons(depth)[0].startswith("the label does not fit the scans")


def test_a_label_is_refused_only_where_a_flair_must_show_it():
    mirrored = phantom().depth[:, ::-1]
    with pytest.raises(InputError, match=r"seg.nii: the label does not fit the scans.*mirrored"):
        label_reasons(mirrored, trust=False)
    assert "does not fit" in label_reasons(mirrored, OTHER_NAMES, trust=False)[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.tuples(*[st.sampled_from([1, 2, 5, 22])] * 3),
    st.integers(1, 3),
    st.sampled_from([1, 2, 1000]),
    st.floats(0.05, 20),
)
def test_any_array_is_judged_without_an_error(shape, channels, levels, voxel_mm):
    rng = np.random.default_rng(0)
    image = rng.integers(1, levels + 1, (channels, *shape)).astype(np.float32)
    found = reasons(image, GLIOMA_SEQUENCES[:channels], (voxel_mm,) * 3)
    assert found and "nan" not in " ".join(found)  # no box of noise passes for a brain
