"""The model that comes with omtseg."""

from pathlib import Path

import nibabel
import numpy as np
import pytest

from omtseg.infer import Segmenter
from omtseg.metrics import dice
from omtseg.models import included
from tests.real_data import DATA, needs_real_data


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter.load()


def test_it_is_small_and_its_card_is_its_own(segmenter):
    folder, model = Path(included.FOLDER), segmenter.description
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 20e6
    card = (folder / "README.md").read_text()
    assert all(words in card for words in (model.id, "research only", "Menze", f"{model.training.patients} patients"))
    assert len(model.subsets) == 15


def test_it_finds_a_phantoms_tumour_from_two_sequences(segmenter, phantoms):
    files = {name: min(phantoms.glob(f"*/*{name}.nii.gz")) for name in ("flair", "t1ce", "seg")}
    truth = np.asarray(nibabel.load(files.pop("seg")).dataobj) > 0
    assert dice(segmenter.segment(files).mask > 0, truth) > 0.7


@needs_real_data
def test_a_healthy_brain_gets_an_empty_mask(segmenter):
    assert segmenter.segment(DATA / "clinical/healthy").row["status"] == "nothing detected"
