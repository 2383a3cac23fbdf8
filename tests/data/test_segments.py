"""Slicer's segments are matched to classes by name. Each voxel of these rows lies in one segment or in none."""

import numpy as np
import pytest

from omtseg.config.schemes import SCHEMES, build_task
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
