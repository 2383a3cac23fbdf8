import gzip
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from scipy.spatial.transform import Rotation

from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.case import read_case
from omtseg.data.images import nifti
from omtseg.data.labels import by_region, to_values
from omtseg.data.masks import read_mask, read_note
from omtseg.data.survey import fingerprints_of
from omtseg.errors import InputError
from omtseg.metrics.boxes import bounding_box
from tests.data.cases import VALUES, assert_is_phantom, labels, only_files, phantom, read_only, save, write_case

FLAIR, T1, T1CE, T2 = phantom().image


def test_a_case_is_cropped_with_a_margin_and_knows_its_place(tmp_path):
    padded = np.pad(phantom().image, [(0, 0), (5, 0), (0, 7), (3, 3)])
    write_case(tmp_path, seg=None, **dict(zip(GLIOMA_SEQUENCES, padded, strict=True)))
    case = pickle.loads(pickle.dumps(read_only(tmp_path, with_labels=False)))
    voxels = np.argwhere(padded[0])
    low, high = np.maximum(voxels.min(0) - 2, 0), np.minimum(voxels.max(0) + 3, padded.shape[1:])
    assert np.array_equal(case.image, padded[:, *map(slice, low, high)])
    assert case.image.dtype == np.float32 and case.image.flags.c_contiguous and case.image.flags.writeable
    assert np.array_equal(case.brain, case.image[0] > 0)
    assert case.spacing_mm == (5.0, 5.5, 5.25)
    assert np.allclose(case.frame.affine @ [0, 0, 0, 1], phantom().affine @ [*low, 1])


@pytest.mark.parametrize("scheme", VALUES)
def test_every_scheme_gives_the_same_regions(tmp_path, scheme):
    write_case(tmp_path, "patient", seg=labels(scheme))
    case = read_only(tmp_path, labels=scheme)
    assert_is_phantom(case)
    nested = {region: (phantom().labels > index).sum() for index, region in enumerate(("WT", "TC", "ET"))}
    extra = {"brats2024": {"RC": 0}, "brats2024-ped": {"CC": 0}}.get(scheme, {})
    assert by_region(case.class_voxels, case.task) == nested | extra
    assert np.array_equal(to_values(phantom().labels, SCHEMES[scheme]), labels(scheme))


@pytest.mark.parametrize(
    "real, declared",
    [
        pair
        for pair in itertools.permutations(VALUES, 2)
        # LUMIERE's labels read as a child's keep ET in place, and only turn the oedema into core.
        if VALUES[pair[0]] != VALUES[pair[1]] and pair != ("lumiere", "brats2024-ped")
    ],
)
def test_a_wrong_declaration_is_refused(tmp_path, real, declared):
    write_case(tmp_path, "patient", seg=labels(real))
    with pytest.raises(InputError, match=r"patient: .*patient_seg.nii.gz.*--labels SCHEME"):
        read_only(tmp_path, labels=declared)


def test_the_values_1_2_and_4_need_no_declaration_when_4_enhances(tmp_path):
    write_case(tmp_path, "patient")
    case = read_only(tmp_path)
    assert case.task.name == "brats2021"
    assert_is_phantom(case)


def test_a_cavity_is_no_tumour_and_a_cyst_is_core(tmp_path):
    path = save(tmp_path / "mask.nii", np.arange(8, dtype=np.uint8).reshape(2, 2, 2) % 5)
    expected = {
        "brats2024": {"WT": [1, 2, 3], "TC": [1, 3], "ET": [3], "RC": [4]},
        "brats2024-ped": {"WT": [1, 2, 3, 4], "TC": [1, 2, 3], "ET": [1], "CC": [3]},
    }
    for scheme, stored_values in expected.items():
        mask = read_mask(path, SCHEMES[scheme])
        first = mask.labels.ravel()[:5]  # these store 0 to 4
        assert stored_values == {
            region: np.flatnonzero(np.isin(first, mask.task.indices(region))).tolist()
            for region in mask.task.region_names
        }


def with_voxel(volume, value):
    changed = volume.astype(np.float32)
    changed[15, 17, 14] = value
    return changed


@pytest.mark.parametrize(
    "name, seg, message",
    [
        ("patient", labels("brats2023"), "nothing names its label scheme.*--labels"),
        ("patient", np.array([0, 2, 4, 1], np.uint8)[phantom().labels], "nothing names its label scheme"),  # a cavity
        ("patient", np.array([0, 4, 2, 1], np.uint8)[phantom().labels], "nothing names its label scheme"),  # a child
        ("BraTS2021_00001", with_voxel(labels(), 7), "1 voxels labelled 7"),
        ("BraTS2021_00001", with_voxel(labels(), 0.5), "nearest-neighbour"),
        ("BraTS2021_00001", with_voxel(labels(), np.nan), "NaN"),
        ("BraTS2021_00001", labels()[1:], "different grids"),
        ("BraTS2021_00001", 2 * (FLAIR == 0).astype(np.uint8) * (np.arange(28) == 0), "outside the brain"),
        ("BraTS2021_00001", None, "no label file"),
    ],
)
def test_a_fault_of_the_label_shows_only_when_labels_are_read(tmp_path, name, seg, message):
    write_case(tmp_path, name, seg=seg)
    assert read_only(tmp_path, with_labels=False).labels is None
    with pytest.raises(InputError, match=message):
        read_only(tmp_path)


def test_all_48_orientations_give_one_case_and_one_mask_in_world_space(tmp_path):
    fingerprints = set()
    for axes, flips in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        turned = {}
        for role, volume in zip((*GLIOMA_SEQUENCES, "seg"), (*phantom().image, labels()), strict=True):
            turned[role] = nibabel.Nifti1Image(volume, phantom().affine).as_reoriented(np.array([axes, flips]).T)
            turned[role].to_filename(tmp_path / f"BraTS2021_00001_{role}.nii")
        case = read_only(tmp_path)
        assert_is_phantom(case)
        assert case.spacing_mm == (5.0, 5.5, 5.25)
        written = nibabel.Nifti1Image.from_bytes(
            gzip.decompress(case.frame.encode(to_values(case.labels, SCHEMES["brats2021"])))
        )
        assert np.array_equal(written.dataobj, turned["seg"].dataobj)
        assert np.allclose(written.affine, turned["seg"].affine)
        fingerprints.add(fingerprints_of(case)["flair"])
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    "kind, order", [(nibabel.Nifti1Image, "<"), (nibabel.Nifti1Image, ">"), (nibabel.Nifti2Image, "<")]
)
def test_outputs_keep_an_oblique_qform_and_sform(tmp_path, kind, order):
    sform, qform = phantom().affine.copy(), phantom().affine.copy()
    sform[:3] = Rotation.from_euler("xyz", (100, -20, 12), degrees=True).as_matrix() @ sform[:3]
    qform[:3] = Rotation.from_euler("z", 7, degrees=True).as_matrix() @ qform[:3]
    for modality, volume in zip(GLIOMA_SEQUENCES, phantom().image, strict=True):
        scan = kind(volume, None, kind.header_class(endianness=order))
        scan.set_sform(sform, "mni")
        scan.set_qform(qform, "scanner")
        scan.to_filename(tmp_path / f"{modality}.nii.gz")
    case = read_only(tmp_path, with_labels=False)
    for cropped, expected in ((case.brain, FLAIR > 0), (case.image, np.moveaxis(phantom().image, 0, -1))):
        (tmp_path / "out.nii.gz").write_bytes(case.frame.encode(cropped, {"model": "é"}))
        written = nibabel.load(tmp_path / "out.nii.gz")
        assert np.array_equal(written.dataobj, expected)
        assert np.allclose(written.get_sform(), sform, atol=1e-4) and np.allclose(written.get_qform(), qform, atol=1e-4)
        assert (written.header["sform_code"], written.header["qform_code"]) == (4, 1)
        assert read_note(str(tmp_path / "out.nii.gz")) == ({"model": "é"}, True)


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "i8", "f4", "f8"])
def test_any_numeric_type_is_read(tmp_path, dtype):
    write_case(tmp_path, flair=FLAIR.astype(dtype), t2=T2.astype(dtype), seg=labels().astype(dtype))
    assert_is_phantom(read_only(tmp_path))


@pytest.mark.parametrize("stored", ["f8", "i2"])
def test_normalised_scans_with_another_background_are_the_same_brain(tmp_path, stored):
    paths = write_case(tmp_path)
    plain = read_only(tmp_path)
    for modality, volume in zip(GLIOMA_SEQUENCES, phantom().image, strict=True):
        nibabel.Nifti1Image(volume / 977 - 3, phantom().affine, dtype=stored).to_filename(paths[modality])
    case = read_only(tmp_path)
    assert np.array_equal(case.brain, plain.brain)
    assert np.allclose(case.image, np.where(plain.brain, plain.image / 977 - 3, 0), atol=1e-4)
    assert fingerprints_of(case) == fingerprints_of(plain)


def test_the_brain_is_what_any_sequence_covers(tmp_path):
    partial = FLAIR * (np.arange(28) > 11)
    write_case(tmp_path, flair=partial - 1)
    case = read_only(tmp_path)
    assert case.brain.sum() == (T1 > 0).sum()
    assert np.array_equal(case.image[0], ((partial - 1) * (T1 > 0))[case.frame.box])


@pytest.mark.parametrize("cell, change, is_noise", [((0, 1), 1e-4, True), ((2, 3), 1e-4, True), ((2, 3), 5, False)])
def test_header_noise_is_ignored_and_a_real_shift_is_undone(tmp_path, cell, change, is_noise):
    affine = phantom().affine.copy()
    affine[cell] += change
    save(write_case(tmp_path)["t2"], T2, affine)
    if is_noise:
        assert_is_phantom(read_only(tmp_path))
    else:
        assert read_only(tmp_path).preparation.poses["t2"][:3, 3] == pytest.approx([0, 0, -5], abs=1)


def test_a_4d_file_and_four_3d_files_are_one_case_in_any_channel_order(tmp_path):
    save(tmp_path / "a.nii.gz", np.stack([T1, T1CE, T2, FLAIR], axis=-1))
    save(tmp_path / "a_seg.nii.gz", labels("msd"))
    assert_is_phantom(read_only(tmp_path, channels="t1,t1ce,t2,flair", labels="msd"))
    two = read_only(tmp_path / "a.nii.gz", False, channels="-,-,T2w,FLAIR", modalities=("t2", "flair"))
    assert np.array_equal(two.image, np.stack([T2, FLAIR])[:, *two.frame.box])
    with pytest.raises(InputError, match="--channels"):
        read_only(tmp_path, channels="flair,t1,t1ce,t2", labels="msd")


def test_a_large_4d_file_is_unpacked_one_sequence_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(nifti, "WHOLE_FILE_BYTES", 0)
    path = Path(save(tmp_path / "a.nii.gz", np.stack([T1, T1CE, T2, FLAIR], axis=-1)))
    save(tmp_path / "a_seg.nii.gz", labels("msd"))
    assert [file.stored.shape[3] for file in nifti.read_volumes(str(path), 4)] == [1] * 4
    assert_is_phantom(read_only(tmp_path, channels="t1,t1ce,t2,flair", labels="msd"))
    packed = path.read_bytes()
    for damaged in (packed[:-2000], packed[:-8] + bytes(4) + packed[-4:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a.nii.gz .*truncated"):
            read_only(tmp_path, channels="t1,t1ce,t2,flair", labels="msd")


def test_a_subset_of_modalities_needs_no_other_file(tmp_path):
    write_case(tmp_path, t1=None)
    assert read_only(tmp_path, modalities=("flair", "t1ce", "t2")).image.shape[0] == 3


@pytest.mark.parametrize(
    "replaced, message, heuristic",
    [
        ({"t1": T1CE, "t1ce": T1}, r"_t1.nii.gz.*_t1ce.nii.gz.*swapped.*--trust-names", True),
        ({"flair": T2, "t2": FLAIR}, r"_flair.nii.gz.*_t2.nii.gz.*swapped", True),
        ({"t1ce": T1}, r"given twice.*_t1.nii.gz.*_t1ce.nii.gz", False),
        ({"t2": with_voxel(T2, np.nan)}, "_t2.nii.gz holds 1 NaN", False),
        ({"t2": T2.astype(float) * 1e300}, "_t2.nii.gz holds intensities beyond", False),
        ({"t2": 0 * T2}, "_t2.nii.gz is blank", False),
        ({"t2": T2[:, :, 10]}, "_t2.nii.gz.*not a 3D volume", False),
        ({"t2": T2.astype(np.complex64)}, "_t2.nii.gz holds colour or complex", False),
    ],
)
def test_bad_scans_are_named_and_trust_lifts_only_the_heuristics(tmp_path, replaced, message, heuristic):
    write_case(tmp_path, **replaced)
    with pytest.raises(InputError, match=f"BraTS2021_00001: .*{message}"):
        read_only(tmp_path, with_labels=False)
    if heuristic:
        assert read_only(tmp_path, with_labels=False, trust=True).brain.any()
    else:
        with pytest.raises(InputError, match=message):
            read_only(tmp_path, with_labels=False, trust=True)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda packed: b"", "is empty"),
        (lambda packed: packed[:30], "truncated"),
        (lambda packed: packed[:-2000], "truncated"),
        (lambda packed: packed[:-4], "truncated"),
        (lambda packed: gzip.decompress(packed)[:-1], "truncated"),
        (lambda packed: packed[:9000] + b"\0\1" + packed[9002:], "corrupt"),
        (lambda packed: b"<html>" * 200, "not a NIfTI file"),
    ],
)
def test_damaged_files_are_named(tmp_path, damage, message):
    path = Path(write_case(tmp_path)["t1"])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"_t1.nii.gz .*{message}"):
        read_only(tmp_path)


@pytest.mark.parametrize(
    "pack",
    [
        lambda raw: (
            b"".join(gzip.compress(raw[at : at + 9000]) for at in range(0, len(raw), 9000)) + gzip.compress(b"")
        ),
        lambda raw: gzip.compress(raw[:100]) + gzip.compress(raw[100:]),
        lambda raw: gzip.compress(raw + bytes(77)) + bytes(512),
        lambda raw: raw,
    ],
)
def test_any_valid_packing_is_read(tmp_path, pack):
    path = Path(write_case(tmp_path)["t1"])
    path.write_bytes(pack(gzip.decompress(path.read_bytes())))
    assert_is_phantom(read_only(tmp_path))


def test_an_unpacked_twin_must_agree(tmp_path):
    twin = write_case(tmp_path)["t1"].removesuffix(".gz")
    save(twin, T1)
    assert_is_phantom(read_only(tmp_path))
    save(twin, 2 * T1)
    with pytest.raises(InputError, match="differ"):
        read_only(tmp_path)


CAPPED = """
import resource, sys
from omtseg.data.images import nifti
from omtseg.errors import InputError
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
for path in sys.argv[1:]:
    try:
        nifti.read(path)
    except InputError as error:
        print(error)
"""


def test_huge_headers_and_gzip_bombs_are_refused_under_a_2_gb_cap(tmp_path):
    def header(shape, dtype="u1"):
        made = nibabel.Nifti1Header()
        made.set_data_shape(shape)
        made.set_data_dtype(dtype)
        return made.binaryblock + bytes(4)

    zeros = gzip.compress(bytes(16 << 20))
    files = {
        "huge.nii.gz": (gzip.compress(header((30000,) * 3)), "too large: its header"),
        "hollow.nii.gz": (gzip.compress(header((1024, 1024, 512), "f8")), "truncated"),
        "bomb.nii.gz": (gzip.compress(header((8, 8, 8)) + bytes(16 << 20)) + zeros * 500, "far more than its header"),
        "members.nii.gz": (gzip.compress(header((8, 8, 8))) + zeros * 500, "far more than its header"),
        "honest.nii.gz": (gzip.compress(header((1024, 1024, 512), "f8")) + zeros * 256, "this machine's memory"),
        "sparse.nii": (header((8, 8, 8)), "far more than its header"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / "sparse.nii", 8 << 30)
    command = [sys.executable, "-c", CAPPED, *(str(tmp_path / name) for name in files)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert run.returncode == 0, run.stderr
    for line, (name, (_, message)) in zip(run.stdout.splitlines(), files.items(), strict=True):
        assert name in line and message in line
    assert nifti.MAX_VOXELS >= 4 * 512**3


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    path = Path(write_case(folder)["flair"])
    return only_files(folder), path, gzip.decompress(path.read_bytes())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(st.integers(0, 351) | st.integers(40, 124), st.sampled_from([0, 1, 127, 128, 255]), max_size=6))
def test_a_damaged_header_is_read_or_refused_by_name(victim, changes):
    files, path, raw = victim
    path.write_bytes(bytes(changes.get(at, byte) for at, byte in enumerate(raw[:352])) + raw[352:])
    try:
        case = read_case(files, ("flair",))
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert np.isfinite(case.image).all()
        assert case.frame.encode(case.brain, {}).startswith(b"\x1f\x8b")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    arrays(
        st.sampled_from(["f4", ">f8"]),
        (4, 5, 3),
        elements=st.sampled_from([0.0, -0.0, 1.0, np.nan]),
        fill=st.sampled_from([0.0, 1.0]),
    ),
    st.permutations(range(3)),
    st.sampled_from([0, 1]),
)
def test_the_occupied_box_is_tight_in_any_memory_order(volume, axes, background):
    view = volume[::-1, :, ::-1].transpose(axes)
    boxes = ndimage.find_objects((view != background).astype(np.uint8))
    assert bounding_box(view, background) == (boxes[0] if boxes else None)
