"""What users stored with any release must open, whole, in this one."""

import json
import shutil
from pathlib import Path

import nibabel
import pytest

from omtseg.infer import Segmenter
from omtseg.jobs.train import train
from omtseg.metrics import dice
from omtseg.models import saved
from omtseg.runs import folder
from omtseg.storage.tables import read_csv
from omtseg.training import shards

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=range(1, max(shards.FORMAT, folder.FORMAT, saved.FORMAT) + 1))
def stored(request, tmp_path):
    shutil.unpack_archive(FIXTURES / f"format-{request.param}.zip", tmp_path)
    return tmp_path


def test_a_stored_model_scores_what_it_did(stored):
    (row,) = read_csv(str(stored / "run/validation.csv"))
    case = stored / "phantoms" / row["case"]
    truth = nibabel.load(next(case.glob("*seg*"))).get_fdata() > 0
    assert float(row["dice_WT"]) > 0.3
    assert dice(Segmenter.load(stored / "run/model").segment(case).mask > 0, truth) == pytest.approx(
        float(row["dice_WT"]), abs=0.03
    )


def test_a_stored_run_is_still_finished(stored):
    before = {path: path.read_bytes() for path in stored.rglob("*.safetensors")}
    train(str(stored / "phantoms"), str(stored / "run"))
    assert {path: path.read_bytes() for path in stored.rglob("*.safetensors")} == before
    assert [path.name for path in (stored / "run/models").iterdir()] == [
        Segmenter.load(stored / "run/model").description.id
    ]


def test_stored_shards_open(stored):
    samples = [shards.read_sample(str(path), 0) for path in stored.rglob("*.parquet")]
    assert [sample["image"].shape for sample in samples] == [(12, 12, 12, 4)] * 4
    classes = len(Segmenter.load(stored / "run/model").task.classes)
    assert [sample["labels"].unique().tolist() for sample in samples if "labels" in sample] == [
        [*range(classes + 1)]
    ] * 2
    counted = [
        (sample["class_voxels"], sample["truth"].flatten().bincount()[1:]) for sample in samples if "truth" in sample
    ]
    assert len(counted) == 2 and all(stated.equal(found) for stated, found in counted)


def test_a_stored_run_goes_on_from_its_shards(stored):
    """With its main network gone, it trains that again from the shards that are there, under the same name."""
    main = max((stored / "run/networks").iterdir(), key=lambda folder: next(folder.glob("weights-*")).stat().st_size)
    first_loss = json.loads((main / "stage.json").read_text())["history"][0]["loss"]
    shutil.rmtree(main)
    before = {path: path.read_bytes() for path in stored.rglob("*.parquet")}
    train(str(stored / "phantoms"), str(stored / "run"))
    assert {path: path.read_bytes() for path in stored.rglob("*.parquet")} == before
    assert json.loads((main / "stage.json").read_text())["history"][0]["loss"] == pytest.approx(first_loss, rel=1e-3)
