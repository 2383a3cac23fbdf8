"""Tasks other than BraTS's three tissues, from the command line: each trains, predicts, is scored and learns."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from scipy import ndimage
from typer.testing import CliRunner

from omtseg.cli import app
from omtseg.data.phantoms import make_phantom
from omtseg.errors import InputError
from omtseg.infer import Segmenter
from omtseg.storage.tables import read_csv
from tests.real_data import DATA, needs_real_data
from tests.tiny import tiny_arguments

LEARNING = {"omt.size": 24, "net0.epochs": 12, "train.epochs": 36, "train.validations": 2, "predict.checkpoints": 1}
BRIEF = {"net0.epochs": 1, "train.epochs": 1}
TRAINING, UNSEEN = range(6), range(6, 8)


def omtseg(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def volumes(seed, **options):
    phantom = make_phantom(seed, (36, 42, 36), (4.0, 4.0, 4.0), **options)
    return dict(zip(("flair", "t1", "t1ce", "t2"), phantom.image.copy(), strict=True)), phantom.labels, phantom.affine


def ball(labels, radius_voxels, seed):
    """A ball of healthy tissue in the hemisphere that has no tumour."""
    centre = np.array(ndimage.center_of_mass(labels > 0))
    centre = (17.5 - 6 * np.sign(centre[0] - 17.5), 17 + seed % 4 * 2, 19)
    return (radius_voxels > np.linalg.norm(np.indices(labels.shape).T - centre, axis=-1).T) & (labels == 0)


def save(path, voxels, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.int16), affine), path)


def meningiomas(folder, seeds):
    for seed in seeds:
        scans, labels, affine = volumes(seed)
        name = f"BraTS-MEN-RT-{seed:04d}-1"
        save(folder / name / f"{name}_t1c.nii.gz", scans["t1ce"], affine)
        save(folder / name / f"{name}_gtv.nii.gz", labels >= 2, affine)


def cavities(folder, seeds):
    for seed in seeds:
        scans, labels, affine = volumes(seed)
        cavity = ball(labels, 4, seed) & (scans["t1"] > 0)
        name = f"BraTS-GLI-{seed:05d}-100"
        for (sequence, scan), word, gain in zip(
            scans.items(), ("t2f", "t1n", "t1c", "t2w"), (0.3, 0.3, 0.3, 2.8), strict=True
        ):
            scan[cavity] = gain * np.median(scans[sequence][scan > 0])
            save(folder / name / f"{name}-{word}.nii.gz", scan, affine)
        save(folder / name / f"{name}-seg.nii.gz", np.where(cavity, 4, np.array([0, 2, 1, 3])[labels]), affine)


def five_sequences(folder, seeds):
    """The class 7 shows in the fifth sequence alone."""
    for seed in seeds:
        scans, labels, affine = volumes(seed)
        infarct = ball(labels, 4, seed) & (scans["t1"] > 0)
        scans["adc"] = np.where(infarct, 4, 1) * np.sqrt(scans["t2"] * scans["flair"])
        for channel, scan in enumerate(scans.values()):
            save(folder / f"imagesTr/lab_{seed:03d}_{channel:04d}.nii.gz", scan, affine)
        save(folder / f"labelsTr/lab_{seed:03d}.nii.gz", np.where(infarct, 7, labels > 0), affine)
    channels = dict(enumerate(("FLAIR", "T1", "T1c", "T2", "ADC")))
    described = {"channel_names": channels, "labels": {"background": 0, "lesion": 1, "infarct": 7}}
    (folder / "dataset.json").write_text(json.dumps(described))


def gliomas(folder, seeds, values=(0, 2, 1, 4), **options):
    for seed in seeds:
        scans, labels, affine = volumes(seed, **options)
        name = f"BraTS2021_{seed:05d}"
        for word, voxels in (scans | {"seg": np.array(values)[labels]}).items():
            save(folder / name / f"{name}_{word}.nii.gz", voxels, affine)


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Each data set's folder, once it has been through train, predict and evaluate."""
    done = {}

    def study(write):
        if write not in done:
            folder = tmp_path_factory.mktemp(write.__name__)
            write(folder / "train", TRAINING)
            write(folder / "test", UNSEEN)
            omtseg("check", folder / "train")
            omtseg("train", folder / "train", folder / "run", *tiny_arguments(LEARNING))
            omtseg("predict", folder / "run/model", folder / "test", folder / "masks")
            omtseg("evaluate", folder / "masks", folder / "test", folder / "scores")
            done[write] = folder
        return done[write]

    return study


def mean_dice(scores):
    return {
        row["region"]: float(row["mean"]) for row in read_csv(str(scores / "summary.csv")) if row["metric"] == "dice"
    }


def values_in(masks):
    return {int(value) for path in masks.glob("*.nii.gz") for value in np.unique(nibabel.load(path).dataobj)}


@pytest.mark.parametrize(
    ("write", "sequences", "regions", "values"),
    [
        (meningiomas, ("t1ce",), ("WT",), {0, 1}),
        (cavities, ("flair", "t1", "t1ce", "t2"), ("WT", "TC", "ET", "RC"), {0, 1, 2, 3, 4}),
        (five_sequences, ("flair", "t1", "t1ce", "t2", "adc"), ("WT", "lesion", "infarct"), {0, 1, 7}),
    ],
)
def test_a_task_is_learned_scored_and_reported(studies, write, sequences, regions, values):
    folder = studies(write)
    task = Segmenter.load(folder / "run/model").task
    assert (task.sequences, task.region_names) == (sequences, regions)
    assert values_in(folder / "masks") == values
    dice = mean_dice(folder / "scores")
    assert tuple(dice) == regions
    assert min(dice.values()) > 0.5, dice
    row = read_csv(str(folder / "masks/cases.csv"))[0]
    assert [column for column in row if column.endswith("_ml") and "removed" not in column] == [
        f"{region.lower()}_ml" for region in regions
    ]
    assert not row["message"]
    for results in ("run", "masks", "scores"):
        (folder / results / "report.html").unlink()
        omtseg("report", folder / results)
        page = (folder / results / "report.html").read_text()
        assert regions[-1] in page and "data:image/jpeg" in page
    assert all(
        f"| {kind.values[0]} | {kind.name} |" in (folder / "run/model/README.md").read_text() for kind in task.classes
    )


def test_named_files_and_images_give_the_folders_mask(studies, tmp_path):
    folder = studies(five_sequences)
    paths = dict(zip(("flair", "t1", "t1c", "t2", "ADC"), sorted(folder.glob("test/imagesTr/lab_006_*")), strict=True))
    expected = np.asarray(nibabel.load(folder / "masks/lab_006.nii.gz").dataobj)
    options = [word for name, path in paths.items() for word in (f"--{name}", path)]
    omtseg("predict", folder / "run/model", *options, tmp_path / "mask.nii.gz")
    assert np.array_equal(nibabel.load(tmp_path / "mask.nii.gz").dataobj, expected)
    omtseg("predict", *options, folder / "run/model", tmp_path / "out")
    assert [row["status"] for row in read_csv(str(tmp_path / "out/cases.csv"))] == ["ok"]
    assert "no option --dwi" in omtseg("predict", folder / "run/model", *options, "--dwi", "a", tmp_path, status=2)

    segmenter, flair = Segmenter.load(folder / "run/model"), nibabel.load(paths["flair"])
    turned = nibabel.load(paths["ADC"]).as_reoriented([[2, -1], [0, 1], [1, -1]])
    in_memory = {"flair": nibabel.Nifti1Image(flair.get_fdata(), flair.affine, flair.header), "ADC": turned}
    assert np.array_equal(segmenter.segment(paths | in_memory).mask, expected)
    with pytest.raises(InputError, match="no adc scan"):
        segmenter.segment({name: path for name, path in paths.items() if name != "ADC"})
    with pytest.raises(InputError, match="no voxel size"):
        segmenter.segment(paths | {"flair": flair.get_fdata()})


def test_a_mask_is_written_in_another_scheme_only_if_that_keeps_every_class(studies):
    folder = studies(cavities)
    segmenter, case = Segmenter.load(folder / "run/model"), next((folder / "test").iterdir())
    with pytest.raises(InputError, match=r"cavity.*brats2021"):
        segmenter.segment(case, labels="brats2021")


def test_fine_tuning_onto_another_task_says_what_is_new(studies, tmp_path):
    start, data = studies(cavities) / "run/model", studies(five_sequences) / "train"
    options = [word for key, value in BRIEF.items() for word in ("--set", f"{key}={value}")]
    omtseg("train", data, tmp_path, "--init", start, *options)
    status = json.loads((tmp_path / "status.json").read_text())
    (said,) = (note for note in status["notes"] if note.startswith("main keeps"))
    assert "stem.weight for adc" in said and "head.weight for lesion and infarct" in said
    model = Segmenter.load(tmp_path / "model").description
    assert model.task.region_names == ("WT", "lesion", "infarct")
    assert list(model.scores["validation before fine-tuning"].dice) == ["WT"]


def test_a_region_that_no_training_case_has_is_left_out(tmp_path):
    gliomas(tmp_path / "data", range(4), enhancing=False)
    output = omtseg("train", tmp_path / "data", tmp_path / "run", *tiny_arguments(BRIEF))
    assert "No training case has ET" in output
    assert list(Segmenter.load(tmp_path / "run/model").description.scores["validation"].dice) == ["WT", "TC"]
    omtseg("predict", tmp_path / "run/model", tmp_path / "data", tmp_path / "masks")
    assert "et_ml" not in read_csv(str(tmp_path / "masks/cases.csv"))[0]
    assert 4 not in values_in(tmp_path / "masks")


def test_binary_masks_never_pass_for_necrosis(tmp_path):
    gliomas(tmp_path, range(2), values=(0, 1, 1, 1))
    assert "--labels binary" in omtseg("check", tmp_path, status=1)
    table = omtseg("check", tmp_path, "--labels", "binary")
    assert "WT_ml" in table and "TC_ml" not in table


def test_labels_of_different_tasks_are_not_pooled(tmp_path):
    gliomas(tmp_path / "data/a", range(2))
    for seed in (5, 6):
        scans, labels, affine = volumes(seed)
        for word, voxels in (scans | {"seg": labels > 0}).items():
            save(tmp_path / f"data/b/p{seed}/{word}.nii.gz", voxels, affine)
    with pytest.raises(InputError, match="different tasks"):
        omtseg("train", tmp_path / "data", tmp_path / "run", *tiny_arguments(BRIEF))


@pytest.mark.parametrize("outputs", ["regions", "classes", "separate"])
def test_a_label_file_with_large_values_is_remembered_and_written_back(tmp_path, outputs):
    gliomas(tmp_path / "data", range(3), values=(0, 300, 1000, 1000))
    (tmp_path / "task.yaml").write_text("sequences: [t1ce, flair]\nclasses: {swelling: 300, core: 1000}\n")
    settings = {"network.outputs": outputs, "net0.regions": "wt", "net0.epochs": 2, "train.epochs": 25}
    omtseg("train", tmp_path / "data", tmp_path / "run", "--labels", tmp_path / "task.yaml", *tiny_arguments(settings))
    shutil.move(tmp_path / "task.yaml", tmp_path / "moved.yaml")
    before = sorted((tmp_path / "run/networks").iterdir())
    omtseg("train", tmp_path / "data", tmp_path / "run", *tiny_arguments(settings))
    assert sorted((tmp_path / "run/networks").iterdir()) == before
    omtseg("predict", tmp_path / "run/model", tmp_path / "data", tmp_path / "masks")
    assert {0} < values_in(tmp_path / "masks") <= {0, 300, 1000}


@needs_real_data
def test_a_metastasis_with_two_sequences_and_two_labels(tmp_path):
    (tmp_path / "task.yaml").write_text("classes: {core: 1, oedema: 2}\nregions: {WT: [core, oedema], TC: [core]}\n")
    label = nibabel.load(DATA / "clinical/metastasis/seg.nii.gz")
    voxel_ml = np.prod(label.header.get_zooms()) / 1000
    lines = omtseg("check", DATA / "clinical/metastasis", "--labels", tmp_path / "task.yaml").splitlines()
    header, row = (line for line in lines if line.startswith(("case ", "metastasis ")))
    cells = dict(zip(header.split(), row.split(), strict=True))
    expected = [np.count_nonzero(inside) * voxel_ml for inside in (label.get_fdata(), label.get_fdata() == 1)]
    assert [float(cells["WT_ml"]), float(cells["TC_ml"])] == pytest.approx(expected, rel=1e-3)
    assert "ET_ml" not in cells


def test_a_label_files_sequences_hold_in_fine_tuning_and_cannot_change_later(trained_run, tmp_path):
    gliomas(tmp_path / "data", range(3))
    label_file = tmp_path / "task.yaml"
    label_file.write_text("sequences: [t1ce, flair]\nclasses: {brain: 2, core: [1, 4]}\n")
    command = ("train", tmp_path / "data", tmp_path / "run", "--labels", label_file, "--init", trained_run / "model")
    omtseg(*command, "--set", "net0.epochs=1", "--set", "train.epochs=1")
    assert Segmenter.load(tmp_path / "run/model").task.sequences == ("t1ce", "flair")
    assert {"brain_ml", "brain_region_ml"} <= set(omtseg("check", tmp_path / "data", "--labels", label_file).split())
    omtseg("cube", next((tmp_path / "data").iterdir()), tmp_path / "cube", "--model", tmp_path / "run/model")
    assert (tmp_path / "cube/cube_labels.nii.gz").exists()
    label_file.write_text(label_file.read_text().replace("t1ce, flair", "t2"))
    with pytest.raises(InputError, match="sequences was t1ce, flair and is now t2"):
        omtseg(*command)
