"""NRRD, Slicer's segmentations and MetaImage, and the repairs of NIfTI headers. Headers here are written by hand."""

import gzip
import os
import subprocess
import sys
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data import images
from omtseg.data.content import content_key
from omtseg.data.images.frame import Grid
from omtseg.data.labels import to_classes
from omtseg.data.masks import read_mask
from omtseg.errors import InputError
from tests.data.cases import assert_is_phantom, labels, only_files, phantom, read_only, save, write_case
from tests.s3 import s3_bucket, s3_server  # noqa: F401

SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
LPS = np.diag([-1, -1, 1, 1])


def converted(folder, suffix, **options):
    for path in write_case(folder, **options).values():
        SimpleITK.WriteImage(SimpleITK.ReadImage(path), path.replace(".nii.gz", suffix), useCompression=True)
        os.unlink(path)


def nrrd(voxels, affine, *lines, space="left-posterior-superior"):
    """A file of uint8 voxels (I, J, K) or (layers, I, J, K), as Slicer writes it."""
    columns = ((LPS if space.startswith("left") else np.eye(4)) @ affine)[:3].T
    *axes, origin = ("({},{},{})".format(*column) for column in columns)
    layered = voxels.ndim == 4
    header = [
        *("NRRD0004", "type: unsigned char", f"dimension: {voxels.ndim}", f"space: {space}"),
        f"sizes: {' '.join(map(str, voxels.shape))}",
        f"space directions: {'none ' * layered}{' '.join(axes)}",
        f"kinds: {'list ' * layered}domain domain domain",
        *("encoding: gzip", f"space origin: {origin}", *lines),
    ]
    return "\n".join([*header, "", ""]).encode() + gzip.compress(voxels.astype(np.uint8).tobytes("F"))


def meta(shape, *lines, data="LOCAL", spacing="1 1 1", kind="MET_UCHAR"):
    sizes = [f"NDims = {len(shape)}", f"DimSize = {' '.join(map(str, shape))}", f"ElementSpacing = {spacing}"]
    header = ["ObjectType = Image", *sizes, "BinaryData = True", *lines, f"ElementType = {kind}"]
    return "\n".join([*header, f"ElementDataFile = {data}", ""]).encode()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_the_case_and_the_mask_that_nifti_gives(tmp_path, suffix):
    affine = phantom().affine.copy()
    affine[:3] = Rotation.from_euler("xyz", (100, -20, 12), degrees=True).as_matrix() @ affine[:3]
    write_case(tmp_path / "nifti", affine=affine)
    converted(tmp_path / "other", suffix, affine=affine)
    expected, case = (read_only(tmp_path / name, trust=True) for name in ("nifti", "other"))
    assert np.array_equal(case.image, expected.image) and np.array_equal(case.labels, expected.labels)
    written = nibabel.Nifti1Image.from_bytes(gzip.decompress(case.frame.encode(case.labels)))
    assert np.array_equal(written.dataobj, phantom().labels)
    assert np.allclose(written.get_sform(), affine, atol=1e-3) and np.allclose(written.get_qform(), affine, atol=1e-3)


@pytest.mark.parametrize("space", ["left-posterior-superior", "right-anterior-superior"])
def test_an_nrrd_lies_where_its_space_says(tmp_path, space):
    (tmp_path / "a.nrrd").write_bytes(nrrd(labels(), phantom().affine, space=space))
    file = images.read(str(tmp_path / "a.nrrd"))
    assert np.array_equal(file.stored[..., 0], labels())
    assert np.allclose(Grid.of(file).affine, phantom().affine)


@pytest.mark.parametrize("suffix, as_vectors", [(".nrrd", True), (".nrrd", False), (".mha", True), (".mha", False)])
def test_sequences_may_share_one_file(tmp_path, suffix, as_vectors):
    paths = write_case(tmp_path)
    volumes = [SimpleITK.ReadImage(paths[modality]) for modality in GLIOMA_SEQUENCES]
    SimpleITK.WriteImage((SimpleITK.Compose if as_vectors else SimpleITK.JoinSeries)(volumes), tmp_path / f"a{suffix}")
    file = images.read(str(tmp_path / f"a{suffix}"))
    assert np.array_equal(file.stored, np.moveaxis(phantom().image, 0, -1))
    assert np.allclose(Grid.of(file).affine, phantom().affine)


@pytest.mark.parametrize("suffix", [".nrrd", ".mhd"])
def test_the_formats_are_read_from_s3(tmp_path, s3_bucket, suffix):  # noqa: F811
    converted(tmp_path, suffix)
    for path in tmp_path.glob("*/*"):
        storage.write_bytes(storage.join(s3_bucket, path.parent.name, path.name), path.read_bytes())
    assert_is_phantom(read_only(s3_bucket))


def test_a_change_of_detached_voxels_changes_the_case(tmp_path):
    converted(tmp_path, ".mhd")
    before = content_key(only_files(tmp_path), with_label=False)
    next(tmp_path.glob("*/*_t2.zraw")).write_bytes(b"other")
    assert content_key(only_files(tmp_path), with_label=False) != before


def segmentation(folder, layers, segments):
    """A label cropped to its extent, beside NIfTI scans. `segments` are (name, layer, value)."""
    write_case(folder, seg=None)
    box = tuple(slice(index.min(), index.max() + 1) for index in np.nonzero(phantom().labels))
    affine = phantom().affine.copy()
    affine[:, 3] = affine @ [*(span.start for span in box), 1]
    lines = [
        f"Segment{number}_{key}:={value}"
        for number, segment in enumerate(segments)
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=False)
    ]
    voxels = np.array(layers)[:, *box]
    path = folder / "BraTS2021_00001/BraTS2021_00001.seg.nrrd"
    path.write_bytes(nrrd(voxels if len(voxels) > 1 else voxels[0], affine, *lines))


DEPTH = phantom().labels


@pytest.mark.parametrize(
    "layers, segments",
    [
        ([labels()], [("Segment_1", 0, 1), ("Segment_2", 0, 2), ("Segment_4", 0, 4)]),
        ([DEPTH], [("Edema", 0, 1), ("Non-enhancing tumor core", 0, 2), ("Enhancing tumor", 0, 3), ("unused", 0, 4)]),
        ([DEPTH > 2, DEPTH > 0, DEPTH > 1], [("ET", 0, 1), ("whole_tumour", 1, 1), ("Tumor core", 2, 1)]),
        ([DEPTH == 2, DEPTH == 1, DEPTH == 3], [("necrosis",), ("oedema",), ("enhancement",)]),
        ([labels() * (DEPTH < 3), 4 * (DEPTH == 3)], [("a", 0, 1), ("b", 0, 2), ("c", 1, 4)]),
    ],
)
def test_slicer_segments_are_read_by_name_or_else_by_value(tmp_path, layers, segments):
    segmentation(tmp_path, layers, segments)
    assert_is_phantom(read_only(tmp_path))


@pytest.mark.parametrize(
    "layers, segments, message",
    [
        ([DEPTH > 0, DEPTH > 2], [("Segment_1", 0, 1), ("Segment_2", 1, 1)], "overlap or share a label value"),
        ([DEPTH], [("edema", 0, 1), ("necrosis", 0, 2), ("ventricle", 0, 3)], "'ventricle', which is no known part"),
        ([DEPTH > 0, DEPTH > 2], [("WT", 0, 1), ("ET", 7, 1)], "a layer that it lacks"),
    ],
)
def test_unclear_segments_are_refused(tmp_path, layers, segments, message):
    segmentation(tmp_path, layers, segments)
    with pytest.raises(InputError, match=f"seg.nrrd .*{message}.*Slicer"):
        read_only(tmp_path)


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
@pytest.mark.parametrize("name", ["../voxels.raw", "{outside}", "LIST", "v%d.raw 1 2 1", "missing.raw"])
def test_a_detached_header_may_name_only_one_file_beside_it(tmp_path, suffix, name):
    (tmp_path / "voxels.raw").write_bytes(bytes(8))
    name = name.format(outside=tmp_path / "voxels.raw")
    path = tmp_path / "case" / f"scan{suffix}"
    path.parent.mkdir()
    text = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nspacings: 1 1 1\nencoding: raw\ndatafile: {name}\n"
    path.write_bytes(text.encode() if suffix == ".nhdr" else meta((2, 2, 2), data=name))
    with pytest.raises(InputError, match=f"scan{suffix} keeps its voxels in .*beside it"):
        images.read(str(path))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:40],
        lambda content: content[:-2000],
        lambda content: b"<html>\n\n" * 50,
    ],
)
def test_damaged_files_are_named(tmp_path, suffix, packed, damage):
    path = tmp_path / f"scan{suffix}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(phantom().image[0]), path, useCompression=packed)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"scan{suffix} .*truncated"):
        images.read(str(path))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("at", [0.3, 0.6, 0.9])
def test_corrupt_packed_voxels_are_refused(tmp_path, suffix, at):
    path = tmp_path / f"scan{suffix}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(phantom().image[0]), path, useCompression=True)
    content = bytearray(path.read_bytes())
    content[int(at * len(content))] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"scan{suffix} .*corrupt"):
        images.read(str(path))


CAPPED = """
import resource, sys
from omtseg.data import images
from omtseg.errors import InputError
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
for path in sys.argv[1:]:
    try:
        print(path, images.read(path).stored.shape)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_input_past_a_limit_is_refused_under_a_2_gb_cap(tmp_path):
    tiny = nrrd(np.zeros((2, 2, 2, 2)), np.eye(4))
    files = {
        "huge.nrrd": (tiny.replace(b"2 2 2 2", b"1 3000 3000 3000"), "too large: its header"),
        "layers.nrrd": (tiny.replace(b"2 2 2 2", b"99 500 500 500"), "the limit is 8"),
        "huge.mha": (meta((3000, 3000, 3000)), "too large: its header"),
        "hollow.mha": (meta((1024, 1024, 512), kind="MET_DOUBLE"), "memory"),
        "endless.nrrd": (b"NRRD0004\n" + b"# words\n" * (1 << 18), "no complete header"),
        "short.mha": (meta((99, 99, 99), "CompressedData = True") + zlib.compress(bytes(99)), "truncated"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", CAPPED, *(str(tmp_path / name) for name in files)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert run.returncode == 0, run.stderr
    for line, (name, (_, message)) in zip(run.stdout.splitlines(), files.items(), strict=True):
        assert name in line and message in line


def edited(path, **fields):
    """Change header fields in place, which nibabel's own saving would repair."""
    raw = gzip.decompress(Path(path).read_bytes())
    header = nibabel.Nifti1Header(raw[:348], check=False)
    for field, value in fields.items():
        header[field] = value
    Path(path).write_bytes(gzip.compress(header.binaryblock + raw[348:], 1))


@pytest.mark.parametrize(
    "fields",
    [
        {"qform_code": 1, "srow_x": 0, "srow_y": 0, "srow_z": 0},
        {"qform_code": 1, "srow_x": np.nan},
        {"scl_slope": 1, "scl_inter": np.nan},
        {"scl_slope": np.nan, "scl_inter": 5},
        {"pixdim": 0},
        {"pixdim": np.nan},
    ],
)
def test_a_header_with_one_possible_meaning_is_read(tmp_path, fields):
    for path in write_case(tmp_path).values():
        edited(path, **fields)
    case = read_only(tmp_path)
    assert_is_phantom(case)
    written = nibabel.Nifti1Image.from_bytes(gzip.decompress(case.frame.encode(case.labels)))
    assert np.allclose(written.affine, phantom().affine)
    assert written.header.get_zooms() == case.spacing_mm == (5.0, 5.5, 5.25)


@pytest.mark.parametrize("size", [0, np.nan])
@pytest.mark.parametrize("qform_code", [0, 1])
def test_a_lost_voxel_size_never_becomes_1_mm(tmp_path, size, qform_code):
    for path in write_case(tmp_path).values():
        edited(path, pixdim=[1, 5, size, 5.25, 1, 1, 1, 1], sform_code=0, qform_code=qform_code)
    with pytest.raises(InputError, match=r"_flair.nii.gz does not state its voxel size"):
        read_only(tmp_path, trust=True)


@pytest.mark.parametrize(
    "name, header",
    [
        ("a.nrrd", b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n"),
        ("a.nrrd", b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nspacings: 2 nan 2\nencoding: raw\n\n"),
        ("a.mha", meta((2, 2, 2), spacing="2 0 2")),
    ],
)
def test_nor_does_it_in_the_other_formats(tmp_path, name, header):
    (tmp_path / name).write_bytes(header + bytes(8))
    with pytest.raises(InputError, match=f"{name} does not state its voxel size"):
        Grid.of(images.read(str(tmp_path / name)))


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_outputs_hold_no_text_from_the_scan(tmp_path, kind):
    for modality, volume in zip(GLIOMA_SEQUENCES, phantom().image, strict=True):
        scan = kind(volume, phantom().affine)
        for field in scan.header:
            if scan.header[field].dtype.kind == "S" and field != "magic":
                scan.header[field] = b"JaneDoe"
        scan.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"JaneDoe"))
        scan.to_filename(tmp_path / f"{modality}.nii")
    assert (tmp_path / "flair.nii").read_bytes().count(b"JaneDoe") >= 5
    case = read_only(tmp_path, with_labels=False)
    for output in (case.frame.encode(case.brain, {}), case.frame.encode(case.image)):
        assert b"JaneDoe" not in gzip.decompress(output)


def test_labels_that_a_scale_factor_moved_are_rounded(tmp_path):
    path = save(tmp_path / "mask.nii.gz", np.round(labels() / 12 * 255) * 12 / 255)
    assert np.array_equal(read_mask(path, SCHEMES["brats2021"]).labels, DEPTH)


@pytest.mark.parametrize("values", [[0, 0.95, 1, 2], [0, 0.5, 2], [0.02, 0.03, 0.97, 0.99], [0, 1.3]])
def test_interpolated_labels_and_probabilities_are_refused(values):
    with pytest.raises(InputError, match="fractions"):
        to_classes(np.array(values), SCHEMES["brats2021"])
