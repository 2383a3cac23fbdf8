"""The checks by anatomy, on phantoms with one known fault each."""

import functools
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from omtseg.config.schemes import SCHEMES, build_task
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data import anatomy
from omtseg.data.phantoms import make_phantom
from omtseg.errors import InputError
from omtseg.metrics.boxes import bounding_box
from tests.data.cases import read_only, save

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


def label_reasons(labels, names=GLIOMA_SEQUENCES, trust=True, task=SCHEMES["brats2021"], image=IMAGE):
    options = {"task": task, "tumour_voxels": np.count_nonzero(labels), "path": "/scans/seg.nii", "trust": trust}
    scans = dict(zip(names, image, strict=True))
    return anatomy.check_label(labels.astype(np.uint8), scans, BRAIN, SPACING_MM, **options)


def noise(scan, share):
    return np.random.default_rng(0).normal(0, share * scan[BRAIN].mean(), scan.shape)


def z_scored(scan, within):
    return within * (scan - scan[within].mean()) / scan[within].std()


def test_a_clean_case_passes_with_any_of_its_sequences_under_any_names_and_scaling():
    for count in range(1, 5):
        for subset in itertools.combinations(range(4), count):
            assert reasons(IMAGE[list(subset)], [GLIOMA_SEQUENCES[channel] for channel in subset]) == ()
    assert reasons(IMAGE[::-1], OTHER_NAMES) == ()
    assert reasons([BRAIN * (scan - scan[BRAIN].mean()) / scan[BRAIN].std() for scan in IMAGE]) == ()
    assert reasons(IMAGE * 1e30) == reasons(IMAGE * 1e-30) == ()
    assert label_reasons(phantom().labels) == label_reasons(phantom().labels, OTHER_NAMES) == ()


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


BLANKS = {
    "ringing": lambda scan: ndimage.shift(scan, (0.4, 0.3, 0.5), order=3),
    "faint noise": lambda scan: scan + np.abs(noise(scan, 0.002)),
    "noise": lambda scan: scan + noise(scan, 0.04),
    "z-scored ringing": lambda scan: z_scored(ndimage.shift(scan, 0.1, order=3), BRAIN),
    "ringing after z-scoring": lambda scan: ndimage.shift(z_scored(scan, scan > 0), 0.1, order=3),
}


@pytest.mark.parametrize("blank", BLANKS)
@pytest.mark.parametrize("channel, axis, name", [(0, 2, "flair"), (3, 1, "adc")])
def test_ringing_and_noise_cover_nothing(channel, axis, name, blank):
    names, kept = (name, "t1"), np.indices(BRAIN.shape)[axis] < 30
    assert reasons([BLANKS[blank](IMAGE[channel]) * BRAIN, IMAGE[1]], names) == ()
    (reason,) = reasons([BLANKS[blank](IMAGE[channel] * kept) * BRAIN, IMAGE[1]], names)
    share = re.fullmatch(rf"{name} covers only (\d+)% of the brain", reason)[1]
    assert 0 <= int(share) - round(100 * kept[BRAIN].mean()) <= 12  # the first lobes of ringing pass for tissue


def test_large_black_ventricles_are_covered():
    fluid = ndimage.distance_transform_edt(BRAIN, sampling=SPACING_MM) > 27
    assert fluid.sum() > 0.08 * BRAIN.sum()
    flair = np.where(fluid, np.abs(noise(IMAGE[0], 0.02)), IMAGE[0])
    assert reasons([flair], ["flair"]) == reasons([IMAGE[2], IMAGE[3] * ~fluid], ["t1ce", "adc"]) == ()


def test_a_brain_cut_off_in_every_sequence_is_flagged():
    expected = ("the scans cover only part of the brain: it is cut off at the top",)
    assert reasons(IMAGE[..., :32], trust=False) == reasons(IMAGE[:1, ..., :32], ("adc",)) == expected


@pytest.mark.parametrize("source, target", list(itertools.combinations(range(4), 2)))
def test_a_near_copy_is_refused(source, target):
    image = replaced(target, 3 * ndimage.shift(IMAGE[source], 0.05, order=1) * BRAIN)
    first, second = OTHER_NAMES[source], OTHER_NAMES[target]
    with pytest.raises(InputError, match=f"{first}.nii, /scans/{second}.nii: {first} and {second} are nearly the same"):
        reasons(image, OTHER_NAMES, trust=False)


COPIES = {
    "moved": lambda scan: ndimage.shift(scan, (0.5, 0.4, -0.3), order=1),
    "turned": lambda scan: ndimage.rotate(scan, 1, reshape=False, order=1),
    "blurred": lambda scan: ndimage.gaussian_filter(scan, 0.8),
    "noisy": lambda scan: scan + noise(scan, 0.1),
    "all at once": lambda scan: ndimage.gaussian_filter(ndimage.shift(scan, 0.3), 0.5) + noise(scan, 0.05),
}


@pytest.mark.parametrize("change", COPIES)
@pytest.mark.parametrize("source, target, pair", [(1, 2, "t1 and t1ce"), (3, 0, "flair and t2")])
def test_an_altered_copy_is_named(source, target, pair, change):
    assert reasons(replaced(target, COPIES[change](IMAGE[source]) * BRAIN)) == (f"{pair} are nearly the same scan",)


UNKNOWN = {
    "inverted T2": lambda: np.maximum(np.percentile(IMAGE[3][BRAIN], 95) - IMAGE[3], 0),
    "mixture": lambda: np.abs(IMAGE[0] / IMAGE[0].mean() - IMAGE[1] / IMAGE[1].mean()),
    "unrelated map": lambda: np.exp(20 * ndimage.gaussian_filter(noise(BRAIN, 1), 3)),
}


@pytest.mark.parametrize("contrast", UNKNOWN)
def test_an_unknown_sequence_raises_no_alarm_and_hides_no_fault(contrast):
    image, names = np.array([*IMAGE, UNKNOWN[contrast]() * BRAIN]), (*GLIOMA_SEQUENCES, "adc")
    assert reasons(image, names) == reasons(image[2::2], names[2::2]) == ()
    assert label_reasons(phantom().labels, names, image=image) == ()
    assert reasons(image[[0, 2, 1, 3, 4]], names) == ("t1 and t1ce seem to be swapped",)


def test_a_dark_layer_in_an_unknown_sequence_is_no_bone():
    under_mm = ndimage.distance_transform_edt(BRAIN, sampling=SPACING_MM)
    layer = (under_mm > 6) & (under_mm <= 12)
    front = np.indices(BRAIN.shape)[1] > 40
    image = [IMAGE[2] * np.where(layer & front, 0.2, 1), IMAGE[3] * np.where(layer, 0.1, 1)]
    assert "skull" in reasons(image, ("t1ce", "t2"))[0]
    assert "skull" not in " ".join(reasons(image, ("t1ce", "adc")))


def test_a_moved_unknown_sequence_is_named():
    found = reasons([*IMAGE, np.roll(UNKNOWN["inverted T2"]() * BRAIN, 2, 1)], (*GLIOMA_SEQUENCES, "adc"))
    assert re.fullmatch("adc does not align with the other sequences: it lies about [567] mm off", *found)


def test_every_wrong_order_says_which_sequence_is_which():
    for subset in (*itertools.combinations(range(4), 2), (0, 1, 3), (0, 1, 2, 3)):
        names = [GLIOMA_SEQUENCES[channel] for channel in subset]
        for order in list(itertools.permutations(subset))[1:]:
            wrong = {
                name: GLIOMA_SEQUENCES[c] for name, c in zip(names, order, strict=True) if name != GLIOMA_SEQUENCES[c]
            }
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


@pytest.mark.parametrize(
    "true_mm, shape, origin_mm, is_flagged",
    [
        ((1, 1, 1), None, 0, False),
        ((1.25, 1.25, 1.25), None, 0, True),
        ((1, 1, 1.5), None, 0, True),
        ((1.25, 1.25, 1.25), None, -70, False),  # a child's brain, in a header that someone filled in
        ((1.25, 1.25, 1.25), (240, 240, 155), 0, False),  # and on BraTS's grid
    ],
)
def test_an_identity_affine_is_believed_only_for_an_adult_brain(tmp_path, true_mm, shape, origin_mm, is_flagged):
    scan = ndimage.zoom(IMAGE[2][bounding_box(BRAIN)], np.divide(SPACING_MM, true_mm), order=0).astype(np.int16)
    scan = np.pad(scan, [(0, extra) for extra in np.subtract(shape or scan.shape, scan.shape)])
    affine = np.eye(4)
    affine[:3, 3] = origin_mm
    save(tmp_path / "p1" / "t1ce.nii", scan, affine)
    found = read_only(tmp_path, with_labels=False, modalities=["t1ce"]).review_reasons
    assert ["seems wrong (the headers hold only the identity affine)" in reason for reason in found] == [
        True
    ] * is_flagged


@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
def test_a_skull_is_found_after_normalisation(channels):
    image = np.pad(IMAGE[channels], [(0, 0), *[(6, 6)] * 3])
    gap_mm = ndimage.distance_transform_edt(image[0] == 0, sampling=SPACING_MM)
    white = np.percentile(IMAGE[channels][:, BRAIN], 75, axis=1).reshape(-1, 1, 1, 1)
    # Thick slices mix bone with what lies beside it, so that it is well above the air.
    layers = np.select([gap_mm == 0, gap_mm <= 9, gap_mm <= 18], [0, 0.22, 1], 0.01)
    head = image + white * layers * np.random.default_rng(0).uniform(0.9, 1, image.shape)
    names = [GLIOMA_SEQUENCES[channel] for channel in channels]
    for scans in (head, [z_scored(scan, scan > 0) for scan in head]):
        with pytest.raises(InputError, match="so the skull is still on"):
            reasons(scans, names, trust=False)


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


@pytest.mark.parametrize("labels", [phantom().labels[::-1], phantom().labels[:, :, ::-1], phantom(3).labels])
def test_a_mirrored_or_foreign_label_does_not_fit(labels):
    assert np.logical_and(labels, phantom().labels).sum() < 0.6 * np.count_nonzero(labels)
    assert label_reasons(labels)[0].startswith("the label does not fit the scans")


def test_a_label_is_refused_only_where_a_flair_must_show_it():
    mirrored = phantom().labels[:, ::-1]
    with pytest.raises(InputError, match=r"seg.nii: the label does not fit the scans.*mirrored"):
        label_reasons(mirrored, trust=False)
    for name, channel in (("t2", 3), ("t1ce", 2)):
        assert "does not fit" in label_reasons(mirrored, [name], trust=False, image=IMAGE[[channel]])[0]


@pytest.mark.parametrize("task", [SCHEMES["binary"], build_task("cavity", {"cavity": 1})], ids=lambda task: task.name)
def test_one_class_is_judged_only_on_sequences_that_must_show_it(task):
    labels = phantom().labels
    for mask in (labels > 0, labels > 1, labels == 2):
        assert label_reasons(mask, task=task) == ()
    assert "does not fit" in label_reasons(labels[:, ::-1] > 0, task=task)[0]
    unseen = make_phantom(0, BRAIN.shape, SPACING_MM, tumour=False).image[[2]]
    for name in ("t1ce", "adc"):
        assert label_reasons(labels > 0, [name], task=task, image=unseen) == ()


def test_a_cavity_beside_a_tumour_passes_unless_it_enhances():
    task = SCHEMES["brats2024"]
    assert label_reasons(np.array([0, 1, 4, 3])[phantom().labels], task=task) == ()
    assert "its cavity is brighter" in label_reasons(np.array([0, 1, 2, 4])[phantom().labels], task=task)[0]


def test_necrosis_alone_may_be_a_binary_mask():
    (reason,) = label_reasons(2 * (phantom().labels > 0), trust=False)
    assert "only the value 1" in reason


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
