"""What users stored with any release must open, whole, in this one."""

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


def test_stored_shards_open(stored):
    shapes = [shards.read_sample(str(path), 0)["image"].shape for path in stored.rglob("*.parquet")]
    assert shapes == [(12, 12, 12, 4)] * 4
