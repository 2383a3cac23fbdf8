"""Rules applied to a finished mask."""

import numpy as np
from scipy import ndimage

from omtseg.config.settings import PredictSettings
from omtseg.config.task import ENHANCING, NECROSIS, Task
from omtseg.data.labels import Labels
from omtseg.metrics.boxes import bounding_box


def clean_up(labels: Labels, task: Task, voxel_mm3: float, settings: PredictSettings) -> int | None:
    """Change `labels` in place, and return how many voxels of enhancing tumour they lost, if the task has that.

    Small pieces go, but never the largest, so clean-up cannot empty a mask. Too little enhancing tumour becomes
    non-enhancing core, where the task has both.
    """
    enhancing, necrosis = task.index_of_tissue(ENHANCING), task.index_of_tissue(NECROSIS)
    if (box := bounding_box(labels)) is None:
        return None if enhancing is None else 0
    tumour = labels[box]
    before = tumour.copy()
    if settings.min_component_mm3:
        pieces, _ = ndimage.label(tumour, np.ones((3, 3, 3)))
        voxels = np.bincount(pieces.ravel())
        tumour[((voxels * voxel_mm3 < settings.min_component_mm3) & (voxels < voxels[1:].max()))[pieces]] = 0
    if enhancing is None:
        return None
    if necrosis is not None and np.count_nonzero(tumour == enhancing) * voxel_mm3 < settings.min_et_mm3:
        tumour[tumour == enhancing] = necrosis
    return int(np.count_nonzero(before == enhancing) - np.count_nonzero(tumour == enhancing))
