"""What users stored with any release must open, whole, in this one."""

import json
import shutil
from pathlib import Path

import nibabel
import pytest
import torch

from omtseg.infer import Segmenter
from omtseg.jobs.train import train
from omtseg.metrics import dice
from omtseg.models import saved
from omtseg.runs import folder
from omtseg.storage.tables import read_csv
from omtseg.training import shards
from omtseg.training.feed import Feed
from omtseg.training.samples import validation_input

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
    phase = Segmenter.load(stored / "run/model").phases[-1]
    by_kind = {True: [], False: []}
    for path in map(str, stored.rglob("*.parquet")):
        by_kind["class_voxels" in shards.read_shard(path)[0]].append(path)
    assert [len(paths) for paths in by_kind.values()] == [2, 2]
    for path in by_kind[True]:
        case = validation_input(phase, shards.read_shard(path), torch.device("cpu"))
        assert case.image.shape == (4, 12, 12, 12)
        assert case.class_voxels == case.truth.flatten().bincount()[1:].tolist()
    for path in by_kind[False]:
        (batch,) = Feed(phase, (path,), "").batches(range(1), torch.device("cpu"))
        assert batch.images.shape == (2, 12, 12, 12, 4)
        assert batch.labels.unique().tolist() == [*range(len(phase.task.classes) + 1)]


def test_a_stored_run_goes_on_from_its_shards(stored):
    """With its main network gone, it trains that again from the shards that are there, under the same name."""
    main = max((stored / "run/networks").iterdir(), key=lambda folder: next(folder.glob("weights-*")).stat().st_size)
    dice_then = json.loads((main / "stage.json").read_text())["history"][-1]["dice"]
    shutil.rmtree(main)
    before = {path: path.read_bytes() for path in stored.rglob("*.parquet")}
    train(str(stored / "phantoms"), str(stored / "run"))
    assert {path: path.read_bytes() for path in stored.rglob("*.parquet")} == before
    assert json.loads((main / "stage.json").read_text())["history"][-1]["dice"] == pytest.approx(dice_then, abs=0.15)
