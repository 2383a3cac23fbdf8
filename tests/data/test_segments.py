"""Slicer's segments are matched to classes by name. Each voxel of these rows lies in one segment or in none."""

import numpy as np
import pytest

from omtseg.config.schemes import SCHEMES, build_task
from omtseg.data.find.descriptions.dataset_json import parse_dataset_json
from omtseg.data.images.segments import Segment, merge
from omtseg.errors import InputError

MINE = build_task("mine", {"rim": 300, "Centre": 7})


def merged(names, task):
    layers = np.arange(len(names) + 1, dtype=np.uint8).reshape(-1, 1, 1, 1)
    values, scheme = merge(layers, [Segment(name, 0, at) for at, name in enumerate(names, 1)], "a.seg.nrrd", task)
    return values.ravel().tolist(), scheme


@pytest.mark.parametrize(
    "names, task, values, scheme",
    [
        (["Resection cavity", "ET", "edema"], None, [0, 4, 3, 2], SCHEMES["brats2024"]),
        (["cyst", "ET", "edema"], None, [0, 3, 1, 4], SCHEMES["brats2024-ped"]),
        (["Segment_1"], None, [0, 1], SCHEMES["binary"]),
        (["edema", "anything"], SCHEMES["binary"], [0, 1, 1], SCHEMES["binary"]),
        (["centre", "Rim"], MINE, [0, 7, 300], MINE),
        (["Segment_1", "Segment_2"], MINE, [0, 1, 2], None),
    ],
)
def test_segments_by_name(names, task, values, scheme):
    assert merged(names, task) == (values, scheme)


def test_a_segment_that_the_task_lacks_is_refused():
    with pytest.raises(InputError, match="'vessel', which is no class of mine"):
        merged(["rim", "vessel"], MINE)


@pytest.mark.parametrize(
    "name, value",
    [
        *((name, 1) for name in ("Non-contrast-enhancing tumor", "not enhancing core", "nCET", "NCR/NET", "TumorCore")),
        *((name, 1) for name in ("Necrosis and non-enhancing tumour", "Necrotic core (NCR)", "tumor necrosis")),
        *((name, 2) for name in ("Non-enhancing FLAIR abnormality", "non-enhancing T2 hyperintensity", "Edema_2")),
        *((name, 2) for name in ("peritumoral edematous/invaded tissue", "Whole tumor (WT)", "oedema region")),
        *((name, 3) for name in ("Contrast-enhancing tumor", "GD-enhancing tumor (ET)", "CET", "enhancing_mask")),
    ],
)
def test_segments_and_dataset_json_share_a_vocabulary(name, value):
    assert merged([name], None) == ([0, value], SCHEMES["brats2023"])
    labels = {1: "necrosis", 2: "edema", 3: "enhancing"} | {value: name}
    described = parse_dataset_json({"labels": {text: number for number, text in labels.items()}}, "dataset.json")
    assert described.scheme == SCHEMES["brats2023"]


@pytest.mark.parametrize(
    "name",
    [
        "Enhancing tumor (no necrosis)",
        "Enhancing rim around cavity",
        "non-tumor enhancement",
        "TC - necrosis",
        "WT without edema",
        "radionecrosis",
        "necrotic core " * 40,
    ],
)
def test_a_name_that_only_mentions_a_tissue_is_not_taken_for_it(name):
    for names in ([name], ["Segment_1", name], ["edema", name]):
        with pytest.raises(InputError, match=r"no known part of a tumour\. In Slicer, name"):
            merged(names, None)
    for labels in ({name[:80]: 1, "edema": 2, "enhancing": 3}, {"necrosis": 1, "edema": 2, name[:80]: 3}):
        assert "TC" not in parse_dataset_json({"labels": labels}, "dataset.json").scheme.region_names
