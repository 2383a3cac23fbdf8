"""The colours of a task's classes in a picture, and of the ways in which a prediction agrees with its reference."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omtseg.config.schemes import is_glioma
from omtseg.config.task import CAVITY, CYST, ENHANCING, NECROSIS, OEDEMA, Colour, Task

Legend = dict[str, Colour]

# A colour means the same in every task, so that one legend serves the pictures of pooled references.
_CORRECT: dict[str, tuple[str, Colour]] = {
    OEDEMA: ("correct oedema", (52, 110, 84)),
    NECROSIS: ("correct core", (104, 158, 126)),
    ENHANCING: ("correct enhancing tumour", (196, 226, 204)),
    CAVITY: ("correct cavity", (20, 150, 150)),
    CYST: ("correct cyst", (150, 190, 80)),
}
_CORRECT_OTHER = (70, 170, 100)
_FALSE, _MISSED, _WRONG_CLASS = (240, 60, 30), (36, 104, 255), (255, 120, 200)
_FALSE_WITHIN, _MISSED_WITHIN = (255, 176, 32), (190, 130, 255)


@dataclass(frozen=True)
class ErrorColours:
    """`codes[p, t]` is the entry of `legend`, counted from 1, for predicted class p and true class t. 0 is no tint."""

    legend: Legend
    codes: NDArray[np.uint8]


def class_colours(task: Task) -> Legend:
    """The colour of each class, in the order of the class indices."""
    return {kind.name: kind.colour for kind in task.classes}


def error_colours(task: Task) -> ErrorColours:
    """Greens where the masks agree, red for false voxels, blue for missed ones, and others for a wrong class."""
    regions_of = [
        {name for name in task.region_names if index in task.indices(name)} for index in range(len(task.classes) + 1)
    ]
    others = [kind.name for kind in task.classes if kind.tissue not in _CORRECT]
    other = f"correct {' or '.join(others)}", _CORRECT_OTHER
    correct = [_CORRECT.get(kind.tissue, other) for kind in task.classes]
    anything = "tumour or cavity" if task.index_of_tissue(CAVITY) else "tumour"
    false, missed = (f"false {anything}", _FALSE), (f"missed {anything}", _MISSED)
    false_within = "false core or enhancement", _FALSE_WITHIN
    missed_within = "missed core or enhancement", _MISSED_WITHIN
    wrong_class = "wrong class", _WRONG_CLASS
    nested = is_glioma(task)

    def entry(predicted: int, true: int) -> tuple[str, Colour]:
        if predicted == true:
            return correct[true - 1]
        if not true:
            return false
        if not predicted:
            return missed
        if nested and regions_of[predicted] > regions_of[true]:
            return false_within
        if nested and regions_of[predicted] < regions_of[true]:
            return missed_within
        return wrong_class

    codes = np.zeros((len(regions_of),) * 2, np.uint8)
    entries = {
        (predicted, true): entry(predicted, true) for predicted, true in np.ndindex(codes.shape) if predicted or true
    }
    in_order = dict.fromkeys([*correct, false, false_within, missed, missed_within, wrong_class])
    used = [candidate for candidate in in_order if candidate in entries.values()]
    for pair, found in entries.items():
        codes[pair] = used.index(found) + 1
    return ErrorColours(dict(used), codes)
